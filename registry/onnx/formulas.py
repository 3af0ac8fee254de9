"""Makes ops of the NumPy functions that ONNX's operators are written in."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from registry.core.dtypes import DType
from registry.dispatch.op import Op, dispatcher_of, user_transform
from registry.formula import signatures

Function = Callable[..., Any]


@lru_cache(maxsize=1024)
def op_of(function: Function) -> Op:
    """The function as a transform that is not registered. Its kernels compile on first use."""
    name = function.__name__.strip("_")
    return dispatcher_of(user_transform(function, name, tuple(DType), [{}], ())).frozen()


@lru_cache(maxsize=1024)
def of_arrays(function: Function, count: int, *options: Any) -> Function:
    """A formula of `count` arrays that calls `function(*arrays, *options)`.

    This serves where a formula's own parameters will not do: for a ufunc, a tuple of axes, or any
    number of inputs.
    """

    def formula(*arrays: Any) -> Any:
        return function(*arrays, *options)

    formula.__signature__ = signatures.of_arrays(count)  # type: ignore[attr-defined]
    formula.__name__ = function.__name__
    return formula


def on_constants(function: Function, arrays: list[Any], options: dict[str, Any]) -> Any:
    """What NumPy itself gives, which spares a kernel that would run only once."""
    with np.errstate(all="ignore"):
        return function(*arrays, **options)
