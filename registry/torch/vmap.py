"""The rule for `torch.vmap`: one launch for a formula, and one for each item for a template."""

from collections.abc import Sequence
from typing import Any

import torch

from registry.torch.autograd import call
from registry.torch.operators import Numbers, Operator, Tensors, Type

_DEEPEST = 8


def call_batched(
    operator: Operator, tensors: Tensors, numbers: Numbers, axes: Sequence[int | None], size: int
) -> Sequence[Any]:
    """The results for each position along the tensors' `axes`, along their own first axis."""
    batched = [k for k, axis in enumerate(axes) if axis is not None]
    tensors = [x if k is None else x.movedim(k, 0) for x, k in zip(tensors, axes, strict=True)]
    items = [Type(x.shape[k in batched :], x.dtype) for k, x in enumerate(tensors)]
    types = operator.types(items, numbers)
    if operator.is_elementwise(items, numbers):
        return _broadcast(operator, tensors, numbers, items, types, size)
    if not size:
        return [tensors[0].new_empty((0, *shape), dtype=dtype) for shape, dtype in types]
    if operator.is_formula and operator.backward is None:
        return call(operator.then("vmap", batched), tensors, numbers)
    calls = [
        call(operator, [x[at] if k in batched else x for k, x in enumerate(tensors)], numbers)
        for at in range(size)
    ]
    return [torch.stack(each) for each in zip(*calls, strict=True)]


def call_on_batched_gradients(operator: Operator, tensors: Tensors, numbers: Numbers) -> list[Any]:
    """The rule for torch's older batches, which `is_grads_batched` and `vectorize=True` use."""
    for level in reversed(range(1, _DEEPEST + 1)):
        # A tensor that is not batched at this level comes out expanded to a size of 0.
        found = [torch._remove_batch_dim(each, level, 0, 0) for each in tensors]  # noqa: SLF001
        if size := max(each.shape[0] for each in found):
            break
    axes = [0 if each.shape[0] else None for each in found]
    given = [x if axis is None else own for x, own, axis in zip(tensors, found, axes, strict=True)]
    made = call_batched(operator, given, numbers, axes, size)
    return [torch._add_batch_dim(each, 0, level) for each in made]  # noqa: SLF001


def _broadcast(
    operator: Operator,
    tensors: Tensors,
    numbers: Numbers,
    items: list[Type],
    types: list[Type],
    size: int,
) -> list[Any]:
    """An elementwise kernel takes the batch as one more axis to broadcast along."""
    rank = len(operator.whole_shape(items, numbers))
    aligned = []
    for x, item in zip(tensors, items, strict=True):
        if x.ndim > len(item.shape):
            x = x[(slice(None), *[None] * (rank - len(item.shape)))]
        elif operator.parent:  # each item has a derivative of its own, even for what they share
            x = x.expand(size, *[1] * (rank - x.ndim), *x.shape)
        aligned.append(x)
    made = call(operator, aligned, numbers)
    return [
        x if len(own.shape) == rank else x.reshape(size, *own.shape)
        for x, own in zip(made, types, strict=True)
    ]
