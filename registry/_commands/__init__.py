"""The `registry` command and the build step."""
