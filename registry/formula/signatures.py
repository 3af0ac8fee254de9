"""The parameters of a formula, from those of a function that was not written to be one."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from registry.core.errors import SignatureError


def declared_by(function: Callable[..., Any]) -> inspect.Signature:
    if not isinstance(function, np.ufunc):  # its defaults contradict each other when passed
        with suppress(TypeError, ValueError):
            return inspect.signature(function)
    raise SignatureError(
        f"a formula must be a Python function, not {function!r}; wrap it in a lambda"
    )


def of_arrays(arrays: int, scalars: int = 0) -> inspect.Signature:
    """The parameters `x0, x1, ..., *, s0, s1, ...`, for a formula that is made by a program."""
    kind = inspect.Parameter
    parameters = [kind(f"x{k}", kind.POSITIONAL_OR_KEYWORD) for k in range(arrays)]
    parameters += [kind(f"s{k}", kind.KEYWORD_ONLY) for k in range(scalars)]
    return inspect.Signature(parameters)


def served(declared: inspect.Signature) -> inspect.Signature:
    """The parameters that kernels are made for.

    `*args` and `**kwargs` are left out, and a call that uses them gets a formula of its own. So is
    `out=None`, since every op takes that itself.
    """
    kept: list[inspect.Parameter] = []
    for each in declared.parameters.values():
        if each.name in ("out", "stream") and each.default is not None:
            raise SignatureError(f"every op already takes {each.name}=; rename that parameter")
        if each.kind == each.VAR_POSITIONAL and not kept:
            kept.append(each.replace(kind=each.POSITIONAL_ONLY))
        elif each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            kept.append(each)
    own = next((k for k, each in enumerate(kept) if each.name in ("out", "stream")), len(kept))
    later = [k.replace(kind=k.KEYWORD_ONLY) for k in kept[own:] if k.name not in ("out", "stream")]
    return declared.replace(parameters=[*kept[:own], *later])
