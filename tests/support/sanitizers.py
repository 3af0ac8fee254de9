import os

#: `.ci/sanitize` loads ASan into Python, and compiles everything with it and UBSan.
SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")
