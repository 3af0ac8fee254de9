"""The callable that `custom_op` returns, which takes each call the shortest way that is right."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any, Self

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from registry.core.errors import SignatureError
from registry.dispatch import derived
from registry.dispatch.identity import usual_trace
from registry.dispatch.op import Op, definition_of, dispatcher_of, traits_of
from registry.torch import eager, in_place, library, nests
from registry.torch.forms import Split, constant_for_dynamo
from registry.torch.launches import MOST_SIGNATURES, Launch, signature
from registry.torch.operators import Operator, operator_for
from registry.torch.snapshots import Snapshot, followers, label_of, outside_capture

_NUMBERS = int, float
_NUMPY = np.ndarray, np.generic
#: Every ExportedOp, so that a function that Dynamo runs on constants can find one by its handle.
_all: dict[str, "ExportedOp"] = {}


class ExportedOp(library.Definition):
    """A torch op whose calls take the outer values as they are at the time.

    In all else it is the op for the first values, with which it shares its attributes.
    """

    __slots__ = (
        "_arrays _by_value _first_digest _follows _general _guarded _is_list _latest "
        "_handle _own _remake first op parameters"
    ).split()

    def __init__(self, op: Op, backward: "ExportedOp | None", remake: Callable[..., Any]) -> None:
        self.op, self._remake = op, (remake, (op, backward and backward.op))
        self._general = library.general_op(label_of(op))
        self.first = self._latest = Snapshot(dispatcher_of(op).frozen(), backward, self._general)
        self._first_digest, self._own = self.first.digest, library.own_op(self.first)
        self.__dict__ = self._own.definition.__dict__
        self.__name__, self.__doc__ = label_of(op), op.__doc__
        self.__signature__ = inspect.Signature(definition_of(op).parameters)
        self.parameters = [each.name for each in definition_of(op).parameters]
        self._arrays = traits_of(op).arrays
        self._is_list = definition_of(op).builtin and self._own.schema.results is None
        self._follows = self.first.op is not op
        #: Whether some call's launch has depended on the values of its numbers.
        self._by_value = False
        # Dynamo would trace into a property, but it reads a module's attribute and guards on it.
        self._guarded = ModuleType("outer_values")
        vars(self._guarded)["__getattr__"] = self._read_for_dynamo
        self._handle = str(len(_all))
        _all[self._handle] = self
        followers.setdefault(self.first.label, []).append(self.snapshot)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._remake

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def snapshot(self) -> Snapshot:
        """The op with its outer values as they are now."""
        with outside_capture():
            return self._present()

    def _present(self) -> Snapshot:
        latest, frozen = self._latest, dispatcher_of(self.op).frozen()
        if frozen is not latest.op:
            latest = self._latest = Snapshot(frozen, latest.backward, self._general)
        return latest

    def _read_for_dynamo(self, name: str) -> str:
        if name != "digest":
            raise AttributeError(name)
        return self.snapshot().digest

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or self.has_users_rules:
            return self._dispatch(args, kwargs)
        if (key := signature(self._by_value, args, kwargs)) is None:
            return self._dispatch(args, kwargs)
        snapshot = self._for_this_call() if self._follows else self.first
        if (warm := snapshot.warm.get(key)) is None:
            return self._call_first(snapshot, args, kwargs)
        return warm(*args, *kwargs.values()) if kwargs else warm(*args)

    def _call_first(self, snapshot: Snapshot, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Make an eager call with a new signature, and keep the function that serves it."""
        split, values = Split(args, kwargs), (*args, *kwargs.values())
        operator = operator_for(snapshot, split.text)
        if operator.written and in_place.is_differentiated(split.tensors):
            return self._dispatch(args, kwargs)
        launch = Launch(operator, split.tensors, split.numbers)
        self._by_value |= not launch.takes_any_numbers
        if len(snapshot.warm) >= MOST_SIGNATURES:
            snapshot.warm.clear()
        warm = eager.function_for(launch, values, partial(self._presented, split.text))
        snapshot.warm[signature(self._by_value, args, kwargs)] = warm
        return warm(*values)

    def _for_this_call(self) -> Snapshot:
        snapshot = self._present()
        definition: Any = definition_of(self.op)
        if definition.formula.closure.volatile:  # a snapshot advances only a copy of a generator
            usual_trace(definition)
        return snapshot

    def _presented(self, text: str, results: Sequence[Any], written: Sequence[Any]) -> Any:
        """What the bare op would return, which may include a tensor that it writes to."""
        count = self._own.schema.results
        if count not in (None, len(results)) and _examined(self._handle, text, False)[0]:
            raise SignatureError(
                f"{self.op.name} now has {len(results)} results, but was exported with {count}; "
                "make a transform for each case"
            )
        if (nest := _nest_for(self._handle, text, len(results))) is not None:
            return nests.filled(nest, [*results, *written])
        if self._is_list:
            return list(results)
        return results[0] if len(results) == 1 else tuple(results)

    def _dispatch(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call by way of torch's dispatcher. Dynamo traces this."""
        args, kwargs = self._converted(args, kwargs)
        split = Split(args, kwargs)
        is_symbolic = any([isinstance(each, torch.fx.Proxy) for each in split.tensors])  # noqa: C419
        if is_dynamo_compiling():
            key = self._guarded.digest if self._follows else self._first_digest
        else:
            with outside_capture():
                snapshot = self._for_this_call() if self._follows else self.first
            key = self._first_digest if snapshot is self.first else snapshot.key(is_symbolic)
        fits, written = _examined(self._handle, split.text, self.has_users_rules)
        tensors, count = split.tensors, self._own.schema.results
        if fits and key == self._first_digest:
            made = self._own.overload(*args, **kwargs)
            if count is not None:
                made = [made] if count == 1 else [made[k] for k in range(count)]
        elif written:
            given = in_place.with_copies(tensors, written)
            made = self._general(given, split.ints, split.floats, key, split.text, _PURE)
            made = in_place.write_back(made, tensors, written)
        else:
            made = self._general(tensors, split.ints, split.floats, key, split.text, "[]")
            if is_symbolic and count is not None:
                made = [made[k] for k in range(count)]
        if isinstance(made, torch.fx.Proxy):
            return made
        return self._presented(split.text, made, [tensors[k] for k in written])

    def _converted(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The arguments, with a tensor or a Python number for each of NumPy's values."""
        given = [*args, *kwargs.values()]
        tensors = [each for each in given if isinstance(each, torch.Tensor)]
        names = [*self.parameters[: len(args)], *[""] * (len(args) - len(self.parameters)), *kwargs]
        for k, each in enumerate(given):
            is_listed = isinstance(each, list) and each and isinstance(each[0], (*_NUMBERS, list))
            if names[k] in self._arrays and (is_listed or isinstance(each, _NUMPY)):
                device = tensors[0].device if tensors else None
                given[k] = torch.as_tensor(np.array(each), device=device)
            elif isinstance(each, _NUMPY):
                given[k] = each.tolist()
        return given[: len(args)], dict(zip(kwargs, given[len(args) :], strict=True))


_PURE = repr([("pure", (), ())])


@constant_for_dynamo
def _examined(handle: str, text: str, has_users_rules: bool) -> tuple[bool, tuple[int, ...]]:
    """Whether an op's own torch op can take a form of call, and the tensors that it writes to."""
    operator: Operator = operator_for(_all[handle].first, text)
    schema = _all[handle]._own.schema  # noqa: SLF001
    return schema.takes(operator.form, not has_users_rules), tuple(operator.written)


@constant_for_dynamo
def _nest_for(handle: str, text: str, count: int) -> str | None:
    """The name of the containers of a call's results. None for a lone result or a tuple."""
    exported = _all[handle]
    operator = operator_for(exported._latest, text)  # noqa: SLF001
    if operator.written:
        returned = derived.returned_by(operator.snapshot.op)
        return nests.name_for(returned.structure, returned.picks)
    ops = operator.form.call[0], exported._own.snapshot.op  # noqa: SLF001
    found = derived.structures_of(ops[0], count) or derived.structures_of(ops[1], count)
    if len(found) > 1:
        raise SignatureError(
            f"{exported.op.name} has given its {count} results in different containers; "
            "make a transform for each case"
        )
    return next((nests.name_for(each, range(count)) for each in found if each), None)
