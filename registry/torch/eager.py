"""The short way for an eager call that nothing but autograd watches, and for its backward pass.

All is settled for each signature, so that a call runs only a few lines of Python. Its *values* are
its arguments, positional and then named, in the order that they were given.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from registry.core.errors import RegistryError
from registry.torch.autograd import (
    apply_of,
    gradients,
    is_inexact,
    is_worth_asking,
    needed,
    positions,
)
from registry.torch.forms import Slot
from registry.torch.launches import MOST_SIGNATURES, Launch, Result, signature
from registry.torch.operators import Numbers, Operator, Tensors


def function_for(launch: Launch, values: tuple[Any, ...], present: Any) -> Callable[..., Any]:
    """A function of the values of any call with this one's signature.

    `present` makes what the call returns from its results and the tensors that it writes to.
    """
    results, written = launch.results, [Slot(True, k) for k in launch.operator.written]
    returned = present(results, written)
    if not (returned is None or _is_flat(returned)):  # as an autograd.Function needs it
        count = len(results)
        flat = function_for(launch, values, lambda results, written: (*results, *written))
        return lambda *values: present((made := flat(*values))[:count], made[count:])
    tensors = positions(list(map(torch.is_tensor, values)))
    numbers = positions([type(each) in (int, float) for each in values])
    if not (torch.is_grad_enabled() and any(values[k].requires_grad for k in tensors)):
        return launch.function(tensors, numbers, len(values), returned)
    run = launch.function(tensors, numbers, len(values), returned)
    return _Recorded(launch.operator, run, values, tensors, numbers).function()


def _is_flat(returned: Any) -> bool:
    items = returned if type(returned) is tuple else [returned]
    return all(type(each) in (Result, Slot) for each in items)


def _picker(at: Sequence[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    return (
        itemgetter(*at) if len(at) > 1 else itemgetter(slice(at[0], at[0] + 1) if at else slice(0))
    )


class _Recorded:
    """What the autograd nodes of the calls with one signature share."""

    def __init__(
        self,
        operator: Operator,
        run: Any,
        values: Any,
        tensors: Sequence[int],
        numbers: Sequence[int],
    ) -> None:
        self.operator, self.run, self._tensors, self._count = operator, run, tensors, len(values)
        self.numbers = _picker(numbers)
        given = [values[k] for k in tensors]
        self.wanted = positions([each.requires_grad for each in given])
        read = _read_by_gradient(operator, given, self.numbers(values), self.wanted)
        unread = [k for k in range(len(given)) if k not in read]
        #: These are saved in place of tensors whose elements the gradient does not depend on.
        self.stand_ins = tuple(given[k].new_zeros(()).expand(given[k].shape) for k in unread)
        self.saved = _picker(
            [len(values) + unread.index(k) if k in unread else at for k, at in enumerate(tensors)]
        )
        self.asks = is_worth_asking(given, self.wanted)
        #: The functions that serve backward passes, by their signatures and the wanted tensors.
        self.backward: dict[Any, Callable[..., Any]] = {}

    def function(self) -> Callable[..., Any]:
        """The `apply` of an autograd.Function for these calls."""
        run, saved, stand_ins, numbers_of = self.run, self.saved, self.stand_ins, self.numbers
        known, asks, has_numbers = self.backward, self.asks, self._count > len(self._tensors)
        operator, usual = self.operator, self.wanted

        def forward(ctx: Any, *values: Any) -> Any:
            ctx.materialize_grads = False
            ctx.to_save = saved(values + stand_ins)
            if has_numbers:
                ctx.numbers = numbers_of(values)
            return run(*values)

        def backward(ctx: Any, *douts: Any) -> Any:
            tensors, numbers, wanted = ctx.saved_tensors, ctx.numbers if has_numbers else (), usual
            if not is_dynamo_compiling():
                if asks:
                    wanted = needed(ctx, wanted)
                key = signature(False, douts)
                launch = known.get((key, wanted))
                if launch or (launch := self.backward_for(key, tensors, douts, numbers, wanted)):
                    return launch(*tensors, *douts, *numbers)
            return self.placed(gradients(operator, tensors, numbers, wanted, douts))

        return apply_of(operator.snapshot.label, forward=forward, backward=backward)

    def placed(self, found: dict[int, Any]) -> tuple[Any, ...]:
        """Gradients by tensor as a node returns them: one for each of its arguments."""
        by_value = {self._tensors[k]: each for k, each in found.items()}
        return tuple(map(by_value.get, range(self._count)))

    def backward_for(
        self, key: Any, tensors: Tensors, douts: Tensors, numbers: Numbers, wanted: tuple[int, ...]
    ) -> Any:
        """Make and keep a launch of the tensors, douts and numbers. None if none can serve."""
        results = positions([each is not None for each in douts])
        if not (key and results and wanted) or self.operator.backward or torch.is_grad_enabled():
            return None
        gradient, first = self.operator.then("vjp", wanted, results), len(tensors) + len(douts)
        launch = Launch(gradient, [*tensors, *(douts[k] for k in results)], numbers)
        at = [*range(len(tensors)), *(len(tensors) + k for k in results)]
        returned = self.placed({k: Result(own) for own, k in enumerate(wanted)})
        if len(self.backward) >= MOST_SIGNATURES:
            self.backward.clear()
        count = first + len(numbers)
        self.backward[key, wanted] = made = launch.function(
            at, range(first, count), count, returned
        )
        return made


def _read_by_gradient(
    operator: Operator, tensors: Tensors, numbers: Numbers, wanted: Sequence[int]
) -> Any:
    types = operator.types(tensors, numbers)
    if (results := positions(list(map(is_inexact, types)))) and operator.backward is None:
        with suppress(RegistryError):  # the backward pass will say so, if there is one
            gradient = operator.then("vjp", wanted, results)
            return gradient.reads([*tensors, *(types[k] for k in results)], numbers)
    return range(len(tensors))
