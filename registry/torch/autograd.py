"""Calls an Operator so that autograd sees it, in reverse and in forward mode.

A derivative is another Operator, called in the same way, so derivatives have derivatives.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _is_fwd_grad_enabled,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._autograd import _profiler_enabled
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.forward_ad import _set_fwd_grad_enabled
from torch.compiler import is_dynamo_compiling

from registry.core.errors import RegistryError
from registry.torch import supplied
from registry.torch.launches import Launch, launch_for
from registry.torch.operators import Numbers, Operator, Tensors

_PLAIN = torch.Tensor, torch.nn.Parameter


def is_unobserved(tensors: Tensors) -> bool:
    """Whether torch's dispatcher would only take these to autograd and then to the kernel."""
    if (
        _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or _profiler_enabled()
        or forward_ad._current_level >= 0
    ):
        return False
    try:
        for each in tensors:
            if type(each) not in _PLAIN or not each.data_ptr() or each.is_neg() or each.is_conj():
                return False
    except RuntimeError:  # it has no memory of its own, as a sparse tensor or a transform's wrapper
        return False
    return True


def call(operator: Operator, tensors: Tensors, numbers: Numbers) -> Sequence[Any]:
    """The results, by way of the dispatcher only if anything there could matter."""
    if is_unobserved(tensors):
        return call_directly(operator, tensors, numbers)
    ints, floats = operator.form.parted(numbers)
    key = operator.snapshot.key()
    made: list[Any] = operator.snapshot.general(
        list(tensors), ints, floats, key, operator.text, operator.steps_text
    )
    return made


def call_directly(operator: Operator, tensors: Tensors, numbers: Numbers) -> Sequence[Any]:
    """For tensors that `is_unobserved` has passed."""
    launch = launch_for(operator, tensors, numbers)
    if torch.is_grad_enabled():
        for each in tensors:
            if each.requires_grad:
                return _apply(operator.snapshot.label)((operator, numbers, launch), *tensors)
    return launch.run(tensors, numbers)


def call_below_autograd(
    operator: Operator, tensors: Tensors, numbers: Numbers, redispatch: Callable[[], Any]
) -> Sequence[Any]:
    """What the dispatcher does at its autograd key. `redispatch` gives the results."""
    reverse, forward = torch.is_grad_enabled(), _is_fwd_grad_enabled()

    def compute() -> Sequence[Any]:
        # autograd.Function turns both modes off, but an outer `torch.func` transform needs them.
        with (
            torch.set_grad_enabled(reverse),
            _set_fwd_grad_enabled(forward),
            torch._C._AutoDispatchBelowAutograd(),  # noqa: SLF001
        ):
            return tuple(redispatch())

    if not (reverse or forward):
        return compute()
    with enable_single_level_autograd_function():
        return _apply(operator.snapshot.label)((operator, numbers, compute), *tensors)


@cache
def _apply(label: str) -> Callable[..., Sequence[Any]]:
    """The C++ `apply` of a Function with this name, which `grad_fn` and the profiler show."""
    function: Any = type(label, (_Differentiable,), {})
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, how: tuple[Operator, Numbers, Any], *tensors: Any) -> Any:
        operator, numbers, compute = how
        ctx.call = operator, numbers
        ctx.set_materialize_grads(False)
        if type(compute) is not Launch:
            ctx.save_for_backward(*tensors)
            ctx.save_for_forward(*tensors)
            results = compute()
            ctx.floats = [_is_inexact(each) for each in results]
            return results
        if (unread := compute.notes.get(needs := ctx.needs_input_grad)) is None:
            unread = compute.notes[needs] = _stand_ins(operator, tensors, numbers, needs[1:])
        if unread:
            ctx.save_for_backward(*map(unread.get, range(len(tensors)), tensors))
        else:
            ctx.save_for_backward(*tensors)
        return tuple(compute.run(tensors, numbers))

    @staticmethod
    def backward(ctx: Any, *douts: Any) -> Any:
        if is_dynamo_compiling():  # it was called from a compiled function, and is no part of that
            return _gradients_unseen(ctx, douts)
        return _gradients(ctx, douts)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        (operator, numbers), results = ctx.call, _positions(ctx.floats)
        varying = _positions([each is not None for each in tangents])
        given = [tangents[k] for k in varying]
        with _set_fwd_grad_enabled(True):  # for an outer transform, as in `jacfwd(jacfwd(f))`
            tensors = [forward_ad.unpack_dual(each, level=0).primal for each in ctx.saved_tensors]
            if not results:
                made: Sequence[Any] = []
            elif operator.is_formula and operator.backward is None:
                made = call(operator.then("jvp", varying, results), [*tensors, *given], numbers)
            else:
                made = _transposed(operator, tensors, numbers, varying, results, given)
        return tuple(map(dict(zip(results, made, strict=True)).get, range(len(ctx.floats))))


