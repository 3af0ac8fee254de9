"""The built-in ops. Written by build.py from their declarations; do not edit."""

# mypy: disable-error-code="overload-overlap"

from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypeAlias, overload

from numpy.typing import ArrayLike, DTypeLike, NDArray

from registry.tensor.tensor import Tensor

class _DLPack(Protocol):
    def __dlpack_device__(self) -> Any: ...

_Operand: TypeAlias = ArrayLike | _DLPack
_Array: TypeAlias = NDArray[Any]
_Out: TypeAlias = _Array | _DLPack | None

@overload
def abs(x: Tensor, *, out: _Out = None, stream: object = None) -> Tensor: ...
@overload
def abs(x: _Operand, *, out: _Out = None, stream: object = None) -> _Array:
    """The absolute value."""

@overload
def add(x: Tensor, y: _Operand, *, out: _Out = None, stream: object = None) -> Tensor: ...
@overload
def add(x: _Operand, y: _Operand, *, out: _Out = None, stream: object = None) -> _Array:
    """x + y."""

def avg_pool2d(x: Any, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False, count_include_pad: bool = False, *, out: Any = None, stream: object = None) -> Any:
    """The mean of each window. `stride` defaults to `kernel_size`."""

def bb_flip(boxes: Any, ltrb: bool = False, horizontal: Any = 1, vertical: Any = 0, *, out: Any = None, stream: object = None) -> Any:
    """Boxes mirrored within the unit square: one array, or a TensorList in one launch.

    A box is (x, y, width, height), or with `ltrb` (left, top, right, bottom). `horizontal` and
    `vertical` are one number, or one for each sample; non-zero flips."""

@overload
def cast(x: Tensor, dtype: DTypeLike, *, out: _Out = None, stream: object = None) -> Tensor: ...
@overload
def cast(x: _Operand, dtype: DTypeLike, *, out: _Out = None, stream: object = None) -> _Array:
    """x converted to `dtype`, as by `astype`."""

@overload
def clip(x: Tensor, min: float | None = None, max: float | None = None, *, out: _Out = None, stream: object = None) -> Tensor: ...
@overload
def clip(x: _Operand, min: float | None = None, max: float | None = None, *, out: _Out = None, stream: object = None) -> _Array:
    """x limited to [min, max]. Either bound may be None."""

def concat(xs: Any, axis: int = 0, *, out: Any = None, stream: object = None) -> Any:
    """The arrays joined along `axis`, in the layout of the first that is not empty."""

def conv2d(x: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1, residual: Any = None, activation: Any = None, winograd: bool = True, *, out: Any = None, stream: object = None) -> Any:
    """activation(conv + bias + residual), with OIHW weights, which `bind` packs once.

    `padding` is an int, (h, w), (top, bottom, left, right), "same" or "valid". `activation` is a
    built-in's name or a one-input transform. `winograd=False` rules out Winograd's algorithm."""

def conv2d_transpose(x: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, output_padding: Any = 0, dilation: Any = 1, groups: int = 1, residual: Any = None, activation: Any = None, *, out: Any = None, stream: object = None) -> Any:
    """The transposed convolution, with conv2d's epilogue.

    Weights are (inputs, outputs / groups, h, w). `padding` crops the result, and `output_padding`
    adds to its bottom and right."""

@overload
def divide(x: Tensor, y: _Operand, *, out: _Out = None, stream: object = None) -> Tensor: ...
@overload
def divide(x: _Operand, y: _Operand, *, out: _Out = None, stream: object = None) -> _Array:
    """x / y. Integers give float64."""

@overload
def elementwise_add(x: Tensor, y: _Operand, axis: int = -1, *, out: _Out = None, stream: object = None) -> Tensor: ...
@overload
def elementwise_add(x: _Operand, y: _Operand, axis: int = -1, *, out: _Out = None, stream: object = None) -> _Array:
    """x + y, with the lower-rank operand starting at `axis` of the other; -1 is NumPy's rule."""

@overload
def elementwise_add_grad(x: Tensor, y: _Operand, dout: _Operand, axis: int = -1, *, out: tuple[_Out, _Out] | None = None, stream: object = None) -> tuple[Tensor, Tensor]: ...
@overload
def elementwise_add_grad(x: _Operand, y: _Operand, dout: _Operand, axis: int = -1, *, out: tuple[_Out, _Out] | None = None, stream: object = None) -> tuple[_Array, _Array]:
    """(dx, dy) of elementwise_add: dout summed over the axes where each was broadcast."""

@overload
def erf(x: Tensor, *, out: _Out = None, stream: object = None) -> Tensor: ...
@overload
def erf(x: _Operand, *, out: _Out = None, stream: object = None) -> _Array:
    """The error function."""

@overload
def exp(x: Tensor, *, out: _Out = None, stream: object = None) -> Tensor: ...
@overload
def exp(x: _Operand, *, out: _Out = None, stream: object = None) -> _Array:
    """e ** x."""

