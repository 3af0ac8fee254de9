"""The gradient of a formula, as another formula: reverse-mode differentiation of its trace."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from registry.codegen.formula import Formula
from registry.codegen.functions import as_value
from registry.codegen.operands import Recording, Value
from registry.core.dtypes import NAMES, is_float, numpy_type
from registry.core.errors import DTypeError

_LN2 = math.log(2)


def _times(g: Any, factor: Any) -> Any:
    """For a factor that overflows where its effect has vanished, as exp's does in a sigmoid."""
    return np.where(g == 0, g, g * factor)


def _shared(g: Any, wins: Any, ties: Any) -> Any:
    return np.where(wins, g, np.where(ties, 0.5 * g, 0))


def _power(g: Any, y: Any, a: Any, b: Any) -> Any:
    by_base = np.where(b == 0, 0, _times(g, b * a ** (b - 1)))
    return by_base, np.where((a == 0) & (b >= 0), 0, _times(g, y * np.log(a)))


def _arctan2(g: Any, y: Any, a: Any, b: Any) -> Any:
    radius = np.hypot(a, b)
    return g * (b / radius / radius), -g * (a / radius / radius)


def _tanh(g: Any, y: Any, x: Any) -> Any:
    """1 - y * y would be all rounding error in the tails."""
    e = np.exp(-2 * abs(x))
    return g * (4 * e / np.square(1 + e))


def _expit(g: Any, y: Any, x: Any) -> Any:
    e = np.exp(-abs(x))
    return g * (e / np.square(1 + e))


#: From the gradient g of a result y, and the operands, to each operand's gradient.
_RULES: dict[str, Callable[..., Any]] = {
    "add": lambda g, y, a, b: (g, g),
    "subtract": lambda g, y, a, b: (g, -g),
    "multiply": lambda g, y, a, b: (g * b, g * a),
    "divide": lambda g, y, a, b: (g / b, -(g / b) * y),
    "negative": lambda g, y, x: -g,
    "abs": lambda g, y, x: g * np.sign(x),
    "copysign": lambda g, y, a, b: (g * np.sign(a) * np.sign(y), None),
    "minimum": lambda g, y, a, b: (_shared(g, a < b, a == b), _shared(g, b < a, a == b)),
    "maximum": lambda g, y, a, b: (_shared(g, a > b, a == b), _shared(g, b > a, a == b)),
    "fmod": lambda g, y, a, b: (g, -g * np.rint((a - y) / b)),
    "sqrt": lambda g, y, x: g / (2 * y),
    "cbrt": lambda g, y, x: g / (3 * y * y),
    "hypot": lambda g, y, a, b: [np.where(y == 0, 0, g * (each / y)) for each in (a, b)],
    "power": _power,
    "exp": lambda g, y, x: _times(g, y),
    "exp2": lambda g, y, x: _times(g, y * _LN2),
    "expm1": lambda g, y, x: _times(g, np.exp(x)),
    "log": lambda g, y, x: g / x,
    "log2": lambda g, y, x: g / (x * _LN2),
    "log10": lambda g, y, x: g / (x * math.log(10)),
    "log1p": lambda g, y, x: g / (1 + x),
    "sin": lambda g, y, x: g * np.cos(x),
    "cos": lambda g, y, x: -g * np.sin(x),
    "tan": lambda g, y, x: g * (1 + y * y),
    "arcsin": lambda g, y, x: g / np.sqrt((1 - x) * (1 + x)),
    "arccos": lambda g, y, x: -g / np.sqrt((1 - x) * (1 + x)),
    "arctan": lambda g, y, x: g / (1 + x * x),
    "arctan2": _arctan2,
    "sinh": lambda g, y, x: _times(g, np.cosh(x)),
    "cosh": lambda g, y, x: _times(g, np.sinh(x)),
    "tanh": _tanh,
    "arcsinh": lambda g, y, x: g / np.hypot(x, 1),
    "arccosh": lambda g, y, x: g / (np.sqrt(x - 1) * np.sqrt(x + 1)),
    "arctanh": lambda g, y, x: g / ((1 - x) * (1 + x)),
    "erf": lambda g, y, x: g * (2 / math.sqrt(math.pi)) * np.exp(-x * x),
    "ndtr": lambda g, y, x: g * (1 / math.sqrt(2 * math.pi)) * np.exp(-0.5 * x * x),
    "expit": _expit,
    **dict.fromkeys(("convert", "narrow", "as_f16", "as_bf16"), lambda g, y, x: g),
}
#: The first operand is a constant bound. At the bound itself the slope is 0, as relu's is.
_BOUNDS = {"at_least": np.greater, "at_most": np.less}
_STEPS = ("floor", "ceil", "trunc", "rint", "floor_divide")


