import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PRELUDE = "import numpy as np, registry\nfrom registry import ops\n"


def start(code, cwd=ROOT, **env):
    return subprocess.Popen(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(code)],
        env={**os.environ, **{name: str(value) for name, value in env.items()}},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def finish(process):
    try:
        output, _ = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output


def run(code, cwd=ROOT, **env):
    """Runs Python with np, registry and ops imported, and returns what it printed."""
    return finish(start(code, cwd, **env))


def without_compiler(code, folder, **env):
    """As `run`, with no compiler and no cache, and with `x` set to a float32 array of one 1."""
    nowhere = folder / "nowhere"
    bare = {"PATH": nowhere, "CC": "", "CUDA_HOME": nowhere, "REGISTRY_CACHE_DIR": nowhere}
    output = run(f"x = np.float32([1])\n{code}", folder, PYTHONDONTWRITEBYTECODE=1, **bare, **env)
    assert not nowhere.exists()
    return output
