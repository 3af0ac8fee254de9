"""The reference of a formula, which follows from the formula itself."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from registry.checking import array_formulas
from registry.core.dtypes import NAMES, Array, DType, code_of, numpy_type
from registry.dispatch.array_engine import shapes_of
from registry.dispatch.definition import FormulaDefinition
from registry.dispatch.engine import kinds_of
from registry.dispatch.reference import NUMBERS_BY_TYPE, Draw, Numerics, Reference
from registry.dispatch.runner import Args, Kwargs
from registry.formula.formula import Formula, Kinds, Option

_STEPS = ("floor", "ceil", "trunc", "rint", "floor_divide", "fmod")
_COARSE_TO_FINE = ("f8e5m2", "f8e4m3", "bf16", "f16", "f32")


def _numerics(formula: Formula, kinds: Kinds, given: Sequence[Any] = ()) -> Numerics:
    """`given` is as for `Formula.trace_shaped`, in case it is an array formula."""
    if formula.needs_shapes(kinds):
        shaped = formula.trace_shaped(kinds, given)
        nodes, outputs = shaped.nodes, set(map(code_of, shaped.dtypes))
    else:
        program = formula.trace(kinds).program
        nodes, outputs = program.nodes, {port.type for port in program.outputs}
    makes_integers = any(node.op == "convert" and node.type[0] in "iu" for node in nodes)
    has_steps = makes_integers or any(node.op in _STEPS for node in nodes)
    halves = {node.op.removeprefix("as_") for node in nodes if node.op.startswith("as_")}
    codes = halves | {node.type for node in nodes} | outputs
    coarsest = next((code for code in _COARSE_TO_FINE if code in codes), "f64")
    jumps = has_steps or bool(halves) or "bool" in codes
    return Numerics(makes_integers, has_steps, jumps, numpy_type(NAMES[coarsest]))


def reference_of(definition: FormulaDefinition) -> Reference:
    """The plain function, on arrays that broadcast, with each variant in its turn."""
    formula = definition.formula
    mutated = formula.mutation.positions if formula.mutation else ()

    def draw(d: Draw) -> tuple[Args, Kwargs]:
        variants = definition.variants_for(d.dtype)
        variant = variants[d.turn % len(variants)]
        kinds = definition.usual_kinds(d.dtype, variant)
        if formula.needs_shapes(kinds):
            return array_formulas.draw(definition, d)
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
        for k in mutated:
            shapes[k] = shape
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
        values = list(given.arguments.values())
        for k in mutated:
            values[k] = np.array(values[k])
        return formula.as_pure(formula.function)(values)

    def numerics(arrays: Sequence[Array], scalars: Kwargs) -> Numerics:
        names = [each.name for each in formula.parameters]
        dtypes = {name: getattr(x, "dtype", None) for name, x in zip(names, arrays, strict=False)}
        kinds = formula.usual_kinds(arrays[0].dtype, dtypes | scalars)
        kinds = (*kinds_of(arrays), *kinds[len(arrays) :])
        rest = (scalars.get(each.name, each.default) for each in formula.parameters[len(arrays) :])
        return _numerics(formula, kinds, [*shapes_of(arrays), *rest])

    usual = [definition.usual_kinds(DType.float32, variant) for variant in definition.variants]
    floats = [
        each.name
        for each, *kinds in list(zip(formula.parameters, *usual, strict=True))[formula.arrays :]
        if any(kind is float for kind in kinds) or re.search(r"\bfloat\b", str(each.annotation))
    ]
    return Reference(reference, draw, len(definition.variants), floats, numerics)
