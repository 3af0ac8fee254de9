"""An op: a name, a signature and a definition. Calling it picks a kernel from the arguments."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Self, overload

from registry.codegen.closure import Closure
from registry.codegen.formula import Formula
from registry.codegen.functions import as_value
from registry.codegen.operands import Operand, Value
from registry.core import forks
from registry.core.cached import cached_property
from registry.core.dtypes import DType
from registry.core.keys import Isa, Place
from registry.dispatch import arguments, lazy
from registry.dispatch.definition import Declared, Definition
from registry.dispatch.engine import Engine
from registry.dispatch.runner import Runner
from registry.runtime.cpu import usable_isas
from registry.runtime.native import native
from registry.tensor.device_site import locate

if TYPE_CHECKING:
    from registry.dispatch.gradient import Gradient

P = ParamSpec("P")

_ALWAYS = [
    inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
    for name in ("out", "stream")
]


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

    def _enter_by(self, function: Callable[..., Any]) -> None:
        object.__setattr__(self, "__call__", function)

    def _cold_call(self, /, *args: Any, **kwargs: Any) -> Any:
        """Also the warm call of a formula with constants to watch."""
        self._current()
        engine = self._engines.get(Place.cpu)
        result = engine.fast(args, kwargs) if engine else NotImplemented
        return self._general_call(args, kwargs) if result is NotImplemented else result

    def _general_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        site = locate(args, kwargs)
        return self._engine(site.place).call_at(site, args, kwargs)

    def _engine(self, place: Place) -> Runner:
        engine = self._engines.get(place)
        if engine is None:
            isa = usable_isas()[-1] if place == Place.cpu else None
            engine = self._engines[place] = self._make_engine(place, isa)
            if place == Place.cpu and self._is_settled():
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
        closure = definition.formula.closure
        function = closure.as_it_was() if closure else self.__wrapped__
        return Transform._of, (function, self.name, definition.dtypes, definition.variants)

    @classmethod
    def _of(cls, function: Any, name: str, dtypes: tuple[DType, ...], variants: Any) -> Self:
        """A user's."""
        formula = Formula(function)
        formula.closure = Closure(function)
        return cls(Definition(name, formula, dtypes, variants=variants))

    def _array_names(self) -> list[str]:
        return [each.name for each in self._parameters[: self._definition.formula.arrays]]

    def _general_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values = (*args, *kwargs.values())
        if any(isinstance(each, Operand) for each in values):
            return self._inline(args, kwargs)
        if library := lazy.library_of(values):
            return lazy.apply(library, self, args, kwargs)
        return super()._general_call(args, kwargs)

    def _is_settled(self) -> bool:
        return self._watched is None

    def _make_engine(self, place: Place, isa: Isa | None, dtype: DType | None = None) -> Runner:
        return Engine(self._definition, place, isa, dtype)

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Become part of the formula that is being traced."""
        formula = self._definition.formula
        values = list(arguments.match(self.name, formula.signature, args, kwargs).values())
        recording = next(each.recording for each in values if isinstance(each, Operand))
        arrays = [recording.operand(each) for each in values[: formula.arrays]]
        if not any(isinstance(each, Value) for each in arrays):
            arrays = [as_value(recording, each) for each in arrays]
        return formula.call(arrays + values[formula.arrays :])

    def _current(self) -> Definition:
        """Follow the names that the formula reads, as the plain function would."""
        if self._watched is not None and self._watched.changed():
            formula = Formula(self.__wrapped__)
            self._watched = formula.closure = Closure(self.__wrapped__)
            self._definition = replace(self._definition, formula=formula)
            self._engines, self._kernels = {}, {}
        return self._definition

    def _freeze(self) -> None:
        self._watched = None