@overload
def floor_divide(x: Tensor, y: _Operand, *, out: _Out = None, stream: object = None) -> Tensor: ...
@overload
def floor_divide(x: _Operand, y: _Operand, *, out: _Out = None, stream: object = None) -> _Array:
    """x // y. An integer divided by zero gives 0."""

@overload
def gelu(x: Tensor, approximate: bool = False, *, out: _Out = None, stream: object = None) -> Tensor: ...
@overload
def gelu(x: _Operand, approximate: bool = False, *, out: _Out = None, stream: object = None) -> _Array:
    """x times the normal CDF of x, or with `approximate`, the tanh form."""

@overload
def hard_sigmoid(x: Tensor, slope: float = 0.16666666666666666, offset: float = 0.5, *, out: _Out = None, stream: object = None) -> Tensor: ...
@overload
def hard_sigmoid(x: _Operand, slope: float = 0.16666666666666666, offset: float = 0.5, *, out: _Out = None, stream: object = None) -> _Array:
    """slope * x + offset, limited to [0, 1]."""

@overload
def hard_swish(x: Tensor, *, out: _Out = None, stream: object = None) -> Tensor: ...
@overload
def hard_swish(x: _Operand, *, out: _Out = None, stream: object = None) -> _Array:
    """x * hard_sigmoid(x)."""

@overload
def layer_norm(x: Tensor, weight: _Operand, bias: _Operand, eps: float = 1e-05, *, out: _Out = None, stream: object = None) -> Tensor: ...
@overload
def layer_norm(x: _Operand, weight: _Operand, bias: _Operand, eps: float = 1e-05, *, out: _Out = None, stream: object = None) -> _Array:
    """(x - mean) / sqrt(variance + eps) * weight + bias, along the last axis."""

@overload
def leaky_relu(x: Tensor, slope: float = 0.01, *, out: _Out = None, stream: object = None) -> Tensor: ...
@overload
def leaky_relu(x: _Operand, slope: float = 0.01, *, out: _Out = None, stream: object = None) -> _Array:
    """x where x > 0, else slope * x."""

@overload
def log(x: Tensor, *, out: _Out = None, stream: object = None) -> Tensor: ...
@overload
def log(x: _Operand, *, out: _Out = None, stream: object = None) -> _Array:
    """The natural logarithm."""

@overload
def log_softmax(x: Tensor, axis: int = -1, *, out: _Out = None, stream: object = None) -> Tensor: ...
@overload
def log_softmax(x: _Operand, axis: int = -1, *, out: _Out = None, stream: object = None) -> _Array:
    """The logarithm of softmax along one axis, without its underflow."""

def matmul(a: Any, b: Any, bias: Any = None, residual: Any = None, activation: Any = None, *, out: Any = None, stream: object = None) -> Any:
    """activation(a @ b + bias + residual), with NumPy's rules for batches and vectors.

    `bias` has one value for each column, and `residual` broadcasts to the result."""

def max(x: Any, axis: int | Sequence[int] | None = None, keepdims: bool = False, *, out: Any = None, stream: object = None) -> Any:
    """The maximum over one axis, several or all. NaN wins. That of nothing is the lowest value."""

def max_pool2d(x: Any, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False, *, out: Any = None, stream: object = None) -> Any:
    """The maximum of each window, or NaN if it has one. `stride` defaults to `kernel_size`."""

@overload
def maximum(x: Tensor, y: _Operand, *, out: _Out = None, stream: object = None) -> Tensor: ...
@overload
def maximum(x: _Operand, y: _Operand, *, out: _Out = None, stream: object = None) -> _Array:
    """The larger of x and y, or NaN if either is NaN."""

def mean(x: Any, axis: int | Sequence[int] | None = None, keepdims: bool = False, *, out: Any = None, stream: object = None) -> Any:
    """The mean over one axis, several or all. That of nothing is NaN."""

@overload
def minimum(x: Tensor, y: _Operand, *, out: _Out = None, stream: object = None) -> Tensor: ...
@overload
def minimum(x: _Operand, y: _Operand, *, out: _Out = None, stream: object = None) -> _Array:
    """The smaller of x and y, or NaN if either is NaN."""

@overload
def mish(x: Tensor, *, out: _Out = None, stream: object = None) -> Tensor: ...
@overload
def mish(x: _Operand, *, out: _Out = None, stream: object = None) -> _Array:
    """x * tanh(softplus(x))."""

@overload
def multiply(x: Tensor, y: _Operand, *, out: _Out = None, stream: object = None) -> Tensor: ...
@overload
def multiply(x: _Operand, y: _Operand, *, out: _Out = None, stream: object = None) -> _Array:
    """x * y."""

@overload
def negative(x: Tensor, *, out: _Out = None, stream: object = None) -> Tensor: ...
@overload
def negative(x: _Operand, *, out: _Out = None, stream: object = None) -> _Array:
    """-x."""

def pad(x: Any, pads: Any, mode: Literal["constant", "reflect", "edge", "wrap"] = "constant", value: float = 0, axes: Sequence[int] | None = None, *, out: Any = None, stream: object = None) -> Any:
    """x with margins. `pads` is every beginning and then every end, or a pair for each axis.

    A negative margin crops. With `axes`, `pads` covers only those."""

