"""Pickles an op: by name if another process can import it, and otherwise whole."""

import importlib
import pickle
import sys
from functools import lru_cache, reduce
from typing import Any

from registry.core import forks
from registry.core.errors import SignatureError
from registry.dispatch import table
from registry.dispatch.op import Op, dispatcher_of, formula_of, user_transform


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
        own = formula_of(op)
        remake = user_transform, (own.function, own.name, own.dtypes, own.variants)
    try:
        return _rebuilt, (cloudpickle.dumps(remake),)
    except (pickle.PicklingError, TypeError) as error:
        raise SignatureError(
            f"{op.name} reads something that cannot be pickled: {error}"
        ) from error


def _imported(module: str, name: str) -> Any:
    return reduce(getattr, name.split("."), importlib.import_module(module))


@lru_cache(maxsize=64)
def _rebuilt(payload: bytes) -> Op:
    """Unpickle a whole op. A worker gets the same one with each task, and should trace it once."""
    make, args = pickle.loads(payload)
    op: Op = make(*args)
    table.adopt(op)
    return op
