"""Calls of a user's formula that pass dicts, tuples, functions or other objects.

Such a call is taken apart. Its arrays and numbers become the parameters of a *flat* op, whose
formula puts them back in place and calls the user's function. All else is a constant of that op.
"""

import enum
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from registry.core.errors import RegistryError, TraceError
from registry.dispatch.runner import Args, Kwargs, Runner
from registry.formula.expression import MAX_SCALARS, identifier
from registry.formula.formula import Formula, is_option
from registry.formula.recorder.operands import NeedsShapes
from registry.formula.structures import flattened, items_of
from registry.formula.tracing import interception
from registry.formula.tracing.tracer_state import is_tracer

#: A longer list or tuple of numbers is an array.
_LONGEST = 32
_MOST_OPS = 64
_OURS = ("out", "stream")
_PLAIN = frozenset([np.ndarray, int, float, bool, str, type(None)])
_ARRAY_PROTOCOLS = ("__array__", "__dlpack__", "__array_interface__", "__cuda_array_interface__")


class FlatCall(NamedTuple):
    """A flat op, and the arguments with which it serves a call that passed containers."""

    op: Any
    args: Args
    kwargs: Kwargs
    #: From a value for each array to the call's arguments by name, with None for each number.
    renested: Callable[[Any], dict[str, Any]]


def _is_array(value: Any) -> bool:
    if type(value) in (list, tuple):
        return len(value) > _LONGEST and type(value[0]) in (int, float)
    if type(value) is np.ndarray:
        return True
    return not isinstance(value, type) and any(hasattr(value, k) for k in _ARRAY_PROTOCOLS)


def _is_numbers(value: Any) -> bool:
    """Whether it is a list or tuple that NumPy would make an array of."""
    if not isinstance(value, list | tuple):
        return False
    return all(isinstance(k, int | float) or _is_array(k) or _is_numbers(k) for k in value)


def is_numeric(value: Any) -> bool:
    """Whether it is an array, a number or a list of those, or a tracer."""
    if is_tracer(value) or type(value) in (int, float):
        return True
    return _is_array(value) or (type(value) is list and _is_numbers(value))


def _is_nested(value: Any, parameter: inspect.Parameter) -> bool:
    """Whether an argument may be something other than an array, a number or an option."""
    if type(value) in _PLAIN or is_option(value) or _is_array(value):
        is_optional = parameter.kind == parameter.KEYWORD_ONLY and parameter.default is None
        return is_optional and _is_array(value) and bool(getattr(value, "ndim", 1))
    if type(value) is list and parameter.kind == parameter.KEYWORD_ONLY:
        return type(parameter.default) not in (int, float)
    if items_of(value) is not None or callable(value):
        return True
    if isinstance(value, Mapping | slice | enum.Enum):
        return not isinstance(value, int | float)
    return hasattr(value, "__dict__") and not any(hasattr(value, k) for k in ("__len__", "real"))


def _with_nest(function: Any, structure: Any, order: Any, /, *arrays: Any, **numbers: Any) -> Any:
    """The formula of a flat op. `order` says whether each leaf is an array or a number."""
    sources = iter(numbers.values()), iter(arrays)
    given = structure.filled(next(sources[is_array]) for is_array in order)
    bound = inspect.BoundArguments(inspect.signature(function), given)
    return interception.routed(function)(*bound.args, **bound.kwargs)


