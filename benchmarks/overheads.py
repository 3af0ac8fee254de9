"""What a call, an import, a first compile and a build cost, apart from the arithmetic."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness
import numpy as np
import torch

import registry
from registry import ops

ROOT = Path(__file__).resolve().parent.parent
FIRST_CALL = """
import numpy as np, registry, time
x = np.ones(1000, "f4")
started = time.perf_counter()
registry.transform(lambda x, y: (t := 1.5 * x + y) / (1 + np.exp(-t)))(x, x)
print(time.perf_counter() - started)
"""
IMPORT = """
import numpy, time
started = time.perf_counter()
import registry
print(time.perf_counter() - started)
"""


def calls() -> None:
    x, y, out = np.random.default_rng(0).standard_normal((3, 16), np.float32)
    a, b, bound = (
        torch.from_numpy(x),
        torch.from_numpy(y),
        registry.lookup("add").bind(x, y, out=out),
    )
    contenders = {
        harness.OURS: lambda: ops.add(x, y),
        "bound": bound,
        "numpy": lambda: np.add(x, y),
        "torch": lambda: torch.add(a, b),
    }
    harness.check(contenders, x.astype(np.float64) + y)
    rounds = [{name: harness.timed(run) for name, run in contenders.items()} for _ in range(30)]
    for name in contenders:
        print(f"add on 16 elements, {name}: {min(each[name] for each in rounds) * 1e9:.0f} ns")


def in_new_process(code: str, bytecode: str) -> float:
    """The best of five runs, each with an empty kernel cache."""
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}
    times = []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as env["REGISTRY_CACHE_DIR"]:
            times.append(float(subprocess.check_output([sys.executable, "-c", code], env=env)))
    return min(times)


def main() -> None:
    calls()
    with tempfile.TemporaryDirectory() as folder:
        print(f"import registry, beyond NumPy: {in_new_process(IMPORT, folder) * 1e3:.0f} ms")
        print(f"a new formula's first call: {in_new_process(FIRST_CALL, folder):.2f} s")
        command = [
            sys.executable,
            ROOT / "build.py",
            "--places",
            "cpu",
            "--output",
            f"{folder}/build",
        ]
        for label in ("the CPU build", "a rebuild with no change"):
            started = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True)
            print(f"{label}: {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    main()
