"""The built-in ops. Written by build.py from their declarations; do not edit."""

from typing import Any, Literal, Protocol, TypeAlias

from numpy.typing import ArrayLike, DTypeLike, NDArray

class _DLPack(Protocol):
    def __dlpack_device__(self) -> Any: ...

_Operand: TypeAlias = ArrayLike | _DLPack
_Array: TypeAlias = NDArray[Any]
_Out: TypeAlias = _Array | _DLPack | None

def abs(
    x: _Operand,
    *,
    out: _Out = None,
    stream: object = None,
) -> _Array:
    """The absolute value."""

def add(
    x: _Operand,
    y: _Operand,
    *,
    out: _Out = None,
    stream: object = None,
) -> _Array:
    """x + y."""

def cast(
    x: _Operand,
    dtype: DTypeLike,
    *,
    out: _Out = None,
    stream: object = None,
) -> _Array:
    """x converted to `dtype`, as by `astype`."""

def clip(
    x: _Operand,
    min: float | None = None,
    max: float | None = None,
    *,
    out: _Out = None,
    stream: object = None,
) -> _Array:
    """x limited to [min, max]. Either bound may be None."""

def divide(
    x: _Operand,
    y: _Operand,
    *,
    out: _Out = None,
    stream: object = None,
) -> _Array:
    """x / y. Integers give float64."""

def elementwise_add(
    x: _Operand,
    y: _Operand,
    axis: int = -1,
    *,
    out: _Out = None,
    stream: object = None,
) -> _Array:
    """x + y, with the lower-rank operand starting at `axis` of the other; -1 is NumPy's rule."""

def elementwise_add_grad(
    x: _Operand,
    y: _Operand,
    dout: _Operand,
    axis: int = -1,
    *,
    out: tuple[_Out, _Out] | None = None,
    stream: object = None,
) -> tuple[_Array, _Array]:
    """(dx, dy) of elementwise_add: dout summed over the axes where each was broadcast."""

def erf(
    x: _Operand,
    *,
    out: _Out = None,
    stream: object = None,
) -> _Array:
    """The error function."""

def exp(
    x: _Operand,
    *,
    out: _Out = None,
    stream: object = None,
) -> _Array:
    """e ** x."""

def floor_divide(
    x: _Operand,
    y: _Operand,
    *,
    out: _Out = None,
    stream: object = None,
) -> _Array:
    """x // y. An integer divided by zero gives 0."""

def gelu(
    x: _Operand,
    approximate: bool = False,
    *,
    out: _Out = None,
    stream: object = None,
) -> _Array:
    """x times the normal CDF of x, or with `approximate`, the tanh form."""

def hard_sigmoid(
    x: _Operand,
    slope: float = 0.16666666666666666,
    offset: float = 0.5,
    *,
    out: _Out = None,
    stream: object = None,
) -> _Array:
    """slope * x + offset, limited to [0, 1]."""

def hard_swish(
    x: _Operand,
    *,
    out: _Out = None,
    stream: object = None,
) -> _Array:
    """x * hard_sigmoid(x)."""

def leaky_relu(
    x: _Operand,
    slope: float = 0.01,
    *,
    out: _Out = None,
    stream: object = None,
) -> _Array:
    """x where x > 0, else slope * x."""

def log(
    x: _Operand,
    *,
    out: _Out = None,
    stream: object = None,
) -> _Array:
    """The natural logarithm."""

def maximum(
    x: _Operand,
    y: _Operand,
    *,
    out: _Out = None,
    stream: object = None,
) -> _Array:
    """The larger of x and y, or NaN if either is NaN."""

def minimum(
    x: _Operand,
    y: _Operand,
    *,
    out: _Out = None,
    stream: object = None,
) -> _Array:
    """The smaller of x and y, or NaN if either is NaN."""

def mish(
    x: _Operand,
    *,
    out: _Out = None,
    stream: object = None,
) -> _Array:
    """x * tanh(softplus(x))."""

def multiply(
    x: _Operand,
    y: _Operand,
    *,
    out: _Out = None,
    stream: object = None,
) -> _Array:
    """x * y."""

def negative(
    x: _Operand,
    *,
    out: _Out = None,
    stream: object = None,
) -> _Array:
    """-x."""

def power(
    x: _Operand,
    y: _Operand,
    *,
    out: _Out = None,
    stream: object = None,
) -> _Array:
    """x ** y. An integer to a negative integer power is an error."""

def prelu(
    x: _Operand,
    alpha: _Operand,
    mode: Literal["all", "channel", "element"] = "all",
    axis: int = 1,
    *,
    out: _Out = None,
    stream: object = None,
) -> _Array:
    """x where x > 0, else alpha * x.

    alpha is one value (`all`), one for each index of `axis` (`channel`), or of shape
    `(1, *x.shape[1:])` (`element`)."""

def prelu_grad(
    x: _Operand,
    alpha: _Operand,
    dout: _Operand,
    mode: Literal["all", "channel", "element"] = "all",
    axis: int = 1,
    *,
    out: tuple[_Out, _Out] | None = None,
    stream: object = None,
) -> tuple[_Array, _Array]:
    """(dx, dalpha) of prelu, in one pass. At x = 0 the slope is alpha."""

def relu(
    x: _Operand,
    *,
    out: _Out = None,
    stream: object = None,
) -> _Array:
    """max(x, 0)."""

def relu6(
    x: _Operand,
    *,
    out: _Out = None,
    stream: object = None,
) -> _Array:
    """x limited to [0, 6]."""

def sigmoid(
    x: _Operand,
    *,
    out: _Out = None,
    stream: object = None,
) -> _Array:
    """1 / (1 + exp(-x))."""

def sqrt(
    x: _Operand,
    *,
    out: _Out = None,
    stream: object = None,
) -> _Array:
    """The square root."""

def subtract(
    x: _Operand,
    y: _Operand,
    *,
    out: _Out = None,
    stream: object = None,
) -> _Array:
    """x - y."""

def swish(
    x: _Operand,
    *,
    out: _Out = None,
    stream: object = None,
) -> _Array:
    """x * sigmoid(x)."""

def tanh(
    x: _Operand,
    *,
    out: _Out = None,
    stream: object = None,
) -> _Array:
    """The hyperbolic tangent."""
