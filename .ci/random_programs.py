"""Compares seeded random array formulas with NumPy: `python .ci/random_programs.py FIRST END`."""

import sys
import traceback
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support import random_programs

warnings.simplefilter("ignore", RuntimeWarning)
seeds, failures = range(*map(int, sys.argv[1:])), 0
for seed in seeds:
    try:
        random_programs.check(seed)
        if seed % 4 == 0:
            random_programs.check_other_sizes(seed)
    except Exception:
        failures += 1
        traceback.print_exc()
print(f"{len(seeds) - failures} of {len(seeds)} programs agree")
sys.exit(bool(failures))
