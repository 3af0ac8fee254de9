"""Compares seeded random functions of scalars with Python, for the seeds FIRST to END."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support import random_scalar_programs

for seed in (seeds := range(*map(int, sys.argv[1:]))):
    print(f"seed {seed}", end="\r")
    random_scalar_programs.check(seed)
print(f"{len(seeds)} programs agree")
