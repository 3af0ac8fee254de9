"""An op whose outer values will not change, and the keys by which a torch op is told of one.

A key is a digest of what the op computes, so a captured program never runs another formula. An
eager call uses a token instead, which costs nothing to make.
"""

import uuid
import weakref
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch._C import _len_torch_dispatch_stack
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import _disable_current_modes

from registry.core.cached import cached_property
from registry.core.errors import MissError, RegistryError
from registry.dispatch.identity import deferred_digest
from registry.dispatch.op import Op
from registry.formula.expression import digest, identifier

#: By digest, the snapshots that programs were captured with. torch does not say when one is gone.
_kept: dict[str, "Snapshot"] = {}
#: By token, the snapshots that an eager call or its backward pass still holds.
_in_use: "weakref.WeakValueDictionary[str, Snapshot]" = weakref.WeakValueDictionary()
#: For each op that follows outer values, a function that gives its present snapshot.
followers: dict[str, list[Callable[[], "Snapshot"]]] = {}


def outside_capture() -> Any:
    """A context in which an outer tensor has its real values, though torch may be faking them."""
    is_capturing = _len_torch_dispatch_stack() or get_proxy_mode() is not None
    return _disable_current_modes() if is_capturing else nullcontext()


def label_of(op: Op) -> str:
    """An op's name in torch. It leaves out the module, since a script may be imported as well."""
    return identifier(op.name.rpartition(".")[2])


class Snapshot:
    """An op with its outer values fixed, and all that has been prepared for its calls.

    `backward` is the exported op that gives its gradients, if they are not to be derived. `general`
    is the torch op that takes any call of it, and any derivative.
    """

    def __init__(self, op: Op, backward: Any, general: Any) -> None:
        self.op, self.backward, self.general, self.label = op, backward, general, label_of(op)
        #: The Operators that have been made of it, by their form's text and their steps.
        self.operators: dict[Any, Any] = {}
        #: The functions that serve its eager calls, by their signatures.
        self.warm: dict[Any, Callable[..., Any]] = {}
        #: The ops that have been derived from it, which forms share.
        self.derived: dict[Any, Op] = {}
        self._digest, self._token = deferred_digest(op), uuid.uuid4().hex
        _in_use[self._token] = self

    @cached_property
    def digest(self) -> str:
        with outside_capture():
            own = self._digest()
        return own if self.backward is None else digest(own, self.backward.first.digest)

    def kept(self) -> str:
        """Keep the snapshot while the process lives, and return the digest that finds it."""
        _kept.setdefault(self.digest, self)
        return self.digest

    def key(self, is_recorded: bool = False) -> str:
        """The text that a call names this snapshot by. If torch records the call, it is kept."""
        if is_recorded or torch.jit.is_tracing() or get_proxy_mode() is not None:
            return self.kept()
        return self._token


def snapshot_for(key: str, label: str) -> Snapshot:
    """The snapshot that a key names, among those of the ops with this label."""
    if found := _in_use.get(key) or _kept.get(key):
        return found
    for present in followers.get(label, ()):  # Dynamo is capturing it, or it was saved elsewhere
        with suppress(RegistryError):  # that is for its own callers to hear
            if (found := present()).digest == key:
                return _kept.setdefault(key, found)
    raise MissError(
        f"this program was captured when {label} had another formula or other outer values; "
        "restore them, or capture the program again"
    )
