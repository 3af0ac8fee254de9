"""Op, the object that users call, and its Dispatcher, which takes each call to a kernel."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Self, overload

from registry.backends.interface import backend_for
from registry.backends.native import native
from registry.core import forks
from registry.core.cached import cached_property
from registry.core.dtypes import DType
from registry.core.errors import SignatureError, TraceError
from registry.core.keys import Isa, Place
from registry.dispatch import arguments, lazy
from registry.dispatch.definition import Definition, FormulaDefinition
from registry.dispatch.engine import Engine
from registry.dispatch.gradient import GradientDefinition, GradientRunner
from registry.dispatch.in_place import InPlace
from registry.dispatch.nested import FlatCall, NestedCalls, is_numeric
from registry.dispatch.runner import Args, Kwargs, Runner
from registry.dispatch.traits import ELEMENTWISE, ON_WHOLE_ARRAYS, Traits
from registry.formula.formula import Formula
from registry.formula.mutation import Mutation
from registry.formula.outer.closure import Closure
from registry.formula.rules.functions import as_arguments
from registry.formula.tracing.tracer_state import is_traced_array, is_tracer, transcript_of
from registry.tensor.device_site import locate

P = ParamSpec("P")
#: From a definition, a place, an ISA, and the only dtype to accept or None.
RunnerType = Callable[[Any, Place, Isa | None, DType | None], Runner]

_ALWAYS = [
    inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
    for name in ("out", "stream")
]


class Op:
    """An operator with a kernel for each key."""

    # Each op has a __call__ of its own, so that a warm one can be native and cost no Python frame.
    __slots__ = ("__call__", "__dict__", "__weakref__")
    #: The user's formula, or the reference of a user's template op.
    __wrapped__: Callable[..., Any]

    def __init__(self, dispatcher: "Dispatcher") -> None:
        self._dispatcher, definition = dispatcher, dispatcher.definition
        dispatcher.op = self
        dispatcher.enter_by(dispatcher.call)
        function = definition.function
        self.__name__ = getattr(function, "__name__", definition.name)
        self.__qualname__ = getattr(function, "__qualname__", self.__name__)
        self.__module__ = getattr(function, "__module__", __name__)
        self.__doc__ = function.__doc__
        own = [each.replace(annotation=each.empty) for each in definition.parameters]
        self.__signature__ = inspect.Signature(own + _ALWAYS)

    if TYPE_CHECKING:

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    @property
    def name(self) -> str:
        """The name that `lookup` finds this op by."""
        return definition_of(self).name

    def __repr__(self) -> str:
        return f"<op {self.name}{self.__signature__}>"

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        return self  # `help` shows the signature of anything that looks like a method

    def __traced__(self) -> tuple[Callable[..., Any], Callable[..., Any]] | None:
        """The user's function that a calling formula traces, and how to make an op of its copy."""
        return None


class Transform(Op, Generic[P]):
    """A NumPy formula as fused kernels. `__wrapped__` is the formula itself."""

    def __init__(self, definition: FormulaDefinition) -> None:
        super().__init__(Dispatcher(definition, Engine, definition.formula.closure))
        self.__wrapped__ = definition.function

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
    def grad(self) -> Op:
        """An op from the arrays, a `dout` for each result and the scalars to the gradients."""
        if traits_of(self).mutates:
            raise SignatureError(f"{self.name} writes to its arguments, so it has no gradient")
        op = Op(_GradientDispatcher(self))
        op.__name__ = op.__qualname__ = f"{self.__name__}_grad"
        op.__module__ = self.__module__
        op.__doc__ = (
            f"The gradient of {self.name} for each array, in its shape and dtype; "
            "None for one that holds no floats."
        )
        return op

    def __traced__(self) -> tuple[Callable[..., Any], Callable[..., Any]] | None:
        formula = self._dispatcher.definition.formula
        return None if formula.closure is None else (formula.function, self._dispatcher.around)


def user_transform(
    function: Any, name: str, dtypes: tuple[DType, ...], variants: Any, mutates: Sequence[str] = ()
) -> Transform[...]:
    """Make a transform that follows its function's outer values, without registering it."""
    formula = Formula(function, closure=Closure(function))
    if mutates:
        formula.mutation = Mutation(mutates, list(formula.signature.parameters))
    traits = ELEMENTWISE._replace(mutates=tuple(mutates))
    return Transform(FormulaDefinition(name, dtypes, formula, variants=variants, traits=traits))


