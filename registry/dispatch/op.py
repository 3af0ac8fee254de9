"""An op: a name, a signature and a definition. Calling it picks a kernel from the arguments."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Self, overload

from registry.backends.interface import HOST, backend_for
from registry.backends.native import native
from registry.core import forks
from registry.core.cached import cached_property
from registry.core.dtypes import DType
from registry.core.errors import TraceError
from registry.core.keys import Isa, Place
from registry.dispatch import arguments, lazy
from registry.dispatch.definition import Declared, Definition
from registry.dispatch.engine import Engine
from registry.dispatch.runner import Runner
from registry.formula.closure import Closure
from registry.formula.formula import Formula
from registry.formula.functions import as_arguments
from registry.formula.operands import Recording
from registry.formula.tracers import Tracer
from registry.tensor.device_site import locate

if TYPE_CHECKING:
    from registry.dispatch.gradient import Gradient

P = ParamSpec("P")

_ALWAYS = [
    inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
    for name in ("out", "stream")
]


def _first_tracer(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tracer]:
    """Empty, unless the call is made from a formula that is being traced."""
    return [each for each in (*args, *kwargs.values()) if issubclass(type(each), Tracer)][:1]


class Op:
    """An operator with a kernel for each key."""

    # Each op has a __call__ of its own, so that a warm one can be native and cost no Python frame.
    __slots__ = ("__call__", "__dict__", "__weakref__")

    def __init__(self, definition: Declared, source: Any, parameters: list[Any]) -> None:
        self._definition, self._parameters = definition, parameters
        self._engines: dict[Place, Runner] = {}
        self._enter_by(self._cold_call)
        self._kernels: dict[Any, Any] = {}
        self.__name__ = getattr(source, "__name__", definition.name)
        self.__qualname__ = getattr(source, "__qualname__", self.__name__)
        self.__module__ = getattr(source, "__module__", __name__)
        self.__doc__ = source.__doc__
        own = [each.replace(annotation=each.empty) for each in parameters]
        self.__signature__ = inspect.Signature(own + _ALWAYS)

    @property
    def name(self) -> str:
        """What `lookup` knows this op by."""
        return self._definition.name

    def __repr__(self) -> str:
        return f"<op {self.name}{self.__signature__}>"

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        return self  # `help` shows the signature of anything that looks like a method

    @forks.postponed()
    def __reduce__(self) -> Any:
        from registry.dispatch.pickling import reduced

        return reduced(self)

    def _remade(self) -> tuple[Any, ...]:
        """A function and its arguments, which make this op again in another process."""
        raise NotImplementedError

    def _array_names(self) -> list[str]:
        raise NotImplementedError

    def _current(self) -> Declared:
        return self._definition

    def _is_settled(self) -> bool:
        """Whether `_current` will always give the same."""
        return True

    def _can_go_stale(self) -> bool:
        """Whether what has been traced so far depends on an outer value that can change."""
        return False

    def _with_names_kept(self) -> "Op":
        """This op with its outer names bound for good. It still sees changes inside values."""
        return self

    def _frozen(self) -> "Op":
        """An op that keeps every outer value as it is now, for work that runs later."""
        return self

    def _reads(self) -> Callable[..., Any] | None:
        """The user's function that is traced, for the closure of a formula that calls this op."""
        return None

    def _around(self, function: Callable[..., Any]) -> "Op":
        """An op like this one, with a copy of that function in its place."""
        raise NotImplementedError

    def _enter_by(self, function: Callable[..., Any]) -> None:
        object.__setattr__(self, "__call__", function)

    def _cold_call(self, /, *args: Any, **kwargs: Any) -> Any:
        """Also the warm call of a formula with constants to watch."""
        self._current()
        engine = self._engines.get(HOST.place)
        result = engine.fast(args, kwargs) if engine else NotImplemented
        return self._general_call(args, kwargs) if result is NotImplemented else result

    def _general_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if tracer := _first_tracer(args, kwargs):
            error = TraceError(f"{self.name} is not a transform; call it outside the formula")
            raise tracer[0]._transcript.noted(error)
        site = locate(args, kwargs)
        return self._engine(site.place).call_at(site, args, kwargs)

    def _engine(self, place: Place) -> Runner:
        engine = self._engines.get(place)
        if engine is None:
            isa = backend_for(place).choose_isa()
            engine = self._engines[place] = self._make_engine(place, isa)
            if place == HOST.place and self._is_settled():
                self._enter_by(native().entrance(engine.fast, self._general_call))
        return engine

    def _make_engine(self, place: Place, isa: Isa | None, dtype: DType | None = None) -> Runner:
        raise NotImplementedError


