"""One key's compiled code."""

import inspect
from pathlib import Path
from typing import Any

from registry.codegen.spec import Spec
from registry.core import forks
from registry.core.keys import Key
from registry.dispatch.op import Op
from registry.runtime import loader
from registry.tensor.site import BoundCall


class Kernel:
    """What `lookup` returns. It takes its op's arguments, and refuses those of another key.

    `symbol`, `source` and `library` describe the code for default options and inputs of the key's
    dtype. Other options, or inputs that only promote to that dtype, run a sibling of it; a bound
    call's `symbol` names the one that it runs.
    """

    def __init__(self, op: Op, spec: Spec) -> None:
        self._spec, self._library = spec, loader.load(spec).library
        self._op = op
        self._engine = op._make_engine(spec.key.place, spec.key.isa, spec.key.dtype)
        self._engine.require_layout(spec.key.layout)
        self.__signature__: inspect.Signature = op.__signature__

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
        from registry.codegen.render import render

        return render(self._spec)

    @property
    def library(self) -> Path:
        return self._library

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._engine.call(args, kwargs)

    def bind(self, /, *args: Any, **kwargs: Any) -> BoundCall:
        """Check the arguments once, and return a call that neither checks nor allocates."""
        return self._engine.bind(args, kwargs)

    def __reduce__(self) -> Any:
        """The process that loads it chooses the ISA."""
        from registry.dispatch.lookup import lookup

        return lookup, (self._op, self.key.place, self.key.dtype, self.key.layout)

    def __repr__(self) -> str:
        return f"<Kernel {self.key}>"
