"""Runs mutated ONNX models. Each must give a result or a RegistryError."""

import argparse
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main() -> int:
    sys.path[:0] = [str(ROOT), str(ROOT / "tests")]
    from support.fuzzing import fuzz

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first case's number")
    parser.add_argument("--count", type=int, default=10_000, help="default: 10,000")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        counts, failures = fuzz(options.first, options.count, REGISTRY_CACHE_DIR=cache)
    for number, text in failures.items():
        print(f"--first {number} --count 1\n{text}\n")
    print(", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
