"""The reference of an elementwise formula, which follows from the formula itself."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from registry.core.dtypes import FLOAT32, NAMES, Array, numpy_type
from registry.dispatch.definition import FormulaDefinition
from registry.dispatch.reference import NUMBERS_BY_TYPE, Draw, Numerics, Reference
from registry.dispatch.runner import Args, Kwargs
from registry.formula.formula import Formula, Kinds, Option

_STEPS = ("floor", "ceil", "trunc", "rint", "floor_divide", "fmod")


def _numerics(formula: Formula, kinds: Kinds) -> Numerics:
    program = formula.trace(kinds).program
    nodes = program.nodes
    makes_integers = any(node.op == "convert" and node.type[0] in "iu" for node in nodes)
    has_steps = makes_integers or any(node.op in _STEPS for node in nodes)
    halves = {node.op.removeprefix("as_") for node in nodes if node.op.startswith("as_")}
    codes = halves | {node.type for node in nodes} | {port.type for port in program.outputs}
    coarsest = next((code for code in ("bf16", "f16", "f32") if code in codes), "f64")
    jumps = has_steps or bool(halves) or "bool" in codes
    return Numerics(makes_integers, has_steps, jumps, numpy_type(NAMES[coarsest]))


def reference_of(definition: FormulaDefinition) -> Reference:
    """The plain function, on arrays that broadcast, with each variant in its turn."""
    formula = definition.formula

    def draw(d: Draw) -> tuple[Args, Kwargs]:
        variant = definition.variants[d.turn % len(definition.variants)]
        kinds = formula.usual_kinds(numpy_type(d.dtype), variant)
        trace = formula.trace(kinds)
        # C leaves the conversion of NaN to an integer undefined.
        d.special &= not _numerics(formula, kinds).makes_integers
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
                scalars[each.name] = variant.get(each.name, NUMBERS_BY_TYPE[kind])
        arrays = list(map(d.array, shapes, kinds))
        if trace.checks:  # integers to negative powers are refused
            arrays = [np.asarray(x % 8) if x.dtype.kind == "i" else x for x in arrays]
        return tuple(arrays), scalars | d.scalars

    def reference(*args: Any, **scalars: Any) -> Any:
        given = formula.signature.bind(*args, **scalars)
        given.apply_defaults()
        return formula.apply(formula.function, list(given.arguments.values()))

    def numerics(arrays: Sequence[Array], scalars: Kwargs) -> Numerics:
        dtypes = {each.name: x.dtype for each, x in zip(formula.parameters, arrays, strict=False)}
        return _numerics(formula, formula.usual_kinds(arrays[0].dtype, dtypes | scalars))

    usual = [formula.usual_kinds(FLOAT32, variant) for variant in definition.variants]
    floats = [
        each.name
        for each, *kinds in list(zip(formula.parameters, *usual, strict=True))[formula.arrays :]
        if any(kind is float for kind in kinds) or re.search(r"\bfloat\b", str(each.annotation))
    ]
    return Reference(reference, draw, len(definition.variants), floats, numerics)
