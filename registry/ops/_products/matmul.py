"""matmul: its checks and traits, and the matrices that it hands to either place."""

from functools import partial
from typing import Any

import numpy as np

from registry.core import agreement
from registry.core.dtypes import FLOATS, Array
from registry.core.errors import ArgumentError
from registry.core.keys import Key, Layout
from registry.dispatch import arguments
from registry.dispatch.declare import template_op
from registry.dispatch.op import dispatcher_of
from registry.dispatch.reference import Draw, Reference
from registry.dispatch.runner import BUILT_INS
from registry.dispatch.templated import Job, Variant
from registry.dispatch.traits import Call, Layer, Role, Traits, layer_separates_images
from registry.ops import _layer_formulas
from registry.ops._convolution import convolve
from registry.ops._convolution.activation import as_activation
from registry.ops._products import attention, cpu, cuda
from registry.tensor.layout import LaidOutArray


def _kernels(key: Key) -> list[Variant]:
    return [*(cpu.kernels(key) if key.isa else convolve.kernels(key)), *attention.kernels(key)]


def _separates_images(call: Call) -> bool:
    in_rows = call.args["a"].ndim >= 2 >= call.args["b"].ndim
    return in_rows and layer_separates_images(call, "a", "b")


_TRAITS = Traits(
    arrays=("a", "b", "bias", "residual"),
    ops=("activation",),
    formula=_layer_formulas.matmul,
    check_labels=agreement.check_product,
    role=Role.MATRIX_PRODUCT,
    reads_strides=("a", "b"),
    layer=Layer(
        "b",
        channel_axis=lambda call: -1 if call.args["b"].ndim > 1 else None,
        against_weight=lambda call, factors: factors,
    ),
    multiply_adds=lambda call: call.outputs[0].size * call.args["a"].shape[-1],
    separates_images=_separates_images,
)


def _draw(d: Draw) -> Any:
    m, k, n = d.rng.permutation([d.length, d.small(), d.small()]).tolist()
    return (d.array((*(1, 2) * d.image, m, k)), d.array((k, n))), {}


@template_op(FLOATS, _kernels, _TRAITS, Reference(partial(np.einsum, "...mk,kn->...mn"), _draw))
def matmul(
    job: Job, a: Any, b: Any, bias: Any = None, residual: Any = None, activation: Any = None
) -> Any:
    """activation(a @ b + bias + residual), with NumPy's rules for batches and vectors.

    `bias` has one value for each column, and `residual` broadcasts to the result.
    """
    site = job.site
    a, b, bias, residual = convolve.operands(job, {"a": a, "b": b}, bias=bias, residual=residual)
    if not (a.shape and b.shape) or a.shape[-1] != b.shape[-2:][0]:
        raise ArgumentError(
            f"a has shape {a.shape} and b has {b.shape}; a's last axis must match b's last but one"
        )
    batch = arguments.broadcast([("a's batch", a.shape[:-2]), ("b's batch", b.shape[:-2])])
    shape = (*batch, *a.shape[-2:-1], *b.shape[1:][-1:])
    bias = convolve.as_bias(bias, b.shape[-1] if b.shape[1:] else 1)
    residual = convolve.broadcast_residual(job, residual, shape)
    epilogue, result = as_activation(activation, job.dtype), job.output(shape, a.layout)
    if not result.array.size:
        return result

    y = site.on_the_way_to(result, Layout.plain, "the result") if result.block else result

    def read(laid: LaidOutArray, name: str) -> Array:
        array = site.unblocked(laid, name)
        is_result = laid is residual and arguments.same_elements(array, y.array)
        return array if is_result else job.apart(LaidOutArray(array), y).array

    # A vector is one row on the left, and one column on the right.
    rows, columns = (slice(None) if each.shape[1:] else None for each in (a, b))
    right = read(b, "b")[..., columns]
    (cpu if job.key.isa else cuda).run(
        job,
        read(a, "a")[..., rows, :],
        right,
        y.array[..., rows, columns],
        bias and read(bias, "bias")[0, :, 0, 0],
        residual and read(residual, "residual")[..., rows, columns],
        epilogue,
        site.plans and right.ndim == 2 and not right.flags.writeable,
    )
    return result


BUILT_INS["matmul"] = dispatcher_of(matmul).make_runner
