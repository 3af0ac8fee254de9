"""Where compiled kernels rest: the build and its manifest, users' packs, and the cache."""
