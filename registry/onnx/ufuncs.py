"""ONNX's elementwise operators that are no built-ins: comparisons, logic, math and activations."""

from functools import partial
from typing import Any

import numpy as np

from registry.graph.ir import Value
from registry.onnx.operators import Context, operator


def _unary(ufunc: np.ufunc, c: Context, x: Value) -> Any:
    return c.apply(ufunc, [x])


def _binary(ufunc: np.ufunc, c: Context, a: Value, b: Value) -> Any:
    c.check_one_dtype()
    return c.apply(ufunc, [a, b])


for _name, _ufunc in {
    **{name: getattr(np, name.lower()) for name in "Ceil Cos Cosh Expm1 Floor Log1p".split()},
    **{name: getattr(np, name.lower()) for name in "IsNaN Sign Sin Sinh Tan".split()},
    **{f"A{name}": getattr(np, f"arc{name}") for name in "cos cosh sin sinh tan tanh".split()},
    **{name: getattr(np, name.lower()) for name in "Equal Greater Less".split()},
    **{name: getattr(np, f"logical_{name.lower()}") for name in "And Not Or Xor".split()},
    **{
        f"Bitwise{name}": getattr(np, f"bitwise_{name.lower()}")
        for name in "And Not Or Xor".split()
    },
    "GreaterOrEqual": np.greater_equal,
    "LessOrEqual": np.less_equal,
    "Round": np.rint,
}.items():
    operator(_name)(partial(_unary if _ufunc.nin == 1 else _binary, _ufunc))


@operator("Mod", fmod=[0, 1])
def _mod(c: Context, a: Value, b: Value, *, fmod: int = 0) -> Any:
    return _binary(np.fmod if fmod else np.remainder, c, a, b)


@operator("BitShift", direction=("LEFT", "RIGHT"))
def _bit_shift(c: Context, a: Value, b: Value, *, direction: str) -> Any:
    return _binary(np.left_shift if direction == "LEFT" else np.right_shift, c, a, b)


def _where(condition: Any, x: Any, y: Any) -> Any:
    return np.where(condition, x, y)


@operator("Where", computes=False, like=1)
def _select(c: Context, condition: Value, x: Value, y: Value) -> Any:
    c.check_one_dtype(first=1)
    return c.formula(_where, condition, x, y)


def _is_inf(x: Any, *, negative: bool, positive: bool) -> Any:
    return ((x == -np.inf) & negative) | ((x == np.inf) & positive)


@operator("IsInf")
def _infinite(c: Context, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    return c.formula(_is_inf, x, negative=bool(detect_negative), positive=bool(detect_positive))


def _elu(x: Any, *, alpha: float, gamma: float, beta: float) -> Any:
    """The form that Elu, Selu and Celu share."""
    return gamma * np.where(x > 0, x, alpha * np.expm1(x / beta))


@operator("Elu")
def _exponential_unit(c: Context, x: Value, *, alpha: float = 1.0) -> Any:
    return c.formula(_elu, x, alpha=alpha, gamma=1.0, beta=1.0)


@operator("Selu")
def _selu(
    c: Context, x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Any:
    return c.formula(_elu, x, alpha=alpha, gamma=gamma, beta=1.0)


@operator("Celu")
def _celu(c: Context, x: Value, *, alpha: float = 1.0) -> Any:
    return c.formula(_elu, x, alpha=alpha, gamma=1.0, beta=alpha)


def _softplus(x: Any) -> Any:
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


def _softsign(x: Any) -> Any:
    return x / (1 + abs(x))


operator("Softplus")(lambda c, x: c.formula(_softplus, x))
operator("Softsign")(lambda c, x: c.formula(_softsign, x))


@operator("Swish")
def _swish(c: Context, x: Value, *, alpha: float = 1.0) -> Any:
    if alpha == 1:
        return c("swish", x)
    return c("multiply", x, c("sigmoid", c("multiply", x, alpha)))


def _thresholded(x: Any, *, alpha: float) -> Any:
    return np.where(x > alpha, x, 0)


@operator("ThresholdedRelu")
def _thresholded_relu(c: Context, x: Value, *, alpha: float = 1.0) -> Any:
    return c.formula(_thresholded, x, alpha=alpha)


def _shrunk(x: Any, *, bias: float, limit: float) -> Any:
    return np.where(x < -limit, x + bias, np.where(x > limit, x - bias, 0))


@operator("Shrink")
def _shrink(c: Context, x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Any:
    return c.cast(c.formula(_shrunk, x, bias=bias, limit=lambd), x.dtype)


@operator("SwiGLU")
def _swiglu(c: Context, gate: Value, x: Value, *, alpha: float = 1.0) -> Any:
    return c("multiply", _swish(c, gate, alpha=alpha), x)


@operator("GeGLU", approximate=("none", "tanh"))
def _geglu(c: Context, gate: Value, x: Value, *, approximate: str = "none") -> Any:
    return c("multiply", c("gelu", gate, approximate == "tanh"), x)
