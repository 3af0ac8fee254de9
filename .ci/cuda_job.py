"""What .ci/installs runs with only a CUDA extra: new formulas must compile quickly and be small.

Its argument is the major version of CUDA that must be used. Nothing is run on a GPU.
"""

import os
import sys
import time

import ml_dtypes  # noqa: F401  (as a program with bfloat16 arrays has)
import numpy as np

import registry
from registry.backends.interface import toolchain_for

os.environ["REGISTRY_CUDA_ARCHS"] = "sm_90"  # as on a machine with one kind of GPU
compiler = toolchain_for(registry.Place.cuda).find_compiler()
assert compiler.version.startswith(f"NVRTC {sys.argv[1]}."), compiler.version
assert "site-packages" in compiler.command[0], compiler.command

swish = registry.transform(lambda x, y: (t := 1.5 * x + y) / (1 + np.exp(-t)))
for dtype in ("float32", "float16", "bfloat16"):
    started = time.process_time()  # unlike the clock, it does not count other jobs' work
    size = registry.lookup(swish, "cuda", dtype).library.stat().st_size
    seconds = time.process_time() - started
    print(f"{compiler.version}, {dtype}: {seconds:.2f} s, {size / 1000:.0f} kB")
    assert size < 100_000
    assert seconds < 2, "the aim is 0.5 s; this leaves room for a slow machine"
for name in ("conv2d", "sum", "transpose", "prelu_grad"):
    registry.lookup(name, "cuda", "float16")
