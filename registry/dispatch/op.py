"""An op: a name, a signature and a definition. Calling it picks a kernel from the arguments."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Generic, ParamSpec, Self, overload

from registry.codegen.closure import Closure
from registry.codegen.formula import Formula
from registry.codegen.functions import as_value
from registry.codegen.operands import Operand, Value
from registry.core.errors import TraceError
from registry.core.keys import Place
from registry.dispatch import arguments
from registry.dispatch.definition import Definition
from registry.dispatch.engine import BoundCall, Engine, run_first
from registry.runtime.cpu import usable_isas

P = ParamSpec("P")
#: Runs an op's formula on some inputs, into some outputs.
Launch = Callable[[tuple[Any, ...], Any], Any]

_ALWAYS = [
    inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
    for name in ("out", "stream")
]


def _decline(_args: Any, _kwargs: Any) -> Any:
    return NotImplemented


class Op:
    """An operator with a kernel for each key."""

    def __init__(self, definition: Definition, source: Any, parameters: list[Any]) -> None:
        self._definition = definition
        self._engine: Engine | None = None
        self._fast: Callable[[Any, Any], Any] = _decline
        self._kernels: dict[Any, Any] = {}
        self.__name__ = getattr(source, "__name__", definition.name)
        self.__qualname__ = getattr(source, "__qualname__", self.__name__)
        self.__module__ = getattr(source, "__module__", __name__)
        self.__doc__ = source.__doc__
        own = [each.replace(annotation=each.empty) for each in parameters if each.name != "out"]
        self.__signature__ = inspect.Signature(own + _ALWAYS)

    @property
    def name(self) -> str:
        """What `lookup` knows this op by."""
        return self._definition.name

    def __repr__(self) -> str:
        return f"<op {self.name}{self.__signature__}>"

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        return self  # `help` shows the signature of anything that looks like a method

    def _current(self) -> Definition:
        return self._definition

    def _default_engine(self) -> Engine:
        if self._engine is None:
            self._engine = Engine(self._definition, Place.cpu, usable_isas()[-1])
            self._fast = self._engine.fast
        return self._engine

    def _call(self, engine: Engine, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return engine.call(args, kwargs)

    def _bind(self, engine: Engine, args: tuple[Any, ...], kwargs: dict[str, Any]) -> BoundCall:
        return engine.bind(args, kwargs)  # type: ignore[no-any-return]


class Transform(Op, Generic[P]):
    """A formula applied to broadcast arrays in one pass. `__wrapped__` is the formula itself."""

    def __init__(self, definition: Definition) -> None:
        formula = definition.formula
        super().__init__(definition, formula.function, formula.parameters)
        self.__wrapped__ = formula.function
        self._watched = formula.closure or None

    @overload
    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Any: ...

    @overload
    def __call__(self, /, *args: Any, out: Any, stream: Any = None, **scalars: Any) -> Any: ...

    @overload
    def __call__(self, /, *args: Any, stream: Any, **scalars: Any) -> Any: ...

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._watched is not None:
            self._current()
        result = self._fast(args, kwargs)
        if result is not NotImplemented:
            return result
        if any(isinstance(each, Operand) for each in (*args, *kwargs.values())):
            return self._inline(args, kwargs)
        return self._default_engine().bind(args, kwargs)()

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
            self._engine, self._fast, self._kernels = None, _decline, {}
        return self._definition

    def _freeze(self) -> None:
        self._watched = None


class Arranged(Op):
    """An op whose `rule` checks shapes, lines the arrays up and launches a formula on them."""

    def __init__(self, definition: Definition, rule: Callable[..., Any]) -> None:
        super().__init__(definition, rule, list(inspect.signature(rule).parameters.values())[1:])
        self._rule = rule

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._engine or self._default_engine(), args, kwargs)

    def _arrange(self, launch: Launch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if "stream" in kwargs:
            arguments.check_stream(kwargs.pop("stream"))
        try:
            return arguments.as_given(self._rule(launch, *args, **kwargs), kwargs.get("out"))
        except TypeError:
            arguments.match(self.name, self.__signature__, args, kwargs)
            if any(isinstance(each, Operand) for each in args):
                raise TraceError(
                    f"{self.name} is not a transform; call it outside the formula"
                ) from None
            raise

    def _call(self, engine: Engine, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._arrange(lambda inputs, out: engine.call(inputs, {"out": out}), args, kwargs)

    def _bind(self, engine: Engine, args: tuple[Any, ...], kwargs: dict[str, Any]) -> BoundCall:
        calls = []

        def record(inputs: tuple[Any, ...], out: Any) -> Any:
            calls.append(engine.bind(inputs, {"out": out}))
            return calls[-1]._result

        result = self._arrange(record, args, kwargs)
        *earlier, last = calls
        run_first(last, earlier)
        last._result = result
        return last  # type: ignore[no-any-return]
