"""The decorators that make ops."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, overload

import numpy as np

from registry.codegen.closure import Closure
from registry.codegen.formula import Formula
from registry.core.dtypes import FLOAT16, FLOATS, AnyDType, DType, as_dtype, is_float, promote
from registry.core.errors import ArgumentError, SignatureError
from registry.core.keys import Key
from registry.dispatch import table
from registry.dispatch.arranged import Arranged, Rule
from registry.dispatch.definition import Definition
from registry.dispatch.op import Transform
from registry.dispatch.templated import Templated, Templates, Variant

P = ParamSpec("P")


@overload
def transform(
    function: Callable[P, Any],
    /,
    *,
    name: str | None = None,
    dtypes: Iterable[AnyDType] | None = None,
) -> Transform[P]: ...


@overload
def transform(
    *, name: str | None = None, dtypes: Iterable[AnyDType] | None = None
) -> Callable[[Callable[P, Any]], Transform[P]]: ...


def transform(function: Any = None, /, *, name: Any = None, dtypes: Any = None) -> Any:
    """Make a NumPy formula an op that runs as one fused, vectorized, threaded pass.

    Positional parameters are arrays, which broadcast. Keyword-only parameters are run-time scalars.
    The op is named `module.function` unless `name` is given. `dtypes` limits it to arguments that
    promote to one of those. Nothing is traced or compiled until the op is called or looked up.
    """
    if function is None:
        return functools.partial(transform, name=name, dtypes=dtypes)
    if isinstance(function, Transform):
        function = function.__wrapped__
    formula = Formula(function)
    formula.closure = Closure(function)
    op: Transform[...] = Transform(Definition(_name(function, name), formula, _dtypes(dtypes)))
    table.register(op)
    return op


def _name(function: Any, chosen: Any) -> str:
    if chosen is not None and not (isinstance(chosen, str) and chosen):
        raise SignatureError(f"an op's name must be a non-empty string, not {chosen!r}")
    if chosen and chosen not in table.builtins():
        return str(chosen)
    while isinstance(function, functools.partial):
        function = function.func
    own = chosen or getattr(function, "__name__", type(function).__name__)
    return f"{getattr(function, '__module__', None) or '__main__'}.{own}"


def _dtypes(given: Any) -> tuple[DType, ...]:
    if given is None:
        return tuple(DType)
    dtypes = tuple(map(as_dtype, [given] if isinstance(given, str | type | np.dtype) else given))
    if not dtypes or len(set(dtypes)) < len(dtypes):
        raise ArgumentError(f"dtypes must name at least one dtype, each once, not {given!r}")
    return dtypes


def builtin(
    dtypes: Iterable[DType], *, arrays: int = 1, **details: Any
) -> Callable[[Callable[P, Any]], Transform[P]]:
    """Declare a built-in transform. One for floats alone converts integers, as `np.exp` does."""

    def declare(function: Callable[P, Any]) -> Transform[P]:
        promotes = tuple(dtypes) == FLOATS
        formula = Formula(_on_floats(function) if promotes else function, arrays)
        definition = Definition(
            function.__name__, formula, tuple(dtypes), True, promotes, **details
        )
        op: Transform[P] = Transform(definition)
        table.register(op)
        return op

    return declare


def _on_floats(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def converting(x: Any, *args: Any, **kwargs: Any) -> Any:
        real = x if is_float(x.dtype) else x.astype(promote([x.dtype, FLOAT16]))
        return function(real, *args, **kwargs)

    return converting


def arranged(
    formula: Callable[..., Any], dtypes: Iterable[DType], *, arrays: int, summed: bool = False
) -> Callable[[Rule], Arranged]:
    """Declare a built-in from a shape rule, which gets shapes for its first `arrays` parameters.

    With `summed`, the formula's last output is added up along the axes where its view has size 1.
    """

    def declare(rule: Rule) -> Arranged:
        definition = Definition(rule.__name__, Formula(formula, summed=summed), tuple(dtypes), True)
        op = Arranged(definition, rule, arrays)
        table.register(op)
        return op

    return declare


def templated(
    dtypes: Iterable[DType], variants: Callable[[Key], Iterable[Variant]]
) -> Callable[[Callable[..., Any]], Templated]:
    """Declare a built-in with templates of its own, from the function that plans its launches."""

    def declare(plan: Callable[..., Any]) -> Templated:
        op = Templated(Templates(plan.__name__, plan, tuple(dtypes), variants))
        table.register(op)
        return op

    return declare