def _is_inexact(tensor: Any) -> bool:
    return bool(tensor.dtype.is_floating_point or tensor.dtype.is_complex)


def _positions(flags: Sequence[bool]) -> tuple[int, ...]:
    return tuple([k for k, flag in enumerate(flags) if flag])


def _stand_ins(
    operator: Operator, tensors: Tensors, numbers: Numbers, needs: Sequence[bool]
) -> dict[int, Any]:
    """For each tensor whose elements the gradient does not read, one to save in its place."""
    types = operator.types(tensors, numbers)
    results = _positions(list(map(_is_inexact, types)))
    read: Any = range(len(tensors))
    if results and operator.backward is None:
        with suppress(RegistryError):  # the backward pass will say so, if there is one
            gradient = operator.then("vjp", _positions(needs), results)
            read = gradient.reads([*tensors, *(types[k] for k in results)], numbers)
    return {k: x.new_zeros(()).expand(x.shape) for k, x in enumerate(tensors) if k not in read}


def _gradients(ctx: Any, douts: Sequence[Any]) -> tuple[Any, ...]:
    (operator, numbers), needs = ctx.call, ctx.needs_input_grad
    gradients: list[Any] = [None] * len(needs)
    wanted = tuple([k - 1 for k, is_needed in enumerate(needs) if is_needed])
    results = tuple([k for k, each in enumerate(douts) if each is not None])
    if results:
        given = douts if len(results) == len(douts) else [douts[k] for k in results]
        made = _pulled_back(operator, ctx.saved_tensors, numbers, wanted, results, given)
        for k, each in zip(wanted, made, strict=True):
            gradients[k + 1] = each
    return tuple(gradients)


_gradients_unseen = torch._disable_dynamo(_gradients)  # noqa: SLF001


def _pulled_back(
    operator: Operator,
    tensors: Tensors,
    numbers: Numbers,
    wanted: tuple[int, ...],
    results: tuple[int, ...],
    douts: Tensors,
) -> Sequence[Any]:
    """The gradients of some tensors, from those of some results."""
    if operator.backward is None:
        return call(operator.then("vjp", wanted, results), (*tensors, *douts), numbers)
    own = supplied.gradient_call(operator, tensors, numbers, dict(zip(results, douts, strict=True)))
    made = call(own.operator, own.tensors, own.numbers)
    return [made[own.gradients[k]] for k in wanted]


def _transposed(
    operator: Operator,
    tensors: Tensors,
    numbers: Numbers,
    varying: tuple[int, ...],
    results: tuple[int, ...],
    tangents: Tensors,
) -> Sequence[Any]:
    """The tangents of some results, as the gradient of the op's gradient for its douts."""
    types = operator.types(tensors, numbers)
    ones = {k: tensors[0].new_ones(types[k].shape, dtype=types[k].dtype) for k in results}
    if operator.backward is None:
        gradient, given = operator.then("vjp", varying, results), [*tensors, *ones.values()]
        douts, gradients = range(len(tensors), len(given)), range(len(varying))
        return _pulled_back(gradient, given, numbers, tuple(douts), tuple(gradients), tangents)
    own = supplied.gradient_call(operator, tensors, numbers, ones)
    places = tuple(len(tensors) + k for k in results), tuple(own.gradients[k] for k in varying)
    return _pulled_back(own.operator, own.tensors, own.numbers, *places, tangents)
