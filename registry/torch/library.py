"""The ops that torch's dispatcher knows, with a kernel for each key that they need.

Each exported op has two. Its *own* op has its parameters, and a digest of what it computes in its
name. The *general* op takes any Operator: other outer values, a call that no schema can spell, or a
derivative. Defining a name again would break what was captured, so each is defined once.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch._library.autograd import make_autograd_impl

from registry.core.errors import SignatureError
from registry.formula.expression import digest
from registry.torch import autograd, in_place, launches, sharded
from registry.torch.forms import Split
from registry.torch.operators import Numbers, Operator, Tensors, allocate, operator_for
from registry.torch.schemas import Schema
from registry.torch.snapshots import Snapshot, snapshot_for
from registry.torch.vmap import call_batched, call_on_batched_gradients

_GENERAL = "(Tensor[] tensors, SymInt[] ints, float[] floats, str key, str form, str steps)"
#: These take precedence over the key for all devices, which CustomOpDef registers for itself.
_AUTOGRAD_KEYS = "AutogradCPU", "AutogradCUDA", "AutogradMeta"
_library = torch.library.Library("registry", "FRAGMENT")
_own: dict[str, "OwnOp"] = {}

Call = tuple[Operator, Tensors, Numbers]


class Definition(torch.library.CustomOpDef):  # type: ignore[misc]
    """A CustomOpDef that notes whether a user has registered a rule of their own on it."""

    has_users_rules = False


def _noting(name: str) -> Callable[..., Any]:
    def method(self: Definition, *args: Any, **kwargs: Any) -> Any:
        self.has_users_rules = True
        return getattr(torch.library.CustomOpDef, name)(self, *args, **kwargs)

    return method


for _name in dir(torch.library.CustomOpDef):
    if _name.startswith("register_"):
        setattr(Definition, _name, _noting(_name))


class _DispatcherOp:
    """One op in the dispatcher. A subclass says how its arguments and results are arranged."""

    def __init__(self, name: str, schema: str) -> None:
        self.definition = Definition("registry", name, schema, self._real)
        self.definition.register_kernel(None)(self._real)
        self.definition.register_fake(self._fake)
        self.definition.register_vmap(self._batched)
        self.definition.has_users_rules = False
        self.overload = getattr(torch.ops.registry, name).default
        for key in _AUTOGRAD_KEYS:
            _library.impl(name, self._differentiable, key, with_keyset=True)
        _library.impl(name, self._batched_for_autograd, "Batched")

    def read(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        raise NotImplementedError

    def returned(self, results: Sequence[Any]) -> Any:
        return list(results)

    def listed(self, returned: Any) -> list[Any]:
        return list(returned)

    def _real(self, *args: Any, **kwargs: Any) -> Any:
        operator, tensors, numbers = self.read(args, kwargs)
        if operator.written:
            tensors = in_place.apart(tensors, operator.written)
        return self.returned(launches.run(operator, tensors, numbers))

    def _fake(self, *args: Any, **kwargs: Any) -> Any:
        return self.returned(allocate(*self.read(args, kwargs)))

    def _differentiable(self, keys: Any, *args: Any, **kwargs: Any) -> Any:
        if vars(self.definition)["_backward_fn"]:  # the user has called `register_autograd`
            return make_autograd_impl(self.overload, self.definition)(keys, *args, **kwargs)

        def redispatch() -> list[Any]:
            below = keys & torch._C._after_autograd_keyset  # noqa: SLF001
            return self.listed(self.overload.redispatch(below, *args, **kwargs))

        operator, tensors, numbers = self.read(args, kwargs)
        made: Sequence[Any]
        is_unwatched = (
            launches.signature(False, tuple(tensors)) and not self.definition.has_users_rules
        )
        if is_unwatched and not operator.written:  # as when a compiled program runs
            made = autograd.call(operator, tensors, numbers)
        elif sharded.involves(tensors):
            made = sharded.call(operator, tensors, numbers)
        elif not (written := operator.written):
            made = autograd.call_below_autograd(operator, tensors, numbers, redispatch)
        elif in_place.is_differentiated(tensors):
            made = autograd.call(
                operator.then("pure"), in_place.with_copies(tensors, written), numbers
            )
            made = in_place.write_back(made, tensors, written)
        else:
            with torch._C._AutoDispatchBelowAutograd():  # noqa: SLF001
                made = redispatch()
        return self.returned(made)

    def _batched(self, info: Any, axes: Any, *args: Any, **kwargs: Any) -> Any:
        operator, tensors, numbers = self.read(args, kwargs)
        pairs = [zip(_flat(x), _flat(own), strict=False) for x, own in zip(args, axes, strict=True)]
        axes = [axis for each in pairs for x, axis in each if torch.is_tensor(x)]
        rule = in_place.call_batched if operator.written else call_batched
        made = rule(operator, tensors, numbers, axes, info.batch_size)
        return self.returned(made), self.returned([0] * len(made))

    def _batched_for_autograd(self, *args: Any, **kwargs: Any) -> Any:
        return self.returned(call_on_batched_gradients(*self.read(args, kwargs)))


def _flat(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


class GeneralOp(_DispatcherOp):
    def __init__(self, label: str) -> None:
        super().__init__(f"op_{label}_general", f"{_GENERAL} -> Tensor[]")
        self._label = label

    def read(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        tensors, ints, floats, key, text, steps = args
        operator = operator_for(snapshot_for(key, self._label), text, steps)
        return operator, tensors, operator.form.joined(ints, floats)


class OwnOp(_DispatcherOp):
    def __init__(self, name: str, schema: Schema, snapshot: Snapshot) -> None:
        self.schema, self.snapshot = schema, snapshot
        super().__init__(name, schema.text)

    def read(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        split = Split(*self.schema.named(args, kwargs))
        return operator_for(self.snapshot, split.text), split.tensors, split.numbers

    def returned(self, results: Sequence[Any]) -> Any:
        if self.schema.results not in (None, len(results)):
            raise SignatureError(
                f"{self.snapshot.op.name} now has {len(results)} results, but was exported with "
                f"{self.schema.results}; make a transform for each case"
            )
        return self.schema.returned(results)

    def listed(self, returned: Any) -> list[Any]:
        return self.schema.listed(returned)


@cache
def general_op(label: str) -> Any:
    """The general op for all ops with this label."""
    return GeneralOp(label).overload


def own_op(snapshot: Snapshot) -> OwnOp:
    """The op for these outer values. Equal formulas share one."""
    schema = Schema(snapshot.op)
    name = f"op_{snapshot.label}_{digest(schema.text, snapshot.kept())}"
    if name not in _own:
        _own[name] = OwnOp(name, schema, snapshot)
    return _own[name]
