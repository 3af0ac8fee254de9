"""Formulas on narrow, integer and complex dtypes, beside NumPy and, where it has them, torch."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import harness
import numpy as np
import options
import torch

import registry
from registry import ops
from registry.core.dtypes import numpy_type

#: For each group: from a name to its arguments' dtypes and its function. A cast names its target.
CASES: dict[str, dict[str, tuple[str, Any]]] = {
    "narrow": {
        "abs": ("float16", lambda x: abs(x)),
        "negative": ("bfloat16", lambda x: -x),
        "copy": ("float16", "float16"),
        "to_half": ("float64", "float16"),
        "int64_to_bytes": ("int64", "uint8"),
        "int32_to_bytes": ("int32", "int8"),
        "add_bytes": ("uint8 uint8", lambda x, y: x + y),
        "add_int64": ("int64 int64", lambda x, y: x + y),
    },
    "division": {
        "int64_by_array": ("int64 int64", lambda x, y: x // y),
        "int64_by_number": ("int64", partial(ops.floor_divide, y=7)),
        "int64_by_constant": ("int64", lambda x: x // 7),
        "int32_by_number": ("int32", partial(ops.floor_divide, y=7)),
        "int8_by_number": ("int8", partial(ops.floor_divide, y=7)),
        "uint8_by_number": ("uint8", partial(ops.floor_divide, y=7)),
        "uint8_by_constant": ("uint8", lambda x: x // 7),
        "uint16_by_number": ("uint16", partial(ops.floor_divide, y=257)),
    },
    "images": {
        "normalize": ("uint16", lambda x: x.astype("float32") / 65535),
        "to_8_bits": ("uint16", lambda x: (x >> 8).astype("uint8")),
        "dark_frame": ("uint16 uint16", lambda x, dark: np.where(x > dark, x - dark, 0)),
        "window": ("uint16", lambda x: np.clip((x - 1000.0) * 0.01, 0, 255).astype("uint8")),
        "average": ("uint16 uint16", lambda x, y: ((x.astype("u4") + y) >> 1).astype("u2")),
        "threshold": ("uint16", lambda x: x > 3000),
        "gamma": ("uint16", lambda x: ((x / np.float32(65535)) ** 0.45 * 65535).astype("u2")),
        "sum": ("uint16", lambda x: x.sum()),
        "max": ("uint16", lambda x: x.max()),
        "bin_2x2": ("uint16", lambda x: x[::2, ::2] + x[1::2, ::2] + x[::2, 1::2] + x[1::2, 1::2]),
        "pad": ("uint16", lambda x: np.pad(x, 4, "reflect")),
    },
    "complex": {
        f"{name}_{dtype[7:]}": (" ".join([dtype] * function.__code__.co_argcount), function)
        for dtype in ("complex64", "complex128")
        for name, function in {
            "add": lambda z, w: z + w,
            "multiply": lambda z, w: z * w,
            "divide": lambda z, w: z / w,
            "abs": lambda z: abs(z),
            "angle": lambda z: np.angle(z),
            "exp": lambda z: np.exp(z),
            "log": lambda z: np.log(z),
            "sqrt": lambda z: np.sqrt(z),
            "phase_correlation": lambda z, w: z * w.conj() / (abs(z * w.conj()) + 1e-6),
            "inner": lambda z, w: (z.conj() * w).sum(-1),
        }.items()
    },
    "float8": {
        "to_e4m3": ("float32", "float8_e4m3fn"),
        "to_e5m2": ("float32", "float8_e5m2"),
        "from_e4m3": ("float8_e4m3fn", "float32"),
        "from_e5m2": ("float8_e5m2", "float32"),
    },
}
_IN_TORCH = {"abs", "negative", "add_bytes", "add_int64", "int64_by_array", "int64_by_constant"}


def sample(dtype: Any, shape: tuple[int, int], seed: int) -> Any:
    if dtype.kind in "iu":
        top = min(np.iinfo(dtype).max, 10**9)
        return np.random.default_rng(seed).integers(1, top, shape, dtype)
    real, imaginary = (options.normal(shape, np.dtype("f4"), 2 * seed + k) for k in (0, 1))
    return (real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def as_tensor(array: Any) -> torch.Tensor:
    bits = torch.from_numpy(array.view(f"i{min(array.itemsize, 8)}"))
    return bits.view(getattr(torch, array.dtype.name))


def contenders(name: str, function: Any, args: list[Any]) -> dict[str, Callable[[], Any]]:
    tensors = list(map(as_tensor, args))
    if isinstance(function, str):
        return {
            harness.OURS: partial(ops.cast, *args, function),
            "numpy": partial(args[0].astype, numpy_type(function)),
            "torch": partial(tensors[0].to, getattr(torch, function), copy=True),
        }
    if isinstance(function, partial):
        divisor = function.keywords["y"]
        return {
            harness.OURS: partial(function.func, *args, divisor),
            "numpy": partial(np.floor_divide, *args, divisor),
        }
    found = {
        harness.OURS: partial(registry.transform(function, name=name), *args),
        "numpy": partial(function, *args),
    }
    own = getattr(torch, name.partition("_")[0], function) if args[0].dtype.kind == "c" else None
    if name in _IN_TORCH or own:
        found["torch"] = partial(
            function if name.startswith("inner") else own or function, *tensors
        )
    return found


def check(got: Any, expected: Any) -> None:
    """Integers may be one off where a float was truncated on the way."""
    assert got.dtype == expected.dtype, (got.dtype, expected.dtype)
    slack = int(got.dtype.kind in "iu") or 1e-4
    np.testing.assert_allclose(got.astype("c16"), expected.astype("c16"), rtol=1e-5, atol=slack)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="cases or groups to run (default: all)")
    parser.add_argument("--sizes", nargs="+", choices=options.SIZES, default=list(options.SIZES))
    parser.add_argument("--threads", nargs="+", type=int, default=[1])
    parser.add_argument("--rounds", type=int, default=8)
    chosen, results = parser.parse_args(), []
    cases = [(group, name, *own) for group in CASES for name, own in CASES[group].items()]
    for group, name, names, function in cases:
        for size in chosen.sizes if {group, name} & {*chosen.names} or not chosen.names else ():
            dtypes = list(map(numpy_type, names.split()))
            shape = options.SIZES[size] // dtypes[0].itemsize // 512, 512
            runs = contenders(name, function, [sample(k, shape, n) for n, k in enumerate(dtypes)])
            check(runs[harness.OURS](), runs["numpy"]())
            for count in chosen.threads:
                harness.use_threads(count)
                label = f"{group} {name} {size} threads={count}"
                results.append(harness.Result(label, harness.race(runs, chosen.rounds)))
                print(results[-1], flush=True)
    harness.summarize(results, ["", *CASES])


if __name__ == "__main__":
    main()