class NestedCalls:
    """The flat ops of one formula. `around` makes an op like the user's from a function."""

    def __init__(self, formula: Formula, around: Callable[[Any], Any]) -> None:
        self._formula, self._around = formula, around
        self._ops: dict[object, Any] = {}
        #: For calls with lists or tuples of numbers: whether those are taken for arrays.
        self._as_arrays: dict[object, bool] = {}
        self._has_nested_default = any(
            _is_nested(each.default, each)
            for each in formula.parameters
            if each.default is not each.empty
        )

    def flat_call(self, args: Args, kwargs: Kwargs, infer: Any) -> FlatCall | None:
        """The FlatCall for a call, or None if the op itself serves it.

        `infer` gives an op's Runner on the host.
        """
        formula = self._formula
        own = {name: each for name, each in kwargs.items() if name not in _OURS}
        parameters = formula.signature.parameters
        fits = len(args) <= formula.positional and own.keys() <= parameters.keys()
        given = dict(zip(parameters, args, strict=False)) | own
        if self._has_nested_default:
            given = {
                k: v.default for k, v in parameters.items() if v.default is not v.empty
            } | given
        nests = [v for k, v in given.items() if _is_nested(v, parameters[k])] if fits else [None]
        if not nests:
            return None
        try:
            bound = formula.declared.bind(*args, **own)
        except TypeError:
            return None  # the op explains it
        ours = {name: kwargs[name] for name in _OURS if name in kwargs}
        if (out := bound.arguments.pop("out", None)) is not None:
            ours["out"] = out
        call = self._flattened(dict(bound.arguments), ours)
        if call and all(map(_is_numbers, nests)):
            key = call.op, *(str(getattr(each, "dtype", "")) for each in call.args)
            if key not in self._as_arrays:
                self._as_arrays[key] = _are_arrays(nests, infer(None), args, own, infer, call)
            return None if self._as_arrays[key] else call
        return call

    def as_given(self, named: dict[str, Any]) -> FlatCall | None:
        """The FlatCall for an argument of each parameter, where no list counts as an array."""
        parameters = self._formula.signature.parameters
        is_nested = any(_is_nested(each, parameters[name]) for name, each in named.items())
        return self._flattened(named, {}) if is_nested else None

    def _flattened(self, given: dict[str, Any], ours: Kwargs) -> FlatCall | None:
        leaves: list[Any] = []
        room = iter(range(MAX_SCALARS))

        def is_leaf(value: Any) -> bool:
            return next(room, None) is not None if type(value) in (int, float) else _is_array(value)

        structure = flattened(given, is_leaf, leaves)
        order = tuple([type(each) not in (int, float) for each in leaves])
        if not any(order):
            return None
        if (found := self._ops.get((structure, order))) is None:
            if len(self._ops) >= _MOST_OPS:
                self._ops.clear()
                self._as_arrays.clear()
            found = self._ops[structure, order] = self._flat_op(structure, order)
        op, names = found
        pairs = list(zip(leaves, order, strict=True))
        numbers = dict(zip(names, (each for each, is_array in pairs if not is_array), strict=True))

        def renested(values: Any) -> Any:
            own = iter(values)
            return structure.filled(next(own) if is_array else None for is_array in order)

        return FlatCall(op, tuple(k for k, is_array in pairs if is_array), numbers | ours, renested)

    def _flat_op(self, structure: Any, order: tuple[bool, ...]) -> tuple[Any, list[str]]:
        """The op, and the names of its numbers."""
        names = [f"{identifier(path)}_{k}" for k, path in enumerate(structure.paths())]
        names = [name if name.isidentifier() else f"_{name}" for name in names]
        kinds = inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.POSITIONAL_ONLY
        parameters = [inspect.Parameter(k, kinds[v]) for k, v in zip(names, order, strict=True)]
        function: Any = partial(_with_nest, self._formula.function, structure, order)
        function.__signature__ = inspect.Signature(sorted(parameters, key=lambda k: k.kind))
        numbers = [name for name, is_array in zip(names, order, strict=True) if not is_array]
        return self._around(function), numbers


def _are_arrays(
    nests: list[Any], runner: Runner, args: Args, kwargs: Kwargs, infer: Any, flat: FlatCall
) -> bool:
    """Whether to convert a call's lists and tuples of numbers, as an op does with any array.

    The alternative is the plain function's own reading, in which they stay what they are.
    """
    try:
        return not runner.trace_of(args, kwargs).questioned  # type: ignore[attr-defined]
    except NeedsShapes:
        pass
    except RegistryError:
        return False
    found = []
    numbers = {name: each for name, each in flat.kwargs.items() if name not in _OURS}
    for each, call in ((runner, (args, kwargs)), (infer(flat.op), (flat.args, numbers))):
        try:
            found.append(each.infer(*call).types)
        except RegistryError as error:
            if each is not runner and isinstance(error.__cause__, TraceError):
                return False  # the function itself may well take them, and it alone can tell how
            found.append(None)
    are_lists = all(type(each) is list for each in nests)
    return found[0] is not None and (found[1] is None or (are_lists and found[0] == found[1]))
