"""The linear maps of Winograd's algorithm along one axis, as straight-line code.

A run of outputs is a polynomial product, so it can be found from its values at a few points. A
strided or long window is cut into runs of taps, which share those points. Each (point, run) is a
*term*: one product of a form of the inputs and a form of the weights. A point adds up its terms.
"""

import math
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

#: Each stands for itself and its negative. Infinity is a point too, and zero if the count is even.
#: 1 needs no multiplication. The others are the eighths that magnify rounding errors least.
_POINTS = {
    3: (1.0,),
    4: (1.0,),
    5: (0.375, 1.25),
    6: (0.625, 1.5),
    7: (0.25, 0.875, 1.75),
    8: (0.5, 1.0, 2.0),
}

#: (coefficient, operand) pairs. Operand k is source k, or past the sources, an earlier step.
Form = tuple[tuple[float, int], ...]


class Map(NamedTuple):
    sources: int
    steps: tuple[Form, ...]
    results: tuple[int, ...]  # as operands


class Algorithm(NamedTuple):
    stride: int
    terms: tuple[int, ...]  # how many each point has
    weights: Map  # from the window to the terms, in the order of their points
    inputs: Map  # from the inputs under a run of outputs to the same
    outputs: Map  # from the points


class _Steps:
    def __init__(self, sources: int) -> None:
        self.sources, self.forms = sources, list[Form]()

    def add(self, pairs: Iterable[tuple[float, int]]) -> int:
        """A coefficient of 1 goes first, where it saves a multiplication."""
        form = tuple(sorted(((c, k) for c, k in pairs if c), key=lambda pair: pair[0] != 1))
        if len(form) == 1 and form[0][0] == 1:
            return form[0][1]
        if form not in self.forms:
            self.forms.append(form)
        return self.sources + self.forms.index(form)

    def map(self, results: Iterable[int]) -> Map:
        chosen = tuple(results)
        return Map(self.sources, tuple(self.forms), chosen)


def _with_roots(roots: Iterable[float]) -> list[float]:
    """A polynomial's coefficients, from the constant up."""
    found = [1.0]
    for root in roots:
        found = [a - root * b for a, b in zip([0.0, *found], [*found, 0.0], strict=True)]
    return found


@cache
def algorithm(window: int, stride: int, outputs: int, run: int) -> Algorithm:
    """For `outputs` at a time. The taps must fall into runs of `run` or one fewer."""
    if window == outputs == 1:
        same = Map(1, (), (0,))
        return Algorithm(stride, (1,), same, same, same)
    count = outputs + run - 1
    sizes = _POINTS[count]
    finite = [0.0] * (count % 2 == 0) + [sign * size for size in sizes for sign in (1, -1)]
    phases = [range(phase, window, stride) for phase in range(stride)]
    runs = [taps[k : k + run] for taps in phases for k in range(0, len(taps), run)]
    terms = [(point, taps) for point in finite for taps in runs]
    terms += [(math.inf, taps) for taps in runs if len(taps) == run]
    weights, inputs = _Steps(window), _Steps((outputs - 1) * stride + window)

    def weight(point: float, taps: range) -> int:
        if point == math.inf:
            return taps[-1]
        divisor = math.prod(point - other for other in finite if other != point)
        return weights.add((point**k / divisor, tap) for k, tap in enumerate(taps))

    def value(point: float, taps: range) -> int:
        """The forms of a point and its negative share their even and odd halves."""
        shared = _with_roots(other for other in finite if abs(other) != abs(point))
        low, high = (
            [(c, taps[0] + (k + by) * stride) for k, c in enumerate(shared)] for by in (0, 1)
        )
        if point in (0, math.inf):
            return inputs.add(low)
        return inputs.add([(1, inputs.add(high)), (point, inputs.add(low))])

    sums, first = _Steps(count), int(count % 2 == 0)

    def output(k: int) -> int:
        pairs = [
            (size**k, sums.add([(1, first + 2 * j), ((-1) ** k, first + 2 * j + 1)]))
            for j, size in enumerate(sizes)
        ]
        return sums.add([*pairs, (first * (k == 0), 0), (k == outputs - 1, count - 1)])

    return Algorithm(
        stride,
        tuple(sum(own == point for own, _ in terms) for point in (*finite, math.inf)),
        weights.map(weight(*term) for term in terms),
        inputs.map(value(*term) for term in terms),
        sums.map(map(output, range(outputs))),
    )
