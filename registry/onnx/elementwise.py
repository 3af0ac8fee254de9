"""ONNX's elementwise arithmetic and activations."""

from functools import partial, reduce
from typing import Any

import ml_dtypes
import numpy as np

from registry.backends.loader import can_compile
from registry.core.dtypes import FLOAT32, NumPyType, is_float
from registry.core.errors import ArgumentError, UnsupportedError
from registry.dispatch import table
from registry.dispatch.op import traits_of
from registry.graph.ir import OpNode, Value, constant
from registry.onnx.halves import Typed
from registry.onnx.operators import DTYPES, Context, operator


def _unary(op: str, c: Context, x: Value) -> Any:
    return c.cast(c(op, x), x.dtype)


def _variadic(op: str, c: Context, first: Value, *rest: Value) -> Any:
    return reduce(partial(_binary, op, c), rest, first)


def _binary(op: str, c: Context, a: Value, b: Value) -> Any:
    c.check_one_dtype()
    return c(op, a, b)


for _name, _op in {
    **{name: name.lower() for name in "Abs Erf Exp Mish Relu Sigmoid Sqrt Tanh".split()},
    "HardSwish": "hard_swish",
    "Neg": "negative",
}.items():
    operator(_name)(partial(_unary, _op))
for _name, _op in {"Add": "add", "Sub": "subtract", "Mul": "multiply"}.items():
    operator(_name)(partial(_binary, _op))
for _name, _op in {"Sum": "add", "Max": "maximum", "Min": "minimum"}.items():
    operator(_name)(partial(_variadic, _op))


@operator("Mean")
def _mean(c: Context, first: Value, *rest: Value) -> Any:
    return c("divide", _variadic("add", c, first, *rest), 1 + len(rest))


@operator("Reciprocal")
def _reciprocal(c: Context, x: Value) -> Any:
    return c("divide", 1, x)


@operator("Div")
def _divide(c: Context, a: Value, b: Value) -> Any:
    if a.dtype.kind not in "iu":
        return _binary("divide", c, a, b)
    floor = _binary("floor_divide", c, a, b)
    if a.dtype.kind == "u":
        return floor
    # Integers round towards zero, so a negative quotient that is not exact is one too low.
    inexact = c("abs", c("clip", c("subtract", a, c("multiply", floor, b)), -1, 1))
    return c("subtract", floor, c("multiply", inexact, c("clip", floor, -1, 0)))


def _below_one(x: Any) -> Any:
    return np.where(x == 0, 0, np.exp(x)), (x == 0).astype(x.dtype)


def _log_of_terms(small: Any, ones: Any) -> Any:
    return np.log1p(small + (ones - 1))


def _made_by(value: Any, *names: str) -> list[OpNode]:
    """The value's producer, that of its x, and so on, if they call these ops."""
    nodes = []
    for name in names:
        node = getattr(value, "producer", None)
        if node is None or node.op is not table.find(name):
            return []
        nodes.append(node)
        value = node.args["x"]
    return nodes


@operator("Log")
def _log(c: Context, x: Value) -> Any:
    """Convert Log. In log(sum(exp(x - max))), keep the digits that a sum near 1 would lose."""
    chain = _made_by(x, "sum", "exp", "subtract")
    tops = _made_by(chain[2].args["y"], "max") if chain else []
    if not tops or not can_compile(c.assembler.net.place):
        return _unary("log", c, x)
    total, [shifted] = chain[0].args, chain[2].outputs
    if tops[0].args != {"x": chain[2].args["x"], "axis": total["axis"], "keepdims": True}:
        return _unary("log", c, x)
    terms = c.formula(_below_one, shifted)
    sums = [c("sum", each, total["axis"], total["keepdims"]) for each in terms]
    return c.formula(_log_of_terms, *sums)


@operator("Pow")
def _power(c: Context, x: Value, y: Value) -> Any:
    return c.cast(c("power", x, y), x.dtype)


def _largest(dtype: NumPyType) -> float:
    return float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]


@operator("Cast", computes=False, like=None, to=DTYPES)
def _cast(c: Context, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Any:
    """Convert Cast. `round_mode` concerns only a dtype that is refused."""
    if DTYPES[to] == c.dtypes[0]:
        return Typed(x, DTYPES[to], is_recast=True)
    if not is_float(DTYPES[to]):  # a half that is 3 must not be cut from 2.9999
        x = c.cast(x, c.dtypes[0])
    if saturate and DTYPES[to].name.startswith("float8"):
        largest = _largest(DTYPES[to])
        x = c("clip", x if x.dtype == np.float64 else c.cast(x, FLOAT32), -largest, largest)
    return c.cast(x, DTYPES[to])


@operator("CastLike", computes=False, like=None)
def _cast_like(
    c: Context, x: Value, model: Value, *, saturate: int = 1, round_mode: str = "up"
) -> Any:
    to = next(code for code, each in DTYPES.items() if each == c.dtypes[1])
    return _cast(c, x, to=to, saturate=saturate)


@operator("Clip")
def _clip(
    c: Context, x: Value, low: Any = None, high: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    if x.dtype.kind not in "iub":  # a missing bound is the largest number, and not infinity
        largest = _largest(c.dtypes[0] if c.opset >= 11 else FLOAT32)
        min, max = -largest if min is None else min, largest if max is None else max
    if all(each is None or each.constant is not None for each in (low, high)):
        [min], [max] = c.numbers(low, [min]), c.numbers(high, [max])
        return c("clip", x, min, max)
    x = c("clip", x, min) if low is None else _binary("maximum", c, x, c.reshape(low, ()))
    return (
        c("clip", x, None, max) if high is None else _binary("minimum", c, x, c.reshape(high, ()))
    )


@operator("Gelu", approximate=("none", "tanh"))
def _gelu(c: Context, x: Value, *, approximate: str = "none") -> Any:
    return c("gelu", x, approximate == "tanh")


@operator("HardSigmoid")
def _hard_sigmoid(c: Context, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return c("hard_sigmoid", x, alpha, beta)


@operator("LeakyRelu")
def _leaky_relu(c: Context, x: Value, *, alpha: float = 0.01) -> Any:
    return c("leaky_relu", x, alpha)


@operator("PRelu")
def _prelu(c: Context, x: Value, slope: Value) -> Any:
    y = c(traits_of(table.find("prelu")).as_elementwise, x, slope)  # slopes broadcast as in NumPy
    if y.shape != x.shape:
        raise ArgumentError(f"slope of shape {slope.shape} does not broadcast to {x.shape}")
    return y


@operator("Identity", computes=False)
def _identity(c: Context, x: Value) -> Any:
    return x


@operator("Dropout", outputs=2, computes=False)
def _dropout(
    c: Context,
    x: Value,
    rate: Any = None,
    training: Any = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
) -> Any:
    if c.numbers(training, [0])[0] and c.numbers(rate, [ratio])[0]:
        raise UnsupportedError("training mode is not supported")
    kept = constant(np.ones((), bool if c.opset >= 10 else x.dtype))
    return [x, c.assembler.expand(kept, x.shape)] if c.outputs > 1 else x
