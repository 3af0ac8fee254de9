"""For each kind of op: a reference, and arguments drawn for a given length."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from registry.checking.traits import Traits, traits_of
from registry.core.dtypes import FLOAT32, Array, DType, Shape, is_float, numpy_type
from registry.dispatch.custom import Custom
from registry.dispatch.op import Transform
from registry.dispatch.runner import Args, Kwargs
from registry.formula.formula import Option

#: For a scalar that has no default.
_NUMBERS: dict[Any, Any] = {bool: False, int: 2, float: 1.5}
#: Where random floats lie. The later ranges are inside the domains of more functions.
SPANS = ("anywhere", "above 0", "between 0 and 1")


@dataclass
class Draw:
    """The random choices of one case."""

    rng: np.random.Generator
    dtype: DType
    length: int  # of the axis under test
    turn: int  # counts the cases of that length, to take each axis or option in its turn
    special: bool  # with NaN, infinities, zeros and ones
    image: bool  # the first array should be 4-d
    scalars: dict[str, float] = field(default_factory=dict)  # to use instead of the usual values
    span: str = SPANS[0]
    broadcasts: bool = False  # any array may be narrower than the result, and most are

    def array(self, shape: Shape, dtype: Any = None) -> Array:
        """The mean is not zero, so that a long sum grows and shows a narrow accumulator."""
        kind, rng = numpy_type(dtype or self.dtype), self.rng
        if not is_float(kind):
            low, high = {"b": (0, 2), "u": (0, 256)}.get(kind.kind, (-100, 101))
            return np.asarray(rng.integers(low, high, shape)).astype(kind)
        values = np.asarray(rng.standard_normal(shape) * 2 + 0.5)
        if self.span != "anywhere":
            values = np.abs(values) + 0.01
            values = np.asarray(values if self.span == "above 0" else values % 0.96 + 0.01)
        if self.special and values.size:  # few enough to leave some rows of a reduction clean
            rate = min(0.25, 0.5 / self.length) if self.turn % 2 and self.length else 0.25
            extremes = rng.choice([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1], shape)
            values = np.where(rng.random(shape) < rate, extremes, values)
            if rng.random() < 0.5:  # a loop's tail is short, and chance would seldom reach it
                values.flat[-1] = self.pick(np.nan, np.nan, np.inf, -np.inf)
        return values.astype(kind)

    def pick(self, *choices: Any) -> Any:
        return choices[self.rng.integers(len(choices))]

    def small(self) -> int:
        return int(self.rng.integers(1, 4 if self.length > 300 else 8))

    def shape(self, rank: int = 0) -> Shape:
        """One axis has the length: the last, or in an image the channels."""
        if self.image or rank == 4:
            sizes = [int(self.rng.integers(1, 3)), self.small(), self.small(), self.small()]
            sizes[self.pick(1, 3)] = self.length
            return tuple(sizes)
        return (*(self.small() for _ in range((rank or self.pick(1, 1, 2, 3)) - 1)), self.length)


class Subject(NamedTuple):
    draw: Callable[[Draw], tuple[Args, Kwargs]]
    reference: Callable[..., Any]
    #: How many cases of one length and kind it takes to reach every axis or variant.
    turns: int = 1
    #: The scalars that take any float.
    floats: Sequence[str] = ()
    #: For a formula: the traits of its trace for some arguments.
    traits: Callable[[Sequence[Array], Kwargs], Traits] = lambda arrays, scalars: Traits()


def of_transform(op: Transform[...]) -> Subject:
    definition = op._current()
    formula = definition.formula

    def draw(d: Draw) -> tuple[Args, Kwargs]:
        variant = definition.variants[d.turn % len(definition.variants)]
        kinds = formula.usual_kinds(numpy_type(d.dtype), variant)
        trace = formula.trace(kinds)
        # C leaves the conversion of NaN to an integer undefined.
        d.special &= not traits_of(formula, kinds).makes_integers
        shape = d.shape()
        if trace.captured:
            fixed = np.broadcast_shapes(*(each.shape for each in trace.captured))
            shape = (d.length, *(1,) * max(0, 3 * d.image - len(fixed)), *fixed)
        shapes = [shape]
        for _ in range(formula.arrays - 1):
            narrowed = tuple(d.pick(size, 1) for size in shape)[d.rng.integers(len(shape) + 1) :]
            shapes.append(d.pick(shape, narrowed if d.broadcasts else shape, narrowed))
        if d.broadcasts and not d.image:
            shapes = [shapes[k] for k in d.rng.permutation(len(shapes))]
            if trace.captured:
                shapes[0] = shapes[0][:1] + tuple(d.pick(size, 1) for size in shapes[0][1:])
        scalars = {}
        for each, kind in list(zip(formula.parameters, kinds, strict=True))[formula.arrays :]:
            if isinstance(kind, Option):
                scalars[each.name] = kind.value
            elif each.name in variant or each.default is each.empty:
                scalars[each.name] = variant.get(each.name, _NUMBERS[kind])
        arrays = list(map(d.array, shapes, kinds))
        if trace.checks:  # integers to negative powers are refused
            arrays = [np.asarray(x % 8) if x.dtype.kind == "i" else x for x in arrays]
        return tuple(arrays), scalars | d.scalars

    def reference(*args: Any, **scalars: Any) -> Any:
        given = formula.signature.bind(*args, **scalars)
        given.apply_defaults()
        return formula.apply(formula.function, list(given.arguments.values()))

    def traits(arrays: Sequence[Array], scalars: Kwargs) -> Traits:
        dtypes = {each.name: x.dtype for each, x in zip(formula.parameters, arrays, strict=False)}
        return traits_of(formula, formula.usual_kinds(arrays[0].dtype, dtypes | scalars))

    usual = [formula.usual_kinds(FLOAT32, variant) for variant in definition.variants]
    floats = [
        each.name
        for each, *kinds in list(zip(formula.parameters, *usual, strict=True))[formula.arrays :]
        if any(kind is float for kind in kinds) or re.search(r"\bfloat\b", str(each.annotation))
    ]
    return Subject(draw, reference, len(definition.variants), floats, traits)


def of_custom(op: Custom) -> Subject:
    declared = op._declaration
    rule = declared.rule
    axes: list[Any] = [*rule.named, *[...] * rule.batched] or [None]

    def draw(d: Draw) -> tuple[Args, Kwargs]:
        long = axes[d.turn % len(axes)]
        first = next(iter(rule.inputs.values()))
        rank = max(0, 5 - len(first)) if d.image else d.pick(0, 1, 1, 2)
        leading = [d.small() for _ in range(rank)]
        if long is ...:
            leading = [*leading[1:], d.length]
        sizes: dict[Any, Any] = {name: [d.length if name == long else d.small()] for name in axes}
        sizes[...] = leading
        arrays = {
            name: d.array(
                tuple(size for axis in pattern for size in sizes.get(axis, [axis])),
                declared.fixed.get(name),
            )
            for name, pattern in rule.inputs.items()
        }
        given: dict[str, Any] = {}
        for name, kind in declared.scalars.items():
            if kind is bool:
                given[name] = d.pick(False, True)
            elif (own := op.__signature__.parameters[name]).default is own.empty:
                given[name] = _NUMBERS[kind]
        given |= d.scalars
        if declared.sample:
            with np.errstate(all="ignore"):
                given |= declared.sample(d.rng, **arrays)
        args = [np.asarray(given.pop(name, own), own.dtype) for name, own in arrays.items()]
        return tuple(args), given

    floats = [name for name, kind in declared.scalars.items() if kind is float]
    return Subject(draw, declared.reference, len(axes), floats)
