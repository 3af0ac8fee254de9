"""Runs the GPU benchmark's code on small arrays, with peers on the host. Its times mean nothing."""

import importlib.util
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
sys.path[:1] = [str(ROOT / "tests"), str(ROOT / "benchmarks")]

if __name__ == "__main__":
    import gpu

    from support import cuda

    cuda.install()
    libraries = {**gpu.installed(), "numpy": gpu.Library(np, np.asarray, np.asarray)}
    if "torch" not in libraries and importlib.util.find_spec("torch"):
        import torch

        torch.set_num_threads(1)  # on several, MKL's first exp or tanh is sometimes inexact
        libraries["torch"] = gpu.Library(torch, torch.from_numpy, np.asarray)
    print(*gpu.launch_rows(libraries, calls=1), sep="\n")
    print(*gpu.rows(libraries, batch=2, pixels=32, calls=1), sep="\n")
