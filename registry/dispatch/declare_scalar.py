"""The decorator that makes an op of a function of scalars."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, overload

from registry.core.dtypes import AnyDType
from registry.dispatch.declare import transform
from registry.dispatch.op import Transform
from registry.formula.scalar.function import ScalarFunction, unwrapped


@overload
def vectorize(
    function: Callable[..., Any],
    /,
    *,
    name: str | None = None,
    dtypes: Iterable[AnyDType] | None = None,
    variants: Iterable[Mapping[str, Any]] = (),
) -> Transform[...]: ...


@overload
def vectorize(
    *,
    name: str | None = None,
    dtypes: Iterable[AnyDType] | None = None,
    variants: Iterable[Mapping[str, Any]] = (),
) -> Callable[[Callable[..., Any]], Transform[...]]: ...


def vectorize(function: Any = None, /, **options: Any) -> Any:
    """Make a function of scalars an op that calls it on each element of its broadcast arrays.

    The function may branch, loop, return early and call other Python functions. The op is a
    transform in every other way, and `name`, `dtypes` and `variants` are as for one.
    """
    if function is None:
        return functools.partial(vectorize, **options)
    op = transform(ScalarFunction(function := unwrapped(function)), **options)
    op.__wrapped__ = function
    return op
