"""A digest of what an op computes, which is the same in every process.

It covers the code and the values that the formula reaches, rather than traces, since a trace shows
only the branch that one set of options takes. Two formulas that compute the same may still differ.
"""

import copy
import enum
import io
import pickle
import types
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from registry.core.errors import RegistryError
from registry.dispatch.custom import UserTemplate
from registry.dispatch.definition import FormulaDefinition
from registry.dispatch.op import Op, dispatcher_of, formula_of
from registry.formula.expression import digest
from registry.formula.independence import arithmetic_of
from registry.formula.outer import outer_values
from registry.formula.outer.closure import Closure
from registry.formula.outer.holders import Holder
from registry.formula.recorder.trace import Trace

#: All of a code object but its name and where it was written.
_CODE = """
    co_code co_consts co_names co_varnames co_freevars co_cellvars co_exceptiontable
    co_argcount co_posonlyargcount co_kwonlyargcount
""".split()
#: With an `id`, it stands for a value that cannot be read, which no other process may then match.
_THIS_PROCESS = uuid.uuid4().hex


def deferred_digest(op: Op) -> Callable[[], str]:
    """A function that gives the digest of a frozen op as it is now, before traces add to a memo."""
    dispatcher = dispatcher_of(op)
    if dispatcher.forward:
        forward = deferred_digest(dispatcher.forward)
        return lambda: digest("the gradient of", forward())
    if dispatcher.remake:
        return partial(_of_template, *dispatcher.remake[1])
    if not op.__traced__():
        return partial(digest, op.name)
    definition = formula_of(op)
    closure = copy.copy(definition.formula.closure)
    assert closure is not None

    def identify() -> str:
        reached = _Walk(closure.holders).digest_of(closure.function)
        # A trace shows what came out of a library, such as `os.getenv`, where no walk goes.
        trace = None if closure.volatile else usual_trace(definition)
        traced = [trace.origin, *map(_of_array, trace.captured)] if trace else []
        if not (trace or closure.volatile):
            with suppress(RegistryError, StopIteration):
                sample = next(definition.samples(min(definition.dtypes, key=_rank)))
                traced = [repr(arithmetic_of(sample.trace))]
        return digest(reached, *sorted(definition.dtypes), *traced)

    return identify


def _of_template(template: UserTemplate) -> str:
    rule = template.rule
    parts = [template.reference, [*rule.inputs.items()], [*rule.written.items()]]

    def reach() -> Any:
        return parts

    texts = [each.text for files in template.files.values() for each in files]
    types = repr([*template.dtypes, *template.fixed.items()])
    return digest(_Walk(Closure(reach).holders).digest_of(parts), types, *texts)


def usual_trace(definition: FormulaDefinition) -> Trace | None:
    """The trace for default options, in float32 if that is served. None if it is refused."""
    with suppress(RegistryError):
        return definition.formula.trace(next(definition.calls(min(definition.dtypes, key=_rank))))
    return None


def _rank(dtype: str) -> tuple[bool, bool, str]:
    return dtype != "float32", "float" not in dtype, dtype


def _of_array(value: Any) -> str:
    array = np.asarray(value)
    mask = np.ma.getmaskarray(value).tobytes() if hasattr(value, "_mask") else b""
    return digest(type(value).__name__, repr((array.dtype, array.shape)), array.tobytes(), mask)


class _Walk:
    """Digests a value and all that it leads to, in an order that no hash seed affects."""

    def __init__(self, holders: Mapping[int, Holder], seen: Mapping[int, int] | None = None):
        self._holders, self._seen = holders, dict(seen or {})

    def digest_of(self, value: Any) -> str:
        holder = self._holders.get(id(value))
        if holder or type(value) is object or _is_made_by_a_library(value):
            if id(value) in self._seen:
                return f"the same as {self._seen[id(value)]}"
            self._seen[id(value)] = len(self._seen)
        return digest(*self._held_by(holder) if holder else self._contents(value))

    def _held_by(self, holder: Holder) -> list[str]:
        value, parts = holder.value, holder.parts
        if isinstance(value, types.ModuleType) and outer_values.is_library_module(value.__name__):
            return [value.__name__]
        found = [self.digest_of(_beside_its_parts(value))]
        if isinstance(value, set | frozenset):
            return found + self._unordered(parts.values())
        for key in sorted(parts, key=_spelled):
            found += _spelled(key), self.digest_of(parts[key])
        return found

    def _unordered(self, items: Any) -> list[str]:
        return sorted(_Walk(self._holders, self._seen).digest_of(each) for each in items)

    def _contents(self, value: Any) -> list[str | bytes]:
        """The parts to digest of a constant, an array, or what a closure cannot look into."""
        kind = type(value).__name__
        if outer_values.is_array(value):
            return [_of_array(value)]
        if type(value) in (tuple, list):
            return [kind, *map(self.digest_of, value)]
        if type(value) is frozenset:
            return [kind, *self._unordered(value)]
        if isinstance(value, types.CodeType):
            return [self.digest_of(getattr(value, name)) for name in _CODE]
        if _is_made_by_a_library(value):
            cells = map(outer_values.cell_contents, value.__closure__ or ())
            return [value.__code__.co_qualname, *map(self.digest_of, [value.__defaults__, *cells])]
        if isinstance(value, enum.Enum):
            return [kind, value.name, self.digest_of(value.value)]
        if isinstance(value, Op):
            return [kind, value.name]
        if kind in ("lock", "RLock"):
            return [kind]
        try:
            _Pickler(file := io.BytesIO()).dump(value)
        except Exception:  # a class can raise anything from its `__reduce__`
            return [_THIS_PROCESS, str(id(value))]
        return [file.getvalue()]


class _Pickler(pickle.Pickler):
    """A pickler whose output depends on values alone, not on their addresses or sharing."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=4)
        self.fast = True

    def persistent_id(self, value: Any) -> Any:
        if hasattr(type(value), "detach") and hasattr(type(value), "__dlpack__"):  # torch's tensor
            return str(value.dtype), tuple(value.shape), value.tolist()
        return None


def _is_made_by_a_library(value: Any) -> bool:
    """Whether it is a function with no name to pickle it by, such as a named tuple's method."""
    is_local = isinstance(value, types.FunctionType) and "<locals>" in value.__code__.co_qualname
    return is_local and outer_values.is_constant(value)


def _spelled(key: Any) -> str:
    """The key of a holder's part as text, with a name in the place of any class in it."""
    words = key if type(key) is tuple else (key,)
    return repr([each.__name__ if isinstance(each, type) else each for each in words])


def _beside_its_parts(value: Any) -> list[Any]:
    """What decides how a holder acts, though it cannot change and so is not one of its parts."""
    if isinstance(value, types.FunctionType):
        return [value.__code__]
    if isinstance(value, partial):
        return ["partial", *value.keywords]
    if isinstance(value, types.BuiltinMethodType):
        return [value.__name__]
    cls = value if isinstance(value, type) else type(value)
    return [
        [each.__name__ for each in cls.__mro__],
        list(vars(cls).get("_field_defaults", {}).items()),
        vars(cls).get("_fields"),
        value.default_factory if isinstance(value, defaultdict) else None,
    ]