class Dispatcher:
    """An op's private side: its definition, a runner for each place, and its kernels.

    The `closure` of a user's formula watches its outer values. When one changes, so do the rest.
    """

    op: Op
    #: The op that this one is the `.grad` of, if any.
    forward: Transform[...] | None = None
    #: For a user's template op: a function and its arguments that make the op in another process.
    remake: tuple[Any, ...] | None = None

    def __init__(
        self, definition: Definition, runner_type: RunnerType, closure: Closure | None = None
    ) -> None:
        self._runner_type, self._closure = runner_type, closure or None
        self._define(definition)
        #: For an op with `mutates`: what turns a user's call into one that a runner can serve.
        self.in_place: InPlace | None = None
        if definition.traits.mutates:
            self.in_place = InPlace(self.definition, self._tracing_runner)
        #: The last result of `frozen`, the definition behind it, and whether an array has changed.
        self._snapshot: tuple[Op, Definition, Callable[[], bool]] | None = None

    def _define(self, definition: Definition) -> None:
        self.definition: Any = definition
        self._runners: dict[Place, Runner] = {}
        self._warm_paths: tuple[Any, ...] = ()
        self._nested: NestedCalls | None = None
        #: What `lookup` has returned, by key.
        self.kernels: dict[Any, Any] = {}
        if hasattr(self, "op"):
            self.enter_by(self.call)

    def enter_by(self, function: Callable[..., Any]) -> None:
        """Make calls of the op go to this function."""
        entrance = function
        if self.in_place:
            entrance = self.in_place.entrance(function, is_warm=bool(self._warm_paths))
        object.__setattr__(self.op, "__call__", entrance)

    def _tracing_runner(self) -> Runner:
        self.current()
        return self.runner(Place.cpu)

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call through Python, until there is a runner whose warm path can take over."""
        return self._follow_and_call(args, kwargs)

    def _follow_and_call(self, args: Args, kwargs: Kwargs) -> Any:
        self.current()
        result = native().serve(self._warm_paths, args, kwargs)
        return self._general_call(args, kwargs) if result is NotImplemented else result

    def _general_call(self, args: Args, kwargs: Kwargs) -> Any:
        """Serve any call that the runner's fast path declines."""
        values = (*args, *kwargs.values())
        for each in values:
            if is_tracer(each):
                return self._call_in_formula(each, args, kwargs)
        is_formula = self.definition.traits.elementwise or isinstance(self.op, Transform)
        if is_formula and (library := lazy.library_of(values)):
            return lazy.apply(library, self, args, kwargs)
        if flat := self.flat_call(args, kwargs):
            return flat.op(*flat.args, **flat.kwargs)
        site = locate(args, kwargs)
        runner = self.runner(site.place)
        fast = runner.fast
        try:
            return runner.restructured(runner.call_at(site, args, kwargs), args, kwargs)
        finally:
            if runner.fast is not fast or runner.has_structures:
                self._enter_warm()

    def flat_call(self, args: Args, kwargs: Kwargs) -> FlatCall | None:
        """The flat op and arguments for a call that passes containers (nested.py), or None."""
        if not isinstance(self.op, Transform) or self.definition.builtin or self.in_place:
            return None
        if self._nested is None:
            self._nested = NestedCalls(self.definition.formula, self.around)
        return self._nested.flat_call(
            args, kwargs, lambda op: dispatcher_of(op or self.op).runner(Place.cpu)
        )

    def _call_in_formula(self, tracer: Any, args: Args, kwargs: Kwargs) -> Any:
        """Record a call on tracers: a built-in as one call, a user's op as those that it makes."""
        definition, transcript = self.definition, transcript_of(tracer)
        if not isinstance(self.op, Transform):
            error = TraceError(f"{definition.name} is not a transform; call it outside the formula")
            raise transcript.noted(error)
        formula = definition.formula
        values = list(arguments.match(definition.name, formula.signature, args, kwargs).values())
        if formula.closure is None:
            return transcript.call(f"registry.ops.{definition.name}", definition.inline, *values)
        # An option, a dict or the like goes in as it is.
        own = {k: x for k, x in enumerate(values[: formula.arrays]) if is_numeric(x)}
        converted = transcript.call("arguments", as_arguments, [*own.values()])
        arrays = dict(zip(own, converted, strict=True))
        for k in formula.mutation.positions if formula.mutation else ():
            if not is_traced_array(values[k]):
                error = TraceError(f"{definition.name} cannot write to an outer value or a number")
                raise transcript.noted(error)
            arrays[k] = values[k]
        return formula.apply(formula.function, [arrays.get(k, x) for k, x in enumerate(values)])

    def runner(self, place: Place) -> Runner:
        """The runner for a place, with the best ISA."""
        runner = self._runners.get(place)
        if runner is None:
            isa = backend_for(place).choose_isa()
            runner = self._runners[place] = self.make_runner(place, isa)
            self._enter_warm()
        return runner

    def _enter_warm(self) -> None:
        """Make calls of the op try each runner's present warm path first."""
        paths = tuple([self._runners[each].entrance() for each in Place if each in self._runners])
        closure, self._warm_paths = self.closure, paths
        general = self._follow_and_call if closure else self._general_call
        self.enter_by(native().entrance(paths, general, closure.guards if closure else []))

    #: For `for_call`: the definition that it last made an op of, and that op.
    _on_whole_arrays: tuple[Definition, Op] | None = None

    def for_call(self, args: Args, kwargs: Kwargs) -> Op:
        """The op with the traits that hold for this call, which only tracing it can tell."""
        runner = self.runner(Place.cpu)
        is_unsure = self.definition.traits.elementwise and not self.definition.builtin
        if is_unsure and runner.needs_shapes(args, kwargs):
            if not self._on_whole_arrays or self._on_whole_arrays[0] is not self.definition:
                made: Op = Transform(replace(self.definition, traits=ON_WHOLE_ARRAYS))
                self._on_whole_arrays = self.definition, made
            return self._on_whole_arrays[1]
        return self.op

    def make_runner(self, place: Place, isa: Isa | None, dtype: DType | None = None) -> Runner:
        """A runner that no one else shares. With a `dtype`, it refuses all others."""
        return self._runner_type(self.definition, place, isa, dtype)

    @property
    def closure(self) -> Closure | None:
        """The outer values that the op follows. With None, its definition never changes."""
        return self._closure

    def current(self) -> Definition:
        """The definition, after following any outer values as the plain function would."""
        if self._closure is not None and self._closure.changed():
            self._follow(self.definition.function)
        return self.definition  # type: ignore[no-any-return]

    def _follow(self, function: Callable[..., Any]) -> None:
        mutation = self.definition.formula.mutation
        formula = Formula(function, closure=Closure(function), mutation=mutation)
        self._define(replace(self.definition, formula=formula))
        self._closure = formula.closure or None

    def keep_names(self) -> None:
        """From now on, read what the outer names were bound to at the last call."""
        if self._closure is not None:
            self._follow(self._closure.with_names_kept())

    def with_names_kept(self) -> Op:
        """The op with its outer names bound for good. It still sees changes inside values."""
        self.current()
        return self.around(self._closure.with_names_kept()) if self._closure else self.op

    def frozen(self) -> Op:
        """An op that keeps every outer value as it is now, for work that runs later."""
        definition = self.current()
        if (closure := self._closure) is None:
            return self.op
        if not self._snapshot or self._snapshot[1] is not definition or self._snapshot[2]():
            dispatcher_of(frozen := self.around(closure.frozen())).stop_following()
            self._snapshot = frozen, definition, closure.arrays_comparison()
        return self._snapshot[0]

    def stop_following(self) -> None:
        """Skip the checks of outer values, for a formula that alone can reach them."""
        self._closure = None

    def around(self, function: Callable[..., Any]) -> Transform[...]:
        """Make a transform that is declared as this one is, from another function."""
        return user_transform(function, *self.declared())

    def declared(self) -> tuple[Any, ...]:
        """The op's name, dtypes, variants and mutated arrays, as `user_transform` takes them."""
        own = self.definition
        return own.name, own.dtypes, own.variants, own.traits.mutates


