"""What conv2d, conv2d_transpose and matmul share: one description of the work, for either place."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from registry.codegen.recipe import Recipe
from registry.core.dtypes import Array
from registry.dispatch.templated import Job, Variant
from registry.ops._convolution.activation import Activation, Scalars
from registry.ops._image import Axis, Image, own_layout
from registry.tensor.layout import LaidOutArray


class Conv(NamedTuple):
    """The argument struct that the convolution kernels share."""

    x: Image
    y: Image
    residual: Image
    bias: Image
    weights: Array
    weights_per_image: int  # bytes; 0 unless this is a batched matmul
    images: int
    groups: int
    group_inputs: int
    group_outputs: int
    rows: Axis
    columns: Axis
    low: float
    high: float
    scalars: Scalars


class Prologue(NamedTuple):
    """The input is read as clip(x * scale + shift, low, high). Both arrays are (N, C, 1, 1)."""

    scale: LaidOutArray | None
    shift: LaidOutArray | None
    low: float
    high: float


class Problem(NamedTuple):
    """One convolution, with its arrays read and its arguments checked."""

    x: LaidOutArray
    #: (1 or images, groups, a group's outputs, a group's inputs, height, width), of any strides.
    weights: Array
    y: LaidOutArray
    rows: Axis
    columns: Axis
    bias: LaidOutArray | None = None
    residual: LaidOutArray | None = None
    activation: Activation = Activation()
    #: Whether the weights are packed once, rather than at each run.
    constant: bool = True
    prologue: Prologue | None = None

    @property
    def is_depthwise(self) -> bool:
        batches, groups, outputs, inputs = self.weights.shape[:4]
        return bool(groups > 1 and batches == outputs == inputs == 1)

    @property
    def is_pointwise(self) -> bool:
        """Whether each output pixel reads only the input pixel at its own position."""
        height, width = self.y.shape[2:]
        return (self.rows, self.columns) == (Axis(height, height), Axis(width, width))

    @property
    def modelled_axes(self) -> tuple[Axis, Axis]:
        """The axes by which to choose a kernel.

        A formula is compiled for its kernel, so that choice must not follow the image's size. A
        usual size stands in for it: networks trade pixels for channels.
        """
        if not self.activation.program:
            return self.rows, self.columns
        side = min(max(1024 // self.y.shape[1], 2), 14) * 4
        rows, columns = (
            each._replace(size=size * each.stride, length=size, before=each.span // 2, after=0)
            for each in (self.rows, self.columns)
            for size in [max(side, 4 * each.dilation)]
        )
        return rows, columns

    def flattened(self) -> "Problem":
        """A 1 x 1 problem with each image as one long row, which cuts into bands more evenly."""
        if not self.is_pointwise:
            return self
        height, width = self.y.shape[2:]
        images = {name: each for name in ("x", "y", "residual") if (each := getattr(self, name))}
        arrays = [each.array for each in images.values()]
        if any(array.strides[2] != width * array.strides[3] for array in arrays):
            return self
        flat = {
            name: each.holding(array.reshape(*array.shape[:2], 1, height * width, *array.shape[4:]))
            for (name, each), array in zip(images.items(), arrays, strict=True)
        }
        return self._replace(rows=Axis(1, 1), columns=Axis(height * width, height * width), **flat)

    def arguments(self, packed: Array) -> Conv:
        """The kernel's arguments. `packed` has the batches of weights as its first axis."""
        _, groups, outputs, inputs = self.weights.shape[:4]
        x, y, residual, bias = map(Image.of, (self.x, self.y, self.residual, self.bias))
        per_image = packed.strides[0] if packed.shape[0] > 1 else 0
        sizes = self.y.shape[0], groups, inputs, outputs, self.rows, self.columns
        settings = self.activation.low, self.activation.high, self.activation.scalars
        return Conv(x, y, residual, bias, packed, per_image, *sizes, *settings)


def with_repeated_outputs(job: Job, whole: Problem, count: int) -> Problem:
    """The problem with `count` sets of its output channels, which go to a temporary.

    Its weights and axes must be those of the sets already. The caller spreads them over the pixels.
    """
    site, (images, outputs), bias = job.site, whole.y.shape[:2], None
    if whole.bias:
        repeated = np.broadcast_to(site.unblocked(whole.bias, "bias"), (count, outputs, 1, 1))
        bias = LaidOutArray(site.copy_of(repeated).reshape(1, count * outputs, 1, 1))
    shape = (images, count * outputs, whole.rows.length, whole.columns.length)
    return whole._replace(y=site.laid_empty(shape, job.dtype, own_layout(job)), bias=bias)


@cache
def kernel(
    name: str, arguments: type, tag: str = "", paired: bool = False, **parameters: object
) -> Variant:
    recipe = Recipe(f"conv/{name}", arguments, (*parameters.items(), ("paired", paired)))
    return Variant(recipe, (name + tag,) * (name != "direct") + ("bf16",) * paired)


def launch(job: Job, problem: Problem, variant: Variant, values: tuple[object, ...]) -> None:
    if program := problem.activation.program:
        variant = Variant(
            replace(variant.recipe, formula=program), (*variant.tags, program.digest[:8])
        )
    job.launch(variant, values)