@overload
def power(x: Tensor, y: _Operand, *, out: _Out = None, stream: object = None) -> Tensor: ...
@overload
def power(x: _Operand, y: _Operand, *, out: _Out = None, stream: object = None) -> _Array:
    """x ** y. An integer to a negative integer power is an error."""

@overload
def prelu(x: Tensor, alpha: _Operand, mode: Literal["all", "channel", "element"] = "all", axis: int = 1, *, out: _Out = None, stream: object = None) -> Tensor: ...
@overload
def prelu(x: _Operand, alpha: _Operand, mode: Literal["all", "channel", "element"] = "all", axis: int = 1, *, out: _Out = None, stream: object = None) -> _Array:
    """x where x > 0, else alpha * x.

    alpha is one value (`all`), one for each index of `axis` (`channel`), or of shape
    `(1, *x.shape[1:])` (`element`)."""

@overload
def prelu_grad(x: Tensor, alpha: _Operand, dout: _Operand, mode: Literal["all", "channel", "element"] = "all", axis: int = 1, *, out: tuple[_Out, _Out] | None = None, stream: object = None) -> tuple[Tensor, Tensor]: ...
@overload
def prelu_grad(x: _Operand, alpha: _Operand, dout: _Operand, mode: Literal["all", "channel", "element"] = "all", axis: int = 1, *, out: tuple[_Out, _Out] | None = None, stream: object = None) -> tuple[_Array, _Array]:
    """(dx, dalpha) of prelu, in one pass. At x = 0 the slope is alpha."""

@overload
def relu(x: Tensor, *, out: _Out = None, stream: object = None) -> Tensor: ...
@overload
def relu(x: _Operand, *, out: _Out = None, stream: object = None) -> _Array:
    """max(x, 0)."""

@overload
def relu6(x: Tensor, *, out: _Out = None, stream: object = None) -> Tensor: ...
@overload
def relu6(x: _Operand, *, out: _Out = None, stream: object = None) -> _Array:
    """x limited to [0, 6]."""

def resize(x: Any, sizes: int | Sequence[int] | None = None, scales: float | Sequence[float] | None = None, mode: Literal["nearest", "linear"] = "nearest", coordinate_transformation_mode: str = "half_pixel", nearest_mode: str = "round_prefer_floor", axes: Sequence[int] | None = None, *, out: Any = None, stream: object = None) -> Any:
    """x resampled to `sizes`, or by `scales`, as ONNX's Resize does without antialiasing.

    They apply to `axes`, or else to the last axes. One number applies to the last two."""

@overload
def rms_norm(x: Tensor, weight: _Operand, eps: float = 1e-06, *, out: _Out = None, stream: object = None) -> Tensor: ...
@overload
def rms_norm(x: _Operand, weight: _Operand, eps: float = 1e-06, *, out: _Out = None, stream: object = None) -> _Array:
    """x / sqrt(mean(x * x) + eps) * weight, along the last axis."""

@overload
def sigmoid(x: Tensor, *, out: _Out = None, stream: object = None) -> Tensor: ...
@overload
def sigmoid(x: _Operand, *, out: _Out = None, stream: object = None) -> _Array:
    """1 / (1 + exp(-x))."""

def softmax(x: Any, axis: int = -1, *, out: Any = None, stream: object = None) -> Any:
    """exp(x - max) over its sum, along one axis."""

def split(x: Any, num_or_sections: int | Sequence[int], axis: int = 0, *, out: Any = None, stream: object = None) -> Any:
    """A list of copies of x's parts along `axis`.

    A number must divide the axis exactly. Sections sum to it, and one of them may be -1."""

@overload
def sqrt(x: Tensor, *, out: _Out = None, stream: object = None) -> Tensor: ...
@overload
def sqrt(x: _Operand, *, out: _Out = None, stream: object = None) -> _Array:
    """The square root."""

@overload
def subtract(x: Tensor, y: _Operand, *, out: _Out = None, stream: object = None) -> Tensor: ...
@overload
def subtract(x: _Operand, y: _Operand, *, out: _Out = None, stream: object = None) -> _Array:
    """x - y."""

def sum(x: Any, axis: int | Sequence[int] | None = None, keepdims: bool = False, *, out: Any = None, stream: object = None) -> Any:
    """The sum over one axis, several or all, in x's dtype."""

@overload
def swish(x: Tensor, *, out: _Out = None, stream: object = None) -> Tensor: ...
@overload
def swish(x: _Operand, *, out: _Out = None, stream: object = None) -> _Array:
    """x * sigmoid(x)."""

@overload
def tanh(x: Tensor, *, out: _Out = None, stream: object = None) -> Tensor: ...
@overload
def tanh(x: _Operand, *, out: _Out = None, stream: object = None) -> _Array:
    """The hyperbolic tangent."""

def transpose(x: Any, perm: Sequence[int] | None = None, *, out: Any = None, stream: object = None) -> Any:
    """A copy whose axis k is x's axis perm[k]. By default the axes are reversed."""
