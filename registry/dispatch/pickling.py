"""An op travels by name if another process can import it, and otherwise whole."""

import importlib
import pickle
import sys
from functools import lru_cache, reduce
from typing import Any

from registry.core.errors import SignatureError
from registry.dispatch import table
from registry.dispatch.op import Op


def import_path(op: Op) -> tuple[str, str] | None:
    """The module and the name in it that give this very op."""
    module = sys.modules.get(op.__module__)
    if op.__module__ in ("__main__", "__mp_main__") or not getattr(module, "__spec__", None):
        return None
    found: Any = reduce(
        lambda holder, name: getattr(holder, name, None), op.__qualname__.split("."), module
    )
    return (op.__module__, op.__qualname__) if found is op else None


def reduced(op: Op) -> tuple[Any, ...]:
    if op._definition.builtin:
        return _imported, ("registry.ops", op.name)
    if path := import_path(op):
        return _imported, path
    import cloudpickle

    try:
        return _rebuilt, (cloudpickle.dumps(op._remade()),)
    except (pickle.PicklingError, TypeError) as error:
        raise SignatureError(
            f"{op.name} reads something that cannot be pickled: {error}"
        ) from error


def _imported(module: str, name: str) -> Any:
    return reduce(getattr, name.split("."), importlib.import_module(module))


@lru_cache(maxsize=64)
def _rebuilt(payload: bytes) -> Op:
    """A worker gets the same op with each task, and should trace it once."""
    make, args = pickle.loads(payload)
    op: Op = make(*args)
    table.adopt(op)
    return op
