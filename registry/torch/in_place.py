"""An op with `mutates`, where torch must see the new values: as a pure op, and copies."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from registry.core.errors import ArgumentError
from registry.torch import vmap
from registry.torch.operators import Numbers, Operator, Tensors


def is_differentiated(tensors: Tensors) -> bool:
    """Whether a derivative may be taken through a call on these."""
    return (
        (torch.is_grad_enabled() and any(each.requires_grad for each in tensors))
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()  # noqa: SLF001
    )


def with_copies(tensors: Tensors, written: Sequence[int]) -> list[Any]:
    """The tensors with a copy of each written one, whose old values the gradient may need."""
    return [each.clone() if k in written else each for k, each in enumerate(tensors)]


def write_back(results: Sequence[Any], tensors: Tensors, written: Sequence[int]) -> list[Any]:
    """Copy the pure op's last results into the written tensors, and return the others."""
    own = len(results) - len(written)
    for position, k in enumerate(written):
        tensors[k].copy_(results[own + position])
    return list(results[:own])


def apart(tensors: Tensors, written: Sequence[int]) -> list[Any]:
    """The tensors, with a copy of each other that shares memory with a written one.

    Inductor drops a `clone` of a tensor that it takes to be unchanged until the op has read it.
    """
    overlaps = torch._C._overlaps  # noqa: SLF001
    return [
        x.clone() if k not in written and any(overlaps(x, tensors[j]) for j in written) else x
        for k, x in enumerate(tensors)
    ]


def call_batched(
    operator: Operator, tensors: Tensors, numbers: Numbers, axes: Sequence[int | None], size: int
) -> list[Any]:
    """The rule for `torch.vmap` of an op that writes to its arguments."""
    written = operator.written
    if shared := [operator.form.owners[k] for k in written if axes[k] is None]:
        raise ArgumentError(
            f"{operator.snapshot.op.name} writes to {shared[0]}, so vmap must map over it too"
        )
    given = with_copies(tensors, written)
    made = vmap.call_batched(operator.then("pure"), given, numbers, axes, size)
    targets = [x.movedim(axes[k], 0) if k in written else x for k, x in enumerate(tensors)]
    return write_back(made, targets, written)
