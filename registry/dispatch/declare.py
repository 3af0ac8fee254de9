"""The decorators that make ops."""

import copyreg
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ParamSpec, overload

import numpy as np

from registry.core.dtypes import (
    FLOAT16,
    FLOATS,
    INEXACT,
    AnyDType,
    DType,
    Shape,
    as_dtype,
    promote,
)
from registry.core.errors import ArgumentError, SignatureError
from registry.core.keys import Key
from registry.dispatch import pickling, table
from registry.dispatch.arranged import Arrangement, ArrangingEngine, as_formula
from registry.dispatch.definition import FormulaDefinition
from registry.dispatch.op import Dispatcher, Op, Transform, traits_of, user_transform
from registry.dispatch.reference import Reference
from registry.dispatch.samples import Shaped
from registry.dispatch.templated import Planner, TemplateDefinition, Variant
from registry.dispatch.traits import ELEMENTWISE, ON_WHOLE_ARRAYS, Role, Traits
from registry.formula.formula import Formula, Option

P = ParamSpec("P")

for _class in Op, Transform:
    copyreg.pickle(_class, pickling.reduced)


@overload
def transform(
    function: Callable[P, Any],
    /,
    *,
    name: str | None = None,
    dtypes: Iterable[AnyDType] | None = None,
    variants: Iterable[Mapping[str, Any]] = (),
    mutates: str | Iterable[str] = (),
) -> Transform[P]: ...


@overload
def transform(
    *,
    name: str | None = None,
    dtypes: Iterable[AnyDType] | None = None,
    variants: Iterable[Mapping[str, Any]] = (),
    mutates: str | Iterable[str] = (),
) -> Callable[[Callable[P, Any]], Transform[P]]: ...


def transform(
    function: Any = None,
    /,
    *,
    name: Any = None,
    dtypes: Any = None,
    variants: Any = (),
    mutates: Any = (),
) -> Any:
    """Make a NumPy formula an op that runs as fused, vectorized, threaded passes.

    Positional parameters are arrays, and keyword-only ones are run-time scalars. The formula may
    also reduce, slice, join, index and multiply its arrays.
    The op is named `module.function` unless `name` is given. `dtypes` limits it to arguments that
    promote to one of those. Nothing is traced or compiled until the op is called or looked up.

    Each of `variants` gives some arrays' dtypes and some options, as in `{"x": "uint8"}`, for
    `registry build` and `registry.check` to cover beside the usual ones. In the place of a dtype
    it may give a shape or an example array, for a formula that needs shapes of its own.

    In-place statements on the arrays that `mutates` names write to the caller's own. On any other
    they leave the caller's array alone.
    """
    if function is None:
        options = {"name": name, "dtypes": dtypes, "variants": variants, "mutates": mutates}
        return functools.partial(transform, **options)
    if isinstance(function, Transform):
        function, mutates = function.__wrapped__, mutates or traits_of(function).mutates
    formula = Formula(function)
    covered, mutated = _variants(formula, variants), _mutated(formula, mutates)
    op = user_transform(function, name_of(function, name), dtypes_of(dtypes), covered, mutated)
    table.register(op)
    return op


def _mutated(formula: Formula, given: Any) -> tuple[str, ...]:
    """The names in `mutates`, in the order of the parameters."""
    arrays = [each.name for each in formula.parameters[: formula.arrays]]
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if unknown := [each for each in names if each not in arrays]:
        raise SignatureError(
            f"mutates takes the names of arrays ({', '.join(arrays)}), not {unknown[0]!r}"
        )
    return tuple(each for each in arrays if each in names)


def _variants(formula: Formula, given: Any) -> list[dict[str, Any]]:
    """The usual call and those given, each with every setting of up to four bools."""
    names = [each.name for each in formula.parameters]
    listed: list[dict[str, Any]] = [{}]
    for each in [given] if isinstance(given, Mapping | str) else given:
        if not isinstance(each, Mapping) or not set(each) <= set(names):
            raise SignatureError(
                f"a variant maps some of {', '.join(names)} to values, not {each!r}"
            )
        own = [
            k.name
            for k in formula.parameters[: formula.arrays]
            if type(k.default) not in (bool, str)
        ]
        arrays = {name: _array_in(each[name]) for name in own if name in each}
        listed.append({**each, **arrays})
    usual = formula.usual_kinds(FLOAT16, {})
    bools = {
        name: (kind.value, not kind.value)
        for name, kind in zip(names, usual, strict=True)
        if isinstance(kind, Option) and isinstance(kind.value, bool)
    }
    settings = itertools.product(*list(bools.values())[:4])
    return [dict(zip(bools, own, strict=False)) | each for own in settings for each in listed]


def _array_in(given: Any) -> Any:
    """A variant's entry for an array: a dtype, a shape, an example, or None for none."""
    if isinstance(given, np.ndarray):
        return Shaped(given.shape, as_dtype(given.dtype))
    if isinstance(given, tuple):
        return given if isinstance(given, Shaped) else Shaped(given)
    return given if given is None else as_dtype(given)


