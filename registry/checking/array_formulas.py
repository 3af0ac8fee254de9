"""The sample calls of an array formula, and what its `.grad` must give."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from registry.checking import expectation
from registry.core.dtypes import Array, is_complex, is_inexact
from registry.core.errors import ArgumentError, CheckError, RegistryError
from registry.dispatch.definition import FormulaDefinition
from registry.dispatch.reference import Draw
from registry.dispatch.runner import Args, Kwargs

#: A gradient that looks wrong may be at a kink, so it is tried at this many points.
_POINTS, _STEP = 4, 1e-6


def draw(definition: FormulaDefinition, d: Draw) -> tuple[Args, Kwargs]:
    """One of the formula's samples, with a size replaced by the case's length if that suits it."""
    formula = definition.formula
    if not (samples := list(definition.samples(d.dtype))):
        raise ArgumentError(f"no usual shapes suit {definition.name}; give some in its `variants`")
    images = [each for each in samples if d.image and len(each.given[0]) == 4]
    kinds, given, trace = d.pick(*images or samples)
    sizes = sorted({size for each in given if type(each) is tuple for size in each})
    changed = {d.pick(*sizes, sizes[-1]): d.length} if sizes else {}
    for others in ({size: d.small() + 1 for size in sizes}, {}):
        new = others | changed
        own = [tuple(new.get(n, n) for n in k) if type(k) is tuple else k for k in given]
        if not others and d.length > 300:
            break
        try:
            trace, given = formula.trace_shaped(kinds, own), own
            break
        except RegistryError:
            continue
    d.special &= not any(node.op == "convert" and node.type[0] in "iu" for node in trace.nodes)
    views = [node for node in trace.nodes if node.op == "view"]
    bound = min((trace.shapes[k.args[0]][at] for k in views for at in k.value.lookups), default=0)

    def argument(kind: Any, value: Any) -> Any:
        if type(value) is not tuple:
            return value
        made = d.array(value, kind)
        is_index = bound and made.dtype.kind in "iu"
        return np.asarray(d.rng.integers(0, min(bound, 128), value), kind) if is_index else made

    values = list(map(argument, kinds, given))
    names = (each.name for each in formula.parameters[formula.arrays :])
    scalars = dict(zip(names, values[formula.arrays :], strict=True))
    arrays = [np.asarray(x, kinds[0]) if type(x) is float else x for x in values[: formula.arrays]]
    return tuple(arrays), scalars | d.scalars


def check_gradient(
    function: Callable[..., Any],
    gradient: Callable[[Sequence[Any]], list[Any]],
    arguments: dict[str, Any],
    count: int,
) -> None:
    """Compare each gradient, along a random direction, with a difference of the function.

    The first `count` arguments are the formula's, and the rest are its douts. It serves
    complex numbers too, in any formula.
    """
    rng, names, given = np.random.default_rng(0), list(arguments), list(arguments.values())
    suspects = {k: "" for k in range(count) if _holds_floats(given[k])}
    for _ in range(_POINTS):
        got = gradient(given)
        wide = [expectation.widened(x) if _holds_floats(x) else x for x in given]
        for k in list(suspects):
            direction, terms = rng.standard_normal(wide[k].shape), expectation.widened(got[k])
            if is_complex(terms.dtype):
                direction = direction + 1j * rng.standard_normal(wide[k].shape)
            above, below = (
                _terms(function, wide, count, k, s * direction) for s in (_STEP, -_STEP)
            )
            with np.errstate(all="ignore"):
                changes = (above - below) / (2 * _STEP)
                slope, found = changes.sum(), np.vdot(terms, direction).real
                scale = np.linalg.norm(terms) + np.linalg.norm(changes) + 1e-3 * np.abs(above).sum()
            rounding = 4 * expectation.epsilon(got[k].dtype) + 1e-4
            overflows = np.isinf(terms).any() and got[k].itemsize < 4
            if not np.isfinite(slope) or overflows or abs(found - slope) <= rounding * scale:
                del suspects[k]
            else:
                suspects[k] = f"is {found:.7g}, but differences of the function give {slope:.7g}"
        if not suspects:
            return
        given = [_nudged(x, rng) if _holds_floats(x) else x for x in given]
    k, problem = next(iter(suspects.items()))
    raise CheckError(f"the gradient of {names[k]}, along a random direction, {problem}")


def _holds_floats(given: Any) -> bool:
    return isinstance(given, np.ndarray) and is_inexact(given.dtype)


def _nudged(x: Array, rng: np.random.Generator) -> Array:
    return np.asarray(expectation.widened(x) * rng.uniform(0.9, 1.1, x.shape)).astype(x.dtype)


def _terms(function: Any, given: list[Any], count: int, k: int, step: Array) -> Array:
    """Each result's elements times their douts, with one argument moved."""
    moved = expectation.mapped(np.copy, given[:count])
    moved[k] = np.asarray(moved[k] + step)
    with np.errstate(all="ignore"):
        results = map(np.asarray, expectation.as_list(function(*moved)))
        pairs = zip(results, given[count:], strict=True)
        terms = (np.ravel(y * g.conj()).real for y, g in pairs if is_inexact(y.dtype))
        return np.concatenate([[0.0], *terms])
