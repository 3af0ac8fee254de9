"""Calls the built-ins at random: each against its reference, and then with one bad argument."""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support import random_calls

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("count", nargs="?", type=int, default=10_000)
parser.add_argument("--seed", type=int, default=0)
random_calls.main(**vars(parser.parse_args()))
