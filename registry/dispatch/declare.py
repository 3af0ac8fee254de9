"""The decorators that make ops."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ParamSpec, overload

import numpy as np

from registry.core.dtypes import FLOAT16, FLOATS, AnyDType, DType, as_dtype, is_float, promote
from registry.core.errors import ArgumentError, SignatureError
from registry.core.keys import Key
from registry.dispatch import table
from registry.dispatch.arranged import Arranged, Rule
from registry.dispatch.definition import Definition
from registry.dispatch.op import Transform
from registry.dispatch.templated import Templated, Templates, Variant
from registry.dispatch.traits import ELEMENTWISE, Broadcast, Role, Traits
from registry.formula.formula import Formula, Option

P = ParamSpec("P")


@overload
def transform(
    function: Callable[P, Any],
    /,
    *,
    name: str | None = None,
    dtypes: Iterable[AnyDType] | None = None,
    variants: Iterable[Mapping[str, Any]] = (),
) -> Transform[P]: ...


@overload
def transform(
    *,
    name: str | None = None,
    dtypes: Iterable[AnyDType] | None = None,
    variants: Iterable[Mapping[str, Any]] = (),
) -> Callable[[Callable[P, Any]], Transform[P]]: ...


def transform(
    function: Any = None, /, *, name: Any = None, dtypes: Any = None, variants: Any = ()
) -> Any:
    """Make a NumPy formula an op that runs as one fused, vectorized, threaded pass.

    Positional parameters are arrays, which broadcast. Keyword-only parameters are run-time scalars.
    The op is named `module.function` unless `name` is given. `dtypes` limits it to arguments that
    promote to one of those. Nothing is traced or compiled until the op is called or looked up.

    Each of `variants` gives some arrays' dtypes and some options, as in `{"x": "uint8"}`, for
    `registry build` and `registry.check` to cover beside the usual ones.
    """
    if function is None:
        return functools.partial(transform, name=name, dtypes=dtypes, variants=variants)
    if isinstance(function, Transform):
        function = function.__wrapped__
    covered = _variants(Formula(function), variants)
    op: Transform[...] = Transform._of(
        function, name_of(function, name), dtypes_of(dtypes), covered
    )
    table.register(op)
    return op


def _variants(formula: Formula, given: Any) -> list[dict[str, Any]]:
    """The usual call and those given, each with every setting of up to four bools."""
    names = [each.name for each in formula.parameters]
    listed: list[dict[str, Any]] = [{}]
    for each in [given] if isinstance(given, Mapping | str) else given:
        if not isinstance(each, Mapping) or not set(each) <= set(names):
            raise SignatureError(
                f"a variant maps some of {', '.join(names)} to values, not {each!r}"
            )
        arrays = {name: as_dtype(each[name]) for name in names[: formula.arrays] if name in each}
        listed.append({**each, **arrays})
    usual = formula.usual_kinds(FLOAT16, {})
    bools = {
        name: (kind.value, not kind.value)
        for name, kind in zip(names, usual, strict=True)
        if isinstance(kind, Option) and isinstance(kind.value, bool)
    }
    settings = itertools.product(*list(bools.values())[:4])
    return [dict(zip(bools, own, strict=False)) | each for own in settings for each in listed]


def name_of(function: Any, chosen: Any) -> str:
    if chosen is not None and not (isinstance(chosen, str) and chosen):
        raise SignatureError(f"an op's name must be a non-empty string, not {chosen!r}")
    if chosen and chosen not in table.builtins():
        return str(chosen)
    module, own = table.origin_of(function)
    return f"{module}.{chosen or own}"


def dtypes_of(given: Any) -> tuple[DType, ...]:
    if given is None:
        return tuple(DType)
    dtypes = tuple(map(as_dtype, [given] if isinstance(given, str | type | np.dtype) else given))
    if not dtypes or len(set(dtypes)) < len(dtypes):
        raise ArgumentError(f"dtypes must name at least one dtype, each once, not {given!r}")
    return dtypes


def builtin(
    dtypes: Iterable[DType],
    *,
    arrays: int = 1,
    role: Role | None = None,
    clamp: Callable[..., tuple[Any, Any]] | None = None,
    checks_integers: bool = False,
    **details: Any,
) -> Callable[[Callable[P, Any]], Transform[P]]:
    """Declare a built-in transform. One for floats alone converts integers, as `np.exp` does.

    `role`, `clamp` and `checks_integers` are traits, and `details` are fields of its Definition.
    """
    traits = ELEMENTWISE._replace(
        results=1, role=role, clamp=clamp, checks_integers=checks_integers
    )

    def declare(function: Callable[P, Any]) -> Transform[P]:
        promotes = tuple(dtypes) == FLOATS
        formula = Formula(_on_floats(function) if promotes else function, arrays)
        definition = Definition(
            function.__name__, formula, tuple(dtypes), True, promotes, **details
        )
        op: Transform[P] = Transform(definition, traits)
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
    formula: Callable[..., Any],
    dtypes: Iterable[DType],
    *,
    arrays: int,
    summed: bool = False,
    role: Role | None = None,
) -> Callable[[Rule], Arranged]:
    """Declare a built-in from a shape rule, which gets shapes for its first `arrays` parameters.

    With `summed`, the formula's last output is added up along the axes where its view has size 1.
    """

    def declare(rule: Rule) -> Arranged:
        definition = Definition(rule.__name__, Formula(formula, summed=summed), tuple(dtypes), True)
        traits = Traits(takes_numbers=True, results=1 + summed)
        if not summed:
            same: Transform[...] = Transform(definition, ELEMENTWISE._replace(role=role))
            traits = traits._replace(
                as_elementwise=Broadcast(same, lambda *args: rule(*args).inputs)
            )
        op = Arranged(definition, rule, arrays, traits)
        table.register(op)
        return op

    return declare


def templated(
    dtypes: Iterable[DType], variants: Callable[[Key], Iterable[Variant]], traits: Traits
) -> Callable[[Callable[..., Any]], Templated]:
    """Declare a built-in with templates of its own, from the function that plans its launches."""

    def declare(plan: Callable[..., Any]) -> Templated:
        op = Templated(Templates(plan.__name__, plan, tuple(dtypes), variants), traits)
        table.register(op)
        return op

    return declare
