"""Builds, tests, sanitizes and benchmarks on this machine's GPU, offline, within 10 minutes."""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
DEADLINE = time.monotonic() + 570
PYTEST = [sys.executable, "-m", "pytest", "-q", "--slow", "-m", "cuda", "-p", "no:cacheprovider"]
#: Prebuilt kernels only, since the sanitizer slows everything that it watches.
SANITIZED = {
    "memcheck": "test_recorded or odd_element or large_flat or one_array_of_any_length "
    "or a_bound_call_is_captured or halves_and_empty",
    "racecheck": "test_recorded or sums_repeat or halves_and_empty",
    "synccheck": "test_recorded or sums_repeat or halves_and_empty",
}


class Step(NamedTuple):
    name: str
    command: list[str]
    #: Seconds that must be left for the steps after it.
    leaves: int
    #: Whether its lines of a name, a tab and a figure go in the table.
    has_figures: bool = False


def stages(rehearsing: bool, logs: Path) -> Iterator[list[Step]]:
    """The steps of a stage run side by side."""
    from registry.backends.cuda.gpu import capabilities

    build = [sys.executable, "build.py", "--places", "cpu", "cuda"]
    workers = str(min(12, len(os.sched_getaffinity(0))))
    tests, benchmark = [*PYTEST, "-n", workers], [sys.executable, "benchmarks/gpu.py"]
    subsets = SANITIZED
    if not rehearsing:
        build += ["--cuda-archs", *map(str, set(capabilities()))]
    else:
        build += ["--ops", "relu", "--dtypes", "float32", "--output", str(logs / "build")]
        tests = [*PYTEST, "tests/backends/test_cuda.py", "-k", "odd_element"]
        subsets = {"memcheck": "odd_element"}
        benchmark = [sys.executable, "tests/support/rehearsal.py"]
    yield [Step("build", build, 0)]
    yield [Step("tests", tests, 290)]
    sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    options = ["--error-exitcode=1", "--report-api-errors=no"]
    yield [
        Step(tool, [sanitizer, f"--tool={tool}", *options, *PYTEST, "-k", subset], 220)
        for tool, subset in subsets.items()
    ]
    yield [Step("benchmark", benchmark, 130, has_figures=True)]
    if not rehearsing:
        on_gpu = ["--device", "cuda"]
        example = [sys.executable, "examples/train.py", *on_gpu, "--plot", str(logs / "train.png")]
        yield [Step("example", example, 80, has_figures=True)]
        yield [Step("training", [sys.executable, "benchmarks/training.py", *on_gpu], 0, True)]


def run(step: Step, logs: Path) -> tuple[bool, list[tuple[str, str]]]:
    """Whether it passed, and its rows of the table."""
    log, started = logs / f"{step.name}.log", time.monotonic()
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {**os.environ, "PYTHONUNBUFFERED": "1", "PYTHONPATH": os.pathsep.join(paths)}
    try:
        with log.open("w") as file:
            process = subprocess.Popen(
                step.command, cwd=ROOT, env=env, stdout=file, stderr=file, start_new_session=True
            )
    except OSError as error:
        return False, [(step.name, f"NOT RUN: {error}")]
    try:
        verdict = "FAILED" if process.wait(DEADLINE - step.leaves - started) else "passed"
    except subprocess.TimeoutExpired:
        verdict = "OUT OF TIME"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    lines = log.read_text(errors="replace").splitlines()
    figures = [(line.split("\t")[0], line.split("\t")[1]) for line in lines if "\t" in line]
    figures *= step.has_figures
    last = "" if not lines or (figures and verdict == "passed") else f": {lines[-1].strip('= ')}"
    summary = f"{verdict} in {time.monotonic() - started:.0f} s{last}"
    return verdict == "passed", [(step.name, summary), *figures]


def main() -> int:
    from registry import RegistryError
    from registry.backends.cuda.gpu import require_gpus

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=Path, help="a folder for each step's output")
    parser.add_argument("--rehearse", action="store_true", help="a short run that needs no GPU")
    parser.add_argument("--skip", nargs="+", default=[], metavar="STEP", help="steps to leave out")
    options = parser.parse_args()
    try:
        title = "REHEARSAL: these are not GPU results" if options.rehearse else require_gpus()[0]
    except RegistryError as error:
        parser.exit(1, f"error: {error}\n")
    logs = (options.logs or Path(tempfile.mkdtemp(prefix="registry-gpu-"))).absolute()
    logs.mkdir(parents=True, exist_ok=True)
    results: list[tuple[bool, list[tuple[str, str]]]] = []
    for steps in stages(options.rehearse, logs):
        if not (stage := [step for step in steps if step.name not in options.skip]):
            continue
        print(f"running {', '.join(step.name for step in stage)}", file=sys.stderr)
        with ThreadPoolExecutor() as pool:
            results += pool.map(lambda step: run(step, logs), stage)
        if stage[0].name == "build" and not results[0][0]:  # nothing can run without the build
            break
    table = [("GPU", title), *(row for _, rows in results for row in rows), ("logs", str(logs))]
    for left, right in table:
        print(f"{left:{max(len(row[0]) for row in table)}}  {right}")
    return int(not all(passed for passed, _ in results))


if __name__ == "__main__":
    sys.exit(main())
