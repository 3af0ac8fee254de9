"""The command line and the data that the throughput benchmarks share."""

import argparse
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

#: Bytes an array. Three small ones fit a second-level cache; two large ones overflow the third.
SIZES = {"in-cache": 128 * 2**10, "in-memory": 32 * 2**20}
GROUPS = ["", "threads=1", "threads=2", *SIZES, "float32", "float64"]


def parse(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", help="cases to run (default: all)")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--dtypes", nargs="+", default=["float32", "float64"])
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--out", action="store_true", help="write into an existing array")
    parser.add_argument("--peers", nargs="+", help="such as numpy numba (default: all)")
    return parser.parse_args()


def entered(options: argparse.Namespace, contenders: dict[str, Any]) -> dict[str, Any]:
    """Ours, which is the first, and the chosen peers."""
    names = [next(iter(contenders)), *(options.peers or contenders)]
    return {name: contenders[name] for name in names if name in contenders}


def cases(options: argparse.Namespace, names: Any) -> Iterator[tuple[str, str, np.dtype, int]]:
    """A label, a name, a dtype and a number of elements."""
    for name, dtype, size in product(options.names or names, options.dtypes, options.sizes):
        yield (
            f"{name} {dtype} {size}",
            name,
            np.dtype(dtype),
            SIZES[size] // np.dtype(dtype).itemsize,
        )


def normal(shape: Any, dtype: np.dtype, seed: int) -> Any:
    return np.random.default_rng(seed).standard_normal(shape, dtype)