def name_of(function: Any, chosen: Any) -> str:
    """A user's op's name: the one chosen, unless there is none or a built-in has it."""
    if chosen is not None and not (isinstance(chosen, str) and chosen):
        raise SignatureError(f"an op's name must be a non-empty string, not {chosen!r}")
    if chosen and chosen not in table.builtins():
        return str(chosen)
    module, own = table.origin_of(function)
    return f"{module}.{chosen or own}"


def dtypes_of(given: Any) -> tuple[DType, ...]:
    """Check a decorator's `dtypes` argument. None is all of them."""
    if given is None:
        return tuple(DType)
    dtypes = tuple(map(as_dtype, [given] if isinstance(given, str | type | np.dtype) else given))
    if not dtypes or len(set(dtypes)) < len(dtypes):
        raise ArgumentError(f"dtypes must name at least one dtype, each once, not {given!r}")
    return dtypes


def formula_op(
    dtypes: Iterable[DType],
    *,
    arrays: int = 1,
    role: Role | None = None,
    clamp: Callable[..., tuple[Any, Any]] | None = None,
    checks_integers: bool = False,
    **details: Any,
) -> Callable[[Callable[P, Any]], Transform[P]]:
    """Declare a built-in transform. One for floats alone converts integers, as `np.exp` does.

    `role`, `clamp` and `checks_integers` are traits, and `details` are fields of its definition.
    """
    traits = ELEMENTWISE._replace(
        results=1, role=role, clamp=clamp, checks_integers=checks_integers
    )

    def declare(function: Callable[P, Any]) -> Transform[P]:
        promotes = tuple(dtypes) in (FLOATS, INEXACT)
        formula = Formula(_on_floats(function) if promotes else function, arrays)
        definition = FormulaDefinition(
            function.__name__,
            tuple(dtypes),
            formula,
            traits=traits,
            builtin=True,
            promotes=promotes,
            **details,
        )
        op: Transform[P] = Transform(definition)
        table.register(op)
        return op

    return declare


def array_formula_op(
    arrays: int, shapes: Iterable[Mapping[str, Shape]], role: Role | None = None
) -> Callable[[Callable[P, Any]], Transform[P]]:
    """Declare a built-in array formula on floats, with the shapes of the calls to prebuild."""

    def declare(function: Callable[P, Any]) -> Transform[P]:
        definition = FormulaDefinition(
            function.__name__,
            FLOATS,
            Formula(function, arrays),
            traits=ON_WHOLE_ARRAYS._replace(results=1, role=role),
            builtin=True,
            variants=[{name: Shaped(own) for name, own in each.items()} for each in shapes],
        )
        op: Transform[P] = Transform(definition)
        table.register(op)
        return op

    return declare


def _on_floats(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def converting(x: Any, *args: Any, **kwargs: Any) -> Any:
        real = x.astype(promote([x.dtype, FLOAT16])) if x.dtype.kind in "biu" else x
        return function(real, *args, **kwargs)

    return converting


def arranged_formula_op(
    function: Callable[..., Any],
    dtypes: Iterable[DType],
    reference: Reference,
    *,
    arrays: int,
    summed: bool = False,
    role: Role | None = None,
    gradient: Op | None = None,
) -> Callable[[Callable[..., Arrangement]], Op]:
    """Declare a built-in formula whose arrays line up as the decorated function says.

    That function has the op's parameters, and gets shapes for the first `arrays` of them. With
    `summed`, the formula's last output is added up along the axes where its view has size 1.
    """

    def declare(arrange: Callable[..., Arrangement]) -> Op:
        formula = Formula(function, summed=summed)
        define = functools.partial(
            FormulaDefinition, arrange.__name__, tuple(dtypes), formula, builtin=True
        )
        plain: Any = None if summed else Transform(define(traits=ELEMENTWISE._replace(role=role)))
        traits = Traits(
            tuple(inspect.signature(arrange).parameters)[:arrays],
            takes_numbers=True,
            results=1 + summed,
            formula=as_formula(function, arrange, arrays),
            gradient=gradient,
            as_elementwise=plain,
        )
        definition = define(traits=traits, reference=reference, arrange=arrange)
        table.register(op := Op(Dispatcher(definition, ArrangingEngine)))
        return op

    return declare


def template_op(
    dtypes: Iterable[DType],
    variants: Callable[[Key], Iterable[Variant]],
    traits: Traits,
    reference: Reference | None = None,
    *,
    part_of: str | None = None,
) -> Callable[[Callable[..., Any]], Op]:
    """Declare a built-in with templates of its own, from the function that plans its launches.

    One that only graphs use is not registered. It is `part_of` an op, whose build has its kernels.
    """

    def declare(plan: Callable[..., Any]) -> Op:
        definition = TemplateDefinition(
            part_of or plan.__name__,
            tuple(dtypes),
            plan,
            variants,
            traits=traits,
            reference=reference,
            builtin=True,
        )
        op = Op(Dispatcher(definition, Planner))
        if not part_of:
            table.register(op)
        return op

    return declare
