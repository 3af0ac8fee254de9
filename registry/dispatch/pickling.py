"""Pickles an op: by name if another process can import it, and otherwise whole."""

import importlib
import inspect
import io
import pickle
import sys
from functools import lru_cache, reduce
from typing import Any

from registry.core import forks
from registry.core.errors import SignatureError
from registry.dispatch import table
from registry.dispatch.op import Op, dispatcher_of, formula_of, user_transform

_MOVED = {
    "registry.codegen.closure": "registry.formula.outer.closure",
    "registry.codegen.formula": "registry.formula.formula",
    "registry.dispatch.kernel": "registry.dispatch.lookup",
}


def import_path(op: Op) -> tuple[str, str] | None:
    """The module and the name in it that give this very op."""
    module = sys.modules.get(op.__module__)
    if op.__module__ in ("__main__", "__mp_main__") or not getattr(module, "__spec__", None):
        return None
    found: Any = reduce(
        lambda holder, name: getattr(holder, name, None), op.__qualname__.split("."), module
    )
    return (op.__module__, op.__qualname__) if found is op else None


@forks.postponed()
def reduced(op: Op) -> tuple[Any, ...]:
    """A function and its arguments, which give this op in another process."""
    dispatcher = dispatcher_of(op)
    if dispatcher.forward:
        return getattr, (dispatcher.forward, "grad")
    if dispatcher.definition.builtin:
        return _imported, ("registry.ops", op.name)
    if path := import_path(op):
        return _imported, path
    import cloudpickle

    if (remake := dispatcher.remake) is None:
        remake = user_transform, (formula_of(op).function, *dispatcher.declared())
    try:
        return _rebuilt, (cloudpickle.dumps(remake),)
    except (pickle.PicklingError, TypeError) as error:
        raise SignatureError(
            f"{op.name} reads something that cannot be pickled: {error}"
        ) from error


def _imported(module: str, name: str) -> Any:
    return reduce(getattr, name.split("."), importlib.import_module(module))


class _Unpickler(pickle.Unpickler):
    """Finds the classes that release 0.1.0 had in other modules."""

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(_MOVED.get(module, module), name)


@lru_cache(maxsize=64)
def _rebuilt(payload: bytes) -> Op:
    """Unpickle a whole op. A worker gets the same one with each task, and should trace it once."""
    make, args = _Unpickler(io.BytesIO(payload)).load()
    if inspect.ismethod(make):  # release 0.1.0 stored the code of its own constructor
        make = user_transform
    op: Op = make(*args)
    table.adopt(op)
    return op