class _GradientDispatcher(Dispatcher):
    """The Dispatcher of `op.grad`, which follows the outer values through `op`."""

    forward: Transform[...]

    def __init__(self, forward: Transform[...]) -> None:
        super().__init__(GradientDefinition.of(formula_of(forward)), GradientRunner)
        self.forward, self._followed = forward, dispatcher_of(forward)

    @property
    def closure(self) -> Closure | None:
        return self._followed.closure

    def current(self) -> Definition:
        if self._followed.current() is not self.definition.forward:
            self._define(GradientDefinition.of(self._followed.definition))
        return super().current()

    def with_names_kept(self) -> Op:
        return gradient_of(self._followed.with_names_kept())

    def frozen(self) -> Op:
        return gradient_of(self._followed.frozen())


#: Gives an op's private side.
dispatcher_of: Callable[[Op], Dispatcher] = attrgetter("_dispatcher")
#: An op's definition as of its last use. Only a user's formula can have changed since.
definition_of: Callable[[Op], Definition] = attrgetter("_dispatcher.definition")
traits_of: Callable[[Op], Traits] = attrgetter("_dispatcher.definition.traits")


def formula_of(op: Op) -> FormulaDefinition:
    """The current definition of an op that is known to be a formula."""
    definition = dispatcher_of(op).current()
    assert isinstance(definition, FormulaDefinition)
    return definition


def has_gradient(op: Op) -> bool:
    """Whether the op has a `.grad`, at least for floats."""
    return isinstance(op, Transform) and not traits_of(op).mutates


def gradient_of(op: Op) -> Op:
    """The op that gives this one's gradients. It must be a transform, or declare one."""
    return traits_of(op).gradient or op.grad  # type: ignore[attr-defined]