class Transform(Op, Generic[P]):
    """A formula applied to broadcast arrays in one pass. `__wrapped__` is the formula itself."""

    _definition: Definition

    def __init__(self, definition: Definition) -> None:
        formula = definition.formula
        super().__init__(definition, formula.function, formula.parameters)
        self.__wrapped__ = formula.function
        self._watched = formula.closure or None
        #: The last result of `_frozen`, the definition behind it, and whether an array has changed.
        self._snapshot: tuple[Transform[P], Definition, Callable[[], bool]] | None = None

    if TYPE_CHECKING:

        @overload
        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Any: ...

        @overload
        def __call__(self, /, *args: Any, out: Any, stream: Any = None, **scalars: Any) -> Any: ...

        @overload
        def __call__(self, /, *args: Any, stream: Any, **scalars: Any) -> Any: ...

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    @cached_property
    @forks.postponed()
    def grad(self) -> "Gradient":
        """An op from the arrays, a `dout` for each result and the scalars to the gradients."""
        from registry.dispatch.gradient import Gradient

        return Gradient(self)

    def _remade(self) -> tuple[Any, ...]:
        definition = self._current()
        function = definition.formula.function
        return Transform._of, (function, self.name, definition.dtypes, definition.variants)

    @classmethod
    def _of(cls, function: Any, name: str, dtypes: tuple[DType, ...], variants: Any) -> Self:
        """Make a user's transform, without registering it."""
        formula = Formula(function, closure=Closure(function))
        return cls(Definition(name, formula, dtypes, variants=variants))

    def _array_names(self) -> list[str]:
        return [each.name for each in self._parameters[: self._definition.formula.arrays]]

    def _general_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values = (*args, *kwargs.values())
        if tracer := _first_tracer(args, kwargs):
            return self._inline_tracers(tracer[0], args, kwargs)
        if library := lazy.library_of(values):
            return lazy.apply(library, self, args, kwargs)
        return super()._general_call(args, kwargs)

    def _is_settled(self) -> bool:
        return self._watched is None

    def _make_engine(self, place: Place, isa: Isa | None, dtype: DType | None = None) -> Runner:
        return Engine(self._definition, place, isa, dtype)

    def _inline(self, recording: Recording, *values: Any) -> Any:
        """Record this op's work on operands, numbers and options, as part of a larger formula."""
        formula = self._definition.formula
        arrays = as_arguments(recording, values[: formula.arrays])
        with recording.rounding(False):
            return formula.call([*arrays, *values[formula.arrays :]])

    def _inline_tracers(self, tracer: Tracer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """To a user's formula a built-in is one call, and a user's op the calls that it makes."""
        formula, transcript = self._definition.formula, tracer._transcript
        values = list(arguments.match(self.name, formula.signature, args, kwargs).values())
        if formula.closure is None:
            return transcript.call(f"registry.ops.{self.name}", self._inline, *values)
        arrays = transcript.call("arguments", as_arguments, values[: formula.arrays])
        return formula.apply(formula.function, arrays + values[formula.arrays :])

    def _current(self) -> Definition:
        """Follow the outer values that the formula reads, as the plain function would."""
        if self._watched is not None and self._watched.changed():
            self._follow(self._definition.formula.function)
        return self._definition

    def _follow(self, function: Callable[..., Any]) -> None:
        formula = Formula(function, closure=Closure(function))
        self._definition = replace(self._definition, formula=formula)
        self._engines, self._kernels, self._watched = {}, {}, formula.closure or None

    def _can_go_stale(self) -> bool:
        return self._watched is not None and self._watched.can_go_stale

    def _reads_contents(self) -> bool:
        """Whether a trace has computed something from the elements of an outer array."""
        return self._watched is not None and self._watched.has_read_contents

    def _keep_names(self) -> None:
        """From now on, read what the outer names were bound to at the last call."""
        if self._watched is not None:
            self._follow(self._watched.with_names_kept())

    def _with_names_kept(self) -> "Transform[P]":
        self._current()
        return self._around(self._watched.with_names_kept()) if self._watched else self

    def _frozen(self) -> "Transform[P]":
        definition = self._current()
        if (closure := self._watched) is None:
            return self
        if not self._snapshot or self._snapshot[1] is not definition or self._snapshot[2]():
            frozen = self._around(closure.frozen())
            frozen._watched = None
            self._snapshot = frozen, definition, closure.arrays_comparison()
        return self._snapshot[0]

    def _reads(self) -> Callable[..., Any] | None:
        formula = self._definition.formula
        return formula.function if formula.closure is not None else None

    def _around(self, function: Callable[..., Any]) -> "Transform[P]":
        return self._of(function, self.name, self._definition.dtypes, self._definition.variants)