class _Flow(NamedTuple):
    """A gradient that counts only where `live` holds, or everywhere if that is None.

    The choice is made last, so a NaN on the side that `np.where` did not take does no harm.
    """

    value: Any
    live: Any = None

    def settled(self) -> Any:
        return self.value if self.live is None else np.where(self.live, self.value, 0)

    def only(self, where: Any) -> "_Flow":
        return _Flow(self.value, where if self.live is None else self.live & where)

    def joined(self, other: "_Flow") -> "_Flow":
        if self.live is other.live:
            return _Flow(self.value + other.value, self.live)
        everywhere = self.live is None or other.live is None
        return _Flow(
            self.settled() + other.settled(), None if everywhere else self.live | other.live
        )


def _at(recording: Recording, index: int) -> Value:
    return Value(recording, index, numpy_type(NAMES[recording.nodes[index].type]))


def _backward(flow: _Flow, result: Value) -> Sequence[_Flow | None]:
    op, operands = result.node.op, [_at(result.recording, arg) for arg in result.node.args]
    if op == "select":
        return None, flow.only(operands[0]), flow.only(~operands[0])
    if op in _BOUNDS:
        return None, flow.only(_BOUNDS[op](operands[1], operands[0]))
    if op in _STEPS:
        return [None] * len(operands)
    parts = _RULES[op](flow.value, result, *operands)
    parts = [parts] if isinstance(parts, Value) else parts
    return [None if each is None else _Flow(each, flow.live) for each in parts]


def _gradients(inputs: list[Value], results: list[Value], douts: list[Value]) -> list[Any]:
    recording = inputs[0].recording
    flows: dict[int, _Flow] = {}
    varying = {each.index for each in inputs}
    for index, node in enumerate(recording.nodes):
        if node.type[0] == "f" and not varying.isdisjoint(node.args):
            varying.add(index)

    def add(index: int, flow: _Flow | None) -> None:
        if flow is not None and index in varying:
            flow = flow._replace(value=flow.value.converted(_at(recording, index).dtype))
            flows[index] = flows[index].joined(flow) if index in flows else flow

    for result, dout in zip(results, douts, strict=True):
        add(result.index, _Flow(dout))
    for index in sorted(varying, reverse=True):
        if index in flows and (args := recording.nodes[index].args):
            for arg, flow in zip(args, _backward(flows[index], _at(recording, index)), strict=True):
                add(arg, flow)
    return [
        flows[x.index].settled().converted(x.dtype) if x.index in flows else np.zeros_like(x)
        for x in inputs
    ]


def gradient_signature(formula: Formula, results: int) -> inspect.Signature:
    """The formula's parameters, with a `dout` for each of its results after the arrays."""
    names = ["dout"] if results == 1 else [f"dout{k}" for k in range(results)]
    while not formula.signature.parameters.keys().isdisjoint(names):
        names = [f"{name}_" for name in names]
    own = [each.replace(annotation=each.empty) for each in formula.parameters]
    arrays = [each.replace(default=each.empty) for each in own[: formula.arrays]]
    douts = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    return inspect.Signature([*arrays, *douts, *formula.parameters[formula.arrays :]])


def differentiate(formula: Formula, results: int, summed: int | None = None) -> Formula:
    """Gives the gradient of each float array, and then that of array `summed` again, to add up."""
    count, signature = formula.arrays, gradient_signature(formula, results)

    def gradient(*args: Any, **scalars: Any) -> tuple[Value, ...]:
        values = [*args, *scalars.values()]
        arrays, douts = values[:count], values[count : count + results]
        floats = {k: each.copy() for k, each in enumerate(arrays) if is_float(each.dtype)}
        if not floats:
            raise DTypeError("a gradient needs a float array; convert one with .astype")
        returned = formula.call([*arrays, *values[count + results :]])
        many = returned if isinstance(returned, tuple | list) else [returned]
        if len(many) != results:
            raise DTypeError(f"with these options there are {len(many)} results, not {results}")
        outputs = [as_value(douts[0].recording, each) for each in many]
        found = dict(zip(floats, _gradients(list(floats.values()), outputs, douts), strict=True))
        return (*found.values(), *([] if summed is None else [found[summed]]))

    gradient.__signature__ = signature  # type: ignore[attr-defined]
    return Formula(gradient, count + results, summed is not None)
