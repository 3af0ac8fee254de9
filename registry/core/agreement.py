"""Checks that a kernel, which pairs elements by position, agrees with the arrays' own library."""

from collections.abc import Callable, Mapping
from itertools import combinations, product
from typing import Any

import numpy as np

from registry.core import meaning
from registry.core.dtypes import is_float
from registry.core.errors import ArgumentError, DTypeError
from registry.core.meaning import Axis

Pairs = list[tuple[Axis, Axis]]


def as_broadcast(a: list[Axis], b: list[Axis]) -> Pairs:
    """Pair the axes of two arrays from the right."""
    return list(zip(reversed(a), reversed(b), strict=False))


def as_by_shape_rule(a: list[Axis], b: list[Axis]) -> Pairs:
    """Pair the axes that sizes, names or labels suggest, for an op with a shape rule of its own."""
    if [axis.size for axis in a] == [axis.size for axis in b]:
        pairs = as_broadcast(a, b)
    elif a[0].name is None or b[0].name is None:
        pairs = [(own, other) for own, other in as_broadcast(a, b) if own.size == other.size]
    else:
        shared = {axis.name for axis in a} & {axis.name for axis in b}
        pairs = as_broadcast(*([axis for axis in each if axis.name in shared] for each in (a, b)))
    return pairs + [pair for pair in product(a, b) if _is_reordered(*pair)]


def as_in_graph(a: list[Axis], b: list[Axis]) -> Pairs:
    """Pair the axes that could meet in any op."""
    fitting = [(x, y) for x, y in as_broadcast(a, b) if x.size == y.size or 1 in (x.size, y.size)]
    return fitting + as_by_shape_rule(a, b)


def check_labels(named: Mapping[str, Any], pairing: Callable[..., Pairs]) -> None:
    """Refuse labelled arrays that their library would line up otherwise than by position."""
    labelled = [(name, axes) for name, each in named.items() if (axes := meaning.axes_of(each))]
    for (first, a), (second, b) in combinations(labelled, 2):
        _check_pairs(first, second, pairing(a, b))


def check_product(
    a: Any, b: Any, bias: Any = None, residual: Any = None, *_: Any, **__: Any
) -> None:
    """As `check_labels`, for the arguments of matmul."""
    left, right, biases, added = map(meaning.axes_of, (a, b, bias, residual))
    summed = as_broadcast(left[-1:], right[-2:][:1])
    _check_pairs("a", "b", summed + as_broadcast(left[:-2], right[:-2]))
    columns, has_columns = right[1:][-1:], len(getattr(b, "shape", ())) != 1
    _check_pairs("b", "bias", as_broadcast(columns, biases))
    _check_pairs("b", "residual", as_broadcast(columns, added))
    _check_pairs("a", "residual", as_broadcast(left[:-1], added[:-1] if has_columns else added))


def _check_pairs(first: str, second: str, pairs: Pairs) -> None:
    if not all(_same_axis(*pair) for pair in pairs):
        raise ArgumentError(
            f"{first} and {second} have different labels, but a kernel pairs elements by "
            "position; align them first, or pass .to_numpy() of each to ignore the labels"
        )


def _is_reordered(a: Axis, b: Axis) -> bool:
    if a.labels is None or b.labels is None or a.size != b.size or a.labels.equals(b.labels):
        return False
    return (a.name is None or b.name in (None, a.name)) and set(a.labels) == set(b.labels)


def _same_axis(a: Axis, b: Axis) -> bool:
    same_name = a.name is None or b.name is None or a.name == b.name
    return same_name and (a.labels is None or b.labels is None or a.labels.equals(b.labels))


def check_operators(function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> None:
    """Refuse arrays whose own operators change what a formula gives, as `*` of np.matrix does."""
    odd = [each for each in (*args, *kwargs.values()) if meaning.has_own_operators(each)]
    if not odd:
        return

    def results(keeps_types: bool) -> list[Any]:
        def operand(value: Any) -> Any:
            if isinstance(value, np.ndarray) and is_float(value.dtype):
                value = value.astype(np.float64)  # so that both round alike
            stays = value is None or isinstance(value, int | float | str | type | np.dtype)
            kept = stays or (keeps_types and meaning.has_own_operators(value))
            return value if kept else np.asarray(value)

        with np.errstate(all="ignore"):
            made = function(*map(operand, args), **{k: operand(v) for k, v in kwargs.items()})
        return [np.asarray(each) for each in (made if isinstance(made, tuple) else [made])]

    refusal = DTypeError(
        f"the operators of {type(odd[0]).__name__} give this formula another meaning than it has "
        "on arrays; a kernel sees only numbers, so unwrap it: pass np.asarray(x)"
    )
    try:
        pairs = list(zip(results(True), results(False), strict=True))
    except (TypeError, ValueError) as error:
        raise refusal from error
    if not all(np.array_equal(own.ravel(), bare.ravel(), equal_nan=True) for own, bare in pairs):
        raise refusal
