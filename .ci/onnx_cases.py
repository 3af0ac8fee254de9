"""Runs ONNX's node cases for the supported operators. None may be wrong."""

import argparse
import json
import re
import sys
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main() -> int:
    sys.path[:0] = [str(ROOT), str(ROOT / "tests")]
    import onnx
    from support import cuda, onnx_cases

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for the cases' names")
    parser.add_argument("--place", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--emulate", action="store_true", help="run CUDA on the host emulation")
    parser.add_argument("--record", action="store_true", help="update the list of refused cases")
    options = parser.parse_args()
    if options.emulate:
        cuda.install()
    chosen = {k: case for k, case in onnx_cases.cases().items() if re.search(options.only, k)}
    counts, refused = Counter[str](), set()
    for name, case in chosen.items():
        kind, _, why = onnx_cases.verdict(case, options.place).partition(": ")
        counts[kind] += 1
        if why:
            print(f"{name}: {kind}: {why}", flush=True)
        if kind == "refused":
            refused.add(name)
    ours = sum(map(onnx_cases.has_our_dtypes, chosen.values()))
    print(f"{len(chosen)} cases, of which {ours} have only tensors of our dtypes: {dict(counts)}")
    if options.record:
        recorded = json.loads(onnx_cases.RECORD.read_text())
        refused |= set(recorded["refused"]) - chosen.keys()
        recorded |= {"onnx": onnx.__version__, "refused": sorted(refused)}
        onnx_cases.RECORD.write_text(json.dumps(recorded, indent=1) + "\n")
    return bool(counts["wrong"])


if __name__ == "__main__":
    sys.exit(main())
