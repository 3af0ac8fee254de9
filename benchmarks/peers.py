"""One expression, run by each peer in the way that is fastest for it."""

import math
import re
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numexpr
import numpy as np
import scipy.special
import torch

torch._dynamo.config.recompile_limit = 64
torch._inductor.config.cpp.dynamic_threads = True

_FUNCTIONS = "where exp log log1p sin cos tanh sqrt abs arctan2 minimum maximum floor".split()
_FLOAT = re.compile(r"(?<![\w.])(?<!\*\*)\d+\.\d+(?:e-?\d+)?")
NUMPY = {"erf": scipy.special.erf, **{name: getattr(np, name) for name in _FUNCTIONS}}
_TORCH = {name: getattr(torch, name) for name in NUMPY}
_TORCH.update(minimum=lambda a, b: a.clamp(max=b), maximum=lambda a, b: a.clamp(min=b))
_NUMBA = {
    **NUMPY,
    "erf": math.erf,
    "where": numba.njit(inline="always")(lambda c, a, b: a if c else b),
}


def as_function(text: str, names: dict[str, Any] = NUMPY) -> Callable[..., Any]:
    return eval(f"lambda {', '.join(variables(text))}: {text}", dict(names))


def variables(text: str) -> list[str]:
    return sorted(set(re.findall(r"\b[xyz]\b", text)))


def _typed_constants(text: str, dtype: np.dtype) -> tuple[str, dict[str, Any]]:
    """Numba and numexpr would otherwise compute a float32 formula in float64."""
    names = {literal: f"c{k}" for k, literal in enumerate(_FLOAT.findall(text))}
    values = {name: dtype.type(literal) for literal, name in names.items()}
    return _FLOAT.sub(lambda found: names[found.group()], text), values


@cache
def _numba_loops(text: str, dtype: np.dtype) -> tuple[Any, Any]:
    text, constants = _typed_constants(text, dtype)
    body = re.sub(r"\b([xyz])\b", r"\1[i]", text)
    space = {**_NUMBA, **constants, "prange": numba.prange}
    names = ", ".join(variables(text))
    exec(f"def loop(out, {names}):\n for i in prange(out.size): out[i] = {body}", space)
    return tuple(numba.njit(space["loop"], parallel=p, error_model="numpy") for p in (False, True))


@cache
def _compiled(text: str, with_out: bool) -> Any:
    names, space = ", ".join(variables(text)), {"f": as_function(text, _TORCH)}
    body = f"out.copy_(f({names}))" if with_out else f"f({names})"
    return torch.compile(eval(f"lambda out, {names}: {body}", space), dynamic=True)


def fused(text: str, args: list[Any], out: Any) -> dict[str, Callable[[], Any]]:
    """The peers that compile an expression of flat arrays. With `out` None, each allocates."""
    serial, parallel = _numba_loops(text, args[0].dtype)
    tensors = [None if each is None else torch.from_numpy(each) for each in (out, *args)]
    compiled = _compiled(text, out is not None)

    def with_numba() -> Any:
        result = np.empty_like(args[0]) if out is None else out
        (parallel if threaded() else serial)(result, *args)
        return result

    peers = {"numba": with_numba, "torch.compile": lambda: compiled(*tensors)}
    if "erf" not in text:
        typed, values = _typed_constants(text, args[0].dtype)
        values.update(zip(variables(text), args, strict=True))
        peers["numexpr"] = lambda: numexpr.evaluate(typed, values, out=out, casting="unsafe")
    return peers


def threaded() -> bool:
    return torch.get_num_threads() > 1


def eager(text: str, args: list[Any]) -> dict[str, Callable[[], Any]]:
    with_numpy, with_torch = as_function(text), as_function(text, _TORCH)
    tensors = [torch.from_numpy(each) for each in args]
    return {"numpy": lambda: with_numpy(*args), "torch": lambda: with_torch(*tensors)}
