"""A call as its tensors, its numbers, and a text for all else, which is the call's *form*.

The text is a Python literal of the positional and keyword arguments, with `...` for each tensor,
`0` for each int and `0.0` for each float. Dynamo traces `Split`, so that keeps to plain Python.
"""

import ast
import inspect
import itertools
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from registry.core.dtypes import CODES, NumPyType, numpy_type
from registry.core.errors import DTypeError, SignatureError
from registry.dispatch import arguments, derived, table
from registry.dispatch.op import Op, definition_of
from registry.formula.expression import MAX_SCALARS
from registry.formula.structures import leaves_of


@cache
def to_numpy(dtype: torch.dtype) -> NumPyType:
    name = str(dtype).removeprefix("torch.")
    if name not in CODES:
        raise DTypeError(f"a kernel cannot compute in {dtype}; use a type such as float32")
    return numpy_type(name)


def to_torch(dtype: NumPyType) -> torch.dtype:
    return getattr(torch, dtype.name)


class Split:
    """A call, taken apart into its tensors, its numbers and the text of its form."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.tensors: list[Any] = []
        self.numbers: list[Any] = []
        self.ints: list[Any] = []
        self.floats: list[Any] = []
        given = self._text(list(args))
        named = ", ".join([f"{name!r}: {self._text(each)}" for name, each in kwargs.items()])
        self.text = f"{given}, {{{named}}}"

    def _text(self, value: Any) -> str:
        if isinstance(value, (torch.Tensor, torch.fx.Proxy)):
            self.tensors.append(value)
            return "..."
        if value is None or isinstance(value, (bool, str)):
            return repr(value if value is None or isinstance(value, bool) else str(value))
        if isinstance(value, (float, torch.SymFloat)):
            self.numbers.append(value)
            self.floats.append(value)
            return "0.0"
        if isinstance(value, torch.SymInt) or (type(value) is int and _fits_in_int64(value)):
            self.numbers.append(value)
            self.ints.append(value)
            return "0"
        if isinstance(value, (list, tuple)):
            items = "".join([f"{self._text(each)}, " for each in value])
            return f"[{items[:-2]}]" if isinstance(value, list) else f"({items[:-1]})"
        if isinstance(value, dict) and all([type(key) in (str, int) for key in value]):  # noqa: C419
            items = ", ".join([f"{key!r}: {self._text(each)}" for key, each in value.items()])
            return f"{{'dict': {{{items}}}}}"
        if isinstance(value, int):
            return f"{{'int': {int(value)}}}"
        if isinstance(value, torch.dtype):
            return f"{{'dtype': '{str(value)[6:]}'}}"
        if isinstance(value, (type, np.dtype)):
            return str(_text_of_dtype(value))
        if isinstance(value, Op):
            return f"{{'op': {value.name!r}}}"
        raise SignatureError(
            f"a torch op takes tensors, numbers and options, not {type(value).__name__}"
        )


def _fits_in_int64(number: int) -> bool:
    """Under Dynamo an int may be symbolic, and a comparison would constrain it."""
    return torch.compiler.is_dynamo_compiling() or -(2**63) <= number < 2**63


def constant_for_dynamo(function: Any) -> Any:
    """Mark a function as `torch.compiler.assume_constant_result` does, but import no Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@constant_for_dynamo
def _text_of_dtype(spelling: Any) -> str:
    return f"{{'dtype': '{numpy_type(spelling).name}'}}"


class Slot(NamedTuple):
    """Where an argument comes from: the call's tensors or its numbers."""

    is_tensor: bool
    index_: int


_CONSTANTS: dict[str, Any] = {"int": int, "dtype": numpy_type, "op": table.find}


class Form:
    """A form's text, matched to an op's parameters."""

    def __init__(self, op: Op, text: str) -> None:
        definition, counts = definition_of(op), (itertools.count(), itertools.count())
        #: For each number, whether it is a float.
        self.floats: list[bool] = []

        def read(value: Any) -> Any:
            if type(value) in (int, float):
                self.floats.append(type(value) is float)
            if value is ... or type(value) in (int, float):
                return Slot(value is ..., next(counts[value is ...]))
            if type(value) is dict:
                [(kind, spelling)] = value.items()
                if kind == "dict":
                    return {key: read(each) for key, each in spelling.items()}
                return _CONSTANTS[kind](spelling)
            return type(value)(map(read, value)) if type(value) in (list, tuple) else value

        args, kwargs = ast.literal_eval(text)
        args, kwargs = read(args), {name: read(each) for name, each in kwargs.items()}
        self._parameters = definition.parameters
        #: Every parameter's argument or default, with a Slot for each tensor and number.
        self.named = arguments.match(op.name, inspect.Signature(self._parameters), args, kwargs)
        #: The parameter that each tensor is given for.
        self.owners = [""] * next(counts[True])
        for name, each in self.named.items():
            for slot in leaves_of(each):
                if type(slot) is Slot and slot.is_tensor:
                    self.owners[slot.index_] = name
        count = sum(each.kind != each.KEYWORD_ONLY for each in self._parameters)
        values, named = tuple(self.named.values())[:count], dict([*self.named.items()][count:])
        #: The op that computes it, and that op's positional and keyword arguments.
        self.call = self._flat_call(op) or (op, values, named)
        others = [name for name in self.owners if name not in definition.traits.arrays]
        if others and self.call[0] is op:
            raise SignatureError(
                f"{others[0] or 'an argument'} must be a number or an option, not a tensor; "
                f"the arrays of {op.name} are {', '.join(definition.traits.arrays)}"
            )
        if not self.owners:
            raise SignatureError(f"{op.name} needs a tensor among its arguments")

    def _flat_call(self, op: Op) -> tuple[Op, tuple[Any, ...], dict[str, Any]] | None:
        """The flat op and its arguments, if there are containers among a formula's arguments."""
        arrays = [np.empty(0) for _ in self.owners]
        numbers = [(float if own else int)(2**40 + k) for k, own in enumerate(self.floats)]
        if (flat := derived.flat_call(op, filled(self.named, arrays, numbers))) is None:
            return None
        slots = {id(each): Slot(True, k) for k, each in enumerate(arrays)}
        slots |= {id(each): Slot(False, k) for k, each in enumerate(numbers)}
        args = tuple(slots.pop(id(each), each) for each in flat.args)
        kwargs = {name: slots.pop(id(each), each) for name, each in flat.kwargs.items()}
        if slots:
            raise SignatureError(
                f"a call of {op.name} may hold {MAX_SCALARS} numbers; put the others in a tensor"
            )
        return flat.op, args, kwargs

    def parted(self, numbers: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Sort a call's numbers into the ints and the floats."""
        pairs = list(zip(numbers, self.floats, strict=True))
        return [n for n, is_float in pairs if not is_float], [
            n for n, is_float in pairs if is_float
        ]

    def joined(self, ints: Sequence[Any], floats: Sequence[Any]) -> list[Any]:
        """The numbers in their order, from those of each type."""
        sources = iter(ints), iter(floats)
        return [next(sources[is_float]) for is_float in self.floats]


def filled(pattern: Any, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
    """An argument, with a tensor or a number in the place of each Slot."""
    if type(pattern) is Slot:
        return (tensors if pattern.is_tensor else numbers)[pattern.index_]
    if type(pattern) is dict:
        return {key: filled(each, tensors, numbers) for key, each in pattern.items()}
    if type(pattern) in (list, tuple):
        return type(pattern)([filled(each, tensors, numbers) for each in pattern])
    return pattern
