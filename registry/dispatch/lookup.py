"""Kernel, and `lookup`, which finds one by key. A miss says what missed, and what there is."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from registry.backends import loader
from registry.backends.interface import backend_for, toolchain_for
from registry.codegen.spec import Spec
from registry.core import forks
from registry.core.dtypes import AnyDType, DType, as_dtype
from registry.core.errors import DTypeError, MissError, RangeError
from registry.core.keys import Isa, Key, Layout, Place
from registry.dispatch import table
from registry.dispatch.definition import Definition
from registry.dispatch.op import Op, dispatcher_of
from registry.dispatch.runner import Args, Kwargs, Runner
from registry.tensor.site import BoundCall, result_of


class _FollowingCall:
    """A bound call that is bound again, to the same arrays, when its kernel's engine changes."""

    def __init__(
        self, current: Callable[[], Runner], engine: Runner, call: Any, args: Args, kwargs: Kwargs
    ) -> None:
        self._current, self._engine, self._call = current, engine, call
        self._args, self._kwargs = args, {**kwargs, "out": result_of(call)}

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
        self._op, self._kept = op, dispatcher_of(dispatcher_of(op).with_names_kept())
        self._watches = self._kept.closure is not None
        self._make_engine()
        self.__signature__: inspect.Signature = op.__signature__

    def _make_engine(self) -> None:
        key, definition = self.key, self._kept.definition
        engine = self._kept.make_runner(key.place, key.isa, key.dtype)
        engine.require_layout(key.layout)
        self._engine, self._definition = engine, definition

    def _current_engine(self) -> Runner:
        """The engine, made anew after a change inside an outer value that the formula reads."""
        if self._kept.current() is not self._definition:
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
        if in_place := self._kept.in_place:
            return in_place.call(self._call, *args, **kwargs)
        engine = self._current_engine() if self._watches else self._engine
        result = engine.call(args, kwargs)
        return engine.restructured(result, args, kwargs) if type(result) is tuple else result

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._current_engine().call(args, kwargs)

    def bind(self, /, *args: Any, **kwargs: Any) -> BoundCall:
        """Check the arguments once, and return a call that neither checks nor allocates."""
        if in_place := self._kept.in_place:
            return in_place.bind(self._bind, *args, **kwargs)
        return self._bind(*args, **kwargs)

    def _bind(self, /, *args: Any, **kwargs: Any) -> BoundCall:
        engine = self._current_engine()
        call = engine.bind(args, kwargs)
        if self._kept.closure and self._kept.closure.can_go_stale:
            return _FollowingCall(self._current_engine, engine, call, args, kwargs)
        return call

    def __reduce__(self) -> Any:
        """Pickle the key without its ISA, which the process that loads it chooses."""
        return lookup, (self._op, self.key.place, self.key.dtype, self.key.layout)

    def __repr__(self) -> str:
        return f"<Kernel {self.key}>"


def lookup(
    name: str | Op,
    place: Place | str = Place.cpu,
    dtype: AnyDType = DType.float32,
    layout: Layout | str = Layout.plain,
    isa: Isa | str | None = None,
) -> Kernel:
    """The kernel for a key, compiled now if it is neither prebuilt nor cached.

    `isa=None` is the best that the CPU has, under REGISTRY_ISA. Nothing else falls back.
    """
    op, place, dtype = table.find(name), Place(place), as_dtype(dtype)
    layout = Layout(layout)
    isa = backend_for(place).choose_isa(None if isa is None else Isa(isa))
    definition, known = dispatcher_of(op).current(), dispatcher_of(op).kernels
    if (key := (place, dtype, layout, isa)) not in known:
        known[key] = Kernel(op, spec_for(definition, place, dtype, isa).for_layout(layout))
    kernel: Kernel = known[key]
    return kernel


def kernels(name: str | Op) -> list[Key]:
    """The keys that `lookup` can serve on this machine. Nothing is compiled to find out."""
    definition = dispatcher_of(table.find(name)).current()
    targets = [(place, isa) for place in definition.places for isa in backend_for(place).isas()]
    dtypes = served_dtypes(definition)
    specs = [spec_for(definition, place, dtype, isa) for place, isa in targets for dtype in dtypes]
    available = list(filter(loader.is_available, specs))
    return [spec.for_layout(layout).key for layout in Layout for spec in available]


def spec_for(definition: Definition, place: Place, dtype: DType, isa: Isa | None) -> Spec:
    reason = ""
    if dtype in definition.dtypes:
        try:
            if spec := next(definition.specs(dtype, place, isa), None):
                return spec
            raise MissError(f"{definition.name} has reductions or indexing, so no {place} kernel")
        except (DTypeError, RangeError) as error:
            reason = f"\n{error}"
            if not definition.builtin and len(definition.traits.arrays) > 1:
                reason += (
                    "\nIf an array has a dtype of its own, as a mask does, give it in `variants`"
                )
    others = ", ".join(served_dtypes(definition)) or "none when all its inputs share one"
    raise MissError(f"{definition.name} has no kernel for dtype {dtype}; it has {others}{reason}")


def served_dtypes(definition: Definition, wanted: Sequence[DType] = ()) -> list[DType]:
    """Those of the wanted dtypes, or else of the op's usual ones, for which it has a kernel."""

    def traces(dtype: DType) -> bool:
        try:
            place = definition.places[0]
            isa = backend_for(place).isas()[0]
            return bool(next(definition.specs(dtype, place, isa)))
        except (DTypeError, RangeError):
            return False

    chosen = [each for each in definition.dtypes if each in (wanted or definition.usual_dtypes)]
    return list(filter(traces, chosen))
