"""Calls an Operator so that autograd sees it, in reverse and in forward mode.

A derivative is another Operator, called in the same way, so derivatives have derivatives.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch._C import _is_fwd_grad_enabled
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.forward_ad import _set_fwd_grad_enabled
from torch.compiler import is_dynamo_compiling

from registry.torch import launches, supplied
from registry.torch.operators import Numbers, Operator, Tensors


def call(operator: Operator, tensors: Tensors, numbers: Numbers) -> Sequence[Any]:
    """Call an Operator. It goes by way of torch's dispatcher only if that could matter."""
    if launches.signature(False, tuple(tensors)) is None:
        ints, floats = operator.form.parted(numbers)
        where = operator.snapshot.key(), operator.text, operator.steps_text
        made: list[Any] = operator.snapshot.general(list(tensors), ints, floats, *where)
        return made
    compute = partial(launches.run, operator, tensors, numbers)
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        return _apply(operator.snapshot.label)((operator, numbers, compute), *tensors)
    return compute()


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
            return redispatch()  # type: ignore[no-any-return]

    if not (reverse or forward):
        return compute()
    with enable_single_level_autograd_function():
        return _apply(operator.snapshot.label)((operator, numbers, compute), *tensors)


def apply_of(label: str, **methods: Callable[..., Any]) -> Callable[..., Any]:
    """The C++ `apply` of a new autograd.Function, with the name that `grad_fn` is to show."""
    own = {name: staticmethod(each) for name, each in methods.items()}
    function: Any = type(label, (torch.autograd.Function,), own)
    function._backward_cls.apply = methods["backward"]  # noqa: SLF001  # it saves two frames
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]


@cache
def _apply(label: str) -> Callable[..., Sequence[Any]]:
    return apply_of(label, forward=_forward, backward=_backward, jvp=_jvp)


def _forward(ctx: Any, how: tuple[Operator, Numbers, Any], *tensors: Any) -> Any:
    operator, numbers, compute = how
    ctx.call = operator, numbers
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)
    results = tuple(compute())
    ctx.floats = list(map(is_inexact, results))
    return results


def _backward(ctx: Any, *douts: Any) -> Any:
    (operator, numbers), wanted = ctx.call, positions(ctx.needs_input_grad[1:])
    tensors = ctx.saved_tensors
    if not is_dynamo_compiling() and is_worth_asking(tensors, wanted):
        wanted = needed(ctx, wanted)
    found = gradients(operator, tensors, numbers, wanted, douts)
    return None, *map(found.get, range(operator.count))


def is_worth_asking(tensors: Tensors, wanted: Sequence[int]) -> bool:
    """Whether `needed` may save more than it costs, which can be 100 µs in a large graph."""
    return len(wanted) > 1 and any(type(n := x.numel()) is int and n >= 2**20 for x in tensors)


def needed(ctx: Any, wanted: tuple[int, ...]) -> tuple[int, ...]:
    """The wanted tensors that this backward pass is for. `autograd.grad` may want only some."""

    def is_needed(node: Any) -> bool:
        try:
            return bool(torch._C._will_engine_execute_node(node))  # noqa: SLF001
        except RuntimeError:  # it is a leaf whose gradient is to be returned
            return True

    return tuple(k for k in wanted if is_needed(ctx.next_functions[k][0]))


def _jvp(ctx: Any, _: None, *tangents: Any) -> Any:
    (operator, numbers), results = ctx.call, positions(ctx.floats)
    varying = positions([each is not None for each in tangents])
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


def is_inexact(tensor: Any) -> bool:
    return bool(tensor.dtype.is_floating_point or tensor.dtype.is_complex)


def positions(flags: Sequence[bool]) -> tuple[int, ...]:
    return tuple([k for k, flag in enumerate(flags) if flag])


def _gradients(
    operator: Operator, tensors: Tensors, numbers: Numbers, wanted: tuple[int, ...], douts: Tensors
) -> dict[int, Any]:
    results = positions([each is not None for each in douts])
    if not (results and wanted):
        return {}
    made = _pulled_back(operator, tensors, numbers, wanted, results, [douts[k] for k in results])
    return dict(zip(wanted, made, strict=True))


_unseen_gradients = torch._disable_dynamo(_gradients)  # noqa: SLF001


def gradients(*call: Any) -> dict[int, Any]:
    """The gradients of the wanted tensors, by position. A result whose dout is None is left out.

    It takes an Operator, its tensors and numbers, the wanted positions and the douts. Dynamo is
    kept out of a backward pass that a compiled function starts.
    """
    return (_unseen_gradients if is_dynamo_compiling() else _gradients)(*call)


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
