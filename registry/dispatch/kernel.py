"""One key's compiled code."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from registry.backends import loader
from registry.backends.interface import toolchain_for
from registry.codegen.spec import Spec
from registry.core import forks
from registry.core.keys import Key
from registry.dispatch.op import Op
from registry.dispatch.runner import Args, Kwargs, Runner
from registry.tensor.site import BoundCall


class _FollowingCall:
    """A bound call that is bound again, to the same arrays, when its kernel's engine changes."""

    def __init__(
        self, current: Callable[[], Runner], engine: Runner, call: Any, args: Args, kwargs: Kwargs
    ) -> None:
        self._current, self._engine, self._call = current, engine, call
        self._args, self._kwargs = args, {**kwargs, "out": call._result}

    @property
    def symbol(self) -> str:
        return str(self._call.symbol)

    def __call__(self) -> Any:
        if (engine := self._current()) is not self._engine:
            self._call, self._engine = engine.bind(self._args, self._kwargs), engine
        return self._call()


class Kernel:
    """What `lookup` returns. It takes its op's arguments, and refuses those of another key.

    `symbol`, `source` and `library` describe the code for default options and inputs of the key's
    dtype. Other options, or inputs that only promote to that dtype, run a sibling of it; a bound
    call's `symbol` names the one that it runs.
    """

    def __init__(self, op: Op, spec: Spec) -> None:
        self._spec, self._library = spec, loader.load(spec).library
        self._op, self._kept = op, op._with_names_kept()
        self._watches = not self._kept._is_settled()
        self._make_engine()
        self.__signature__: inspect.Signature = op.__signature__

    def _make_engine(self) -> None:
        key, definition = self.key, self._kept._definition
        engine = self._kept._make_engine(key.place, key.isa, key.dtype)
        engine.require_layout(key.layout)
        self._engine, self._definition = engine, definition

    def _current_engine(self) -> Runner:
        """A new one after a change inside an outer array or object that the formula has read."""
        if self._kept._current() is not self._definition:
            self._make_engine()
        return self._engine

    @property
    def key(self) -> Key:
        return self._spec.key

    @property
    def symbol(self) -> str:
        """The name that the library exports."""
        return self._spec.symbol

    @property
    @forks.postponed()
    def source(self) -> str:
        """The generated C or CUDA."""
        return toolchain_for(self.key.place).render(self._spec)

    @property
    def library(self) -> Path:
        return self._library

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self._current_engine() if self._watches else self._engine).call(args, kwargs)

    def bind(self, /, *args: Any, **kwargs: Any) -> BoundCall:
        """Check the arguments once, and return a call that neither checks nor allocates."""
        engine = self._current_engine()
        call = engine.bind(args, kwargs)
        if self._kept._can_go_stale():
            return _FollowingCall(self._current_engine, engine, call, args, kwargs)
        return call

    def __reduce__(self) -> Any:
        """The process that loads it chooses the ISA."""
        from registry.dispatch.lookup import lookup

        return lookup, (self._op, self.key.place, self.key.dtype, self.key.layout)

    def __repr__(self) -> str:
        return f"<Kernel {self.key}>"
