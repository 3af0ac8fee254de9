"""The call of a backward op that was supplied, where the gradient is not derived."""

from typing import Any, NamedTuple

import torch

from registry.core.errors import ArgumentError
from registry.dispatch.op import traits_of
from registry.torch.forms import Split, filled
from registry.torch.operators import Numbers, Operator, Tensors, operator_for


class GradientCall(NamedTuple):
    operator: Operator
    #: The forward call's tensors, and then a `dout` for each of its results.
    tensors: Tensors
    numbers: Numbers
    #: By a tensor's position in the forward call, that of its gradient among the results.
    gradients: dict[int, int]


def gradient_call(
    operator: Operator, tensors: Tensors, numbers: Numbers, douts: dict[int, Any]
) -> GradientCall:
    """The call of the backward op, given `douts` by result. It gets zeros for any other."""
    op, form, backward = operator.snapshot.op, operator.form, operator.snapshot.backward
    every = [
        douts[k] if k in douts else tensors[0].new_zeros(shape, dtype=dtype)
        for k, (shape, dtype) in enumerate(operator.types(tensors, numbers))
    ]
    named = filled(form.named, tensors, numbers)
    names = traits_of(op).arrays
    scalars = {k: v for k, v in named.items() if k not in names and k in backward.parameters}
    split = Split([*(named[name] for name in names), *every], scalars)
    own = operator_for(backward.snapshot(), split.text)
    floats = [name for name in names if torch.is_tensor(x := named[name]) and x.is_floating_point()]
    if (count := len(own.types(split.tensors, split.numbers))) not in (len(names), len(floats)):
        raise ArgumentError(
            f"{backward.op.name} returns {count} gradients, but {op.name} has {len(names)} "
            "arrays; return one for each, or for each that holds floats"
        )
    order = names if count == len(names) else floats
    gradients = {k: order.index(name) for k, name in enumerate(form.owners) if name in order}
    return GradientCall(own, split.tensors, split.numbers, gradients)
