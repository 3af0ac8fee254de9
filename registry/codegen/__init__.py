"""From a formula to machine code: tracing, rendering, compiling, the cache and the manifest."""
