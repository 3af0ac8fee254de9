"""The built-in transforms beside each peer's own function, or its compiled formula."""

from collections.abc import Callable
from functools import partial
from typing import Any

import harness
import numpy as np
import options
import peers
import scipy.special
import torch

from registry import ops
from registry.dispatch import table
from registry.dispatch.op import traits_of

F = torch.nn.functional
#: Each op as an expression, and as torch's own function.
CASES: dict[str, tuple[str, Callable[..., Any]]] = {
    "add": ("x + y", torch.add),
    "subtract": ("x - y", torch.sub),
    "multiply": ("x * y", torch.mul),
    "divide": ("x / y", torch.div),
    "floor_divide": ("x // y", torch.floor_divide),
    "power": ("x ** y", torch.pow),
    "maximum": ("maximum(x, y)", torch.maximum),
    "minimum": ("minimum(x, y)", torch.minimum),
    "abs": ("abs(x)", torch.abs),
    "negative": ("-x", torch.neg),
    "sqrt": ("sqrt(x)", torch.sqrt),
    "exp": ("exp(x)", torch.exp),
    "log": ("log(x)", torch.log),
    "erf": ("erf(x)", torch.erf),
    "tanh": ("tanh(x)", torch.tanh),
    "sigmoid": ("1.0 / (1.0 + exp(-x))", torch.sigmoid),
    "relu": ("maximum(x, 0.0)", partial(torch.clamp_min, min=0)),
    "relu6": ("minimum(maximum(x, 0.0), 6.0)", partial(torch.clamp, min=0, max=6)),
    "clip": ("minimum(maximum(x, -1.0), 1.0)", partial(torch.clamp, min=-1, max=1)),
    "leaky_relu": ("where(x > 0.0, x, 0.01 * x)", torch._C._nn.leaky_relu),
    "hard_sigmoid": ("minimum(maximum(x * 0.16666667 + 0.5, 0.0), 1.0)", torch._C._nn.hardsigmoid),
    "hard_swish": ("x * minimum(maximum(x * 0.16666667 + 0.5, 0.0), 1.0)", torch._C._nn.hardswish),
    "swish": ("x / (1.0 + exp(-x))", torch._C._nn.silu),
    "mish": ("x * tanh(log1p(exp(x)))", torch._C._nn.mish),
    "gelu": ("0.5 * x * (1.0 + erf(x * 0.70710678))", F.gelu),
}
OPTIONS = {"clip": {"min": -1.0, "max": 1.0}}
POSITIVE = ("sqrt", "log", "power")
UFUNCS = {"erf": scipy.special.erf, "sigmoid": scipy.special.expit}


def transform_case(name: str, dtype: np.dtype, count: int, with_out: bool) -> tuple[Any, Any]:
    text, in_torch = CASES[name]
    args = [options.normal(count, dtype, seed) for seed, _ in enumerate(peers.variables(text))]
    args = [abs(arg) + 0.01 if name in POSITIVE or "divide" in name else arg for arg in args]
    out = np.zeros(count, dtype) if with_out else None
    into = {"out": torch.from_numpy(out)} if with_out else {}
    contenders = {
        harness.OURS: partial(getattr(ops, name), *args, **OPTIONS.get(name, {}), out=out),
        **peers.eager(text, args),
        "torch": partial(in_torch, *map(torch.from_numpy, args), **into),
        **peers.fused(text, args, out),
    }
    if isinstance(ufunc := UFUNCS.get(name, getattr(np, name, None)), np.ufunc):
        contenders["numpy"] = partial(ufunc, *args, out=out)
    return contenders, peers.as_function(text)(*(arg.astype(np.float64) for arg in args))


def cast_case(dtype: np.dtype, count: int, with_out: bool) -> tuple[Any, Any]:
    """An image's bytes to a float."""
    x = np.random.default_rng(0).integers(0, 256, count, np.uint8)
    tensor, out = torch.from_numpy(x), np.zeros(count, dtype)
    target = torch.from_numpy(out)
    contenders = {
        harness.OURS: partial(ops.cast, x, dtype, out=out if with_out else None),
        "numpy": (lambda: (np.copyto(out, x), out)[1]) if with_out else partial(x.astype, dtype),
        "torch": partial(target.copy_, tensor) if with_out else partial(tensor.to, target.dtype),
    }
    return contenders, x.astype(np.float64)


def main() -> None:
    chosen, results = options.parse(__doc__), []
    names = [name for name, op in table.builtins().items() if traits_of(op).elementwise]
    for label, name, dtype, count in options.cases(chosen, names):
        make = cast_case if name == "cast" else partial(transform_case, name)
        found, expected = make(dtype, count, chosen.out)
        results += harness.measure(label, options.entered(chosen, found), expected, chosen.threads)
    harness.summarize(results, options.GROUPS)


if __name__ == "__main__":
    main()
