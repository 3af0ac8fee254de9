"""Calls of an op with `mutates`. Its runners are pure, and get the mutated arrays as `out`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from registry.backends.native import native
from registry.core.errors import ArgumentError, OutputTypeError
from registry.dispatch import arguments, lazy
from registry.dispatch.definition import FormulaDefinition
from registry.dispatch.runner import Args, Kwargs, Runner
from registry.formula.mutation import Mutation, Returned
from registry.formula.structures import Constant
from registry.formula.tracing.tracers import Tracer
from registry.tensor.site import BoundCall, Site


class InPlace:
    """Turns a user's call into one with the mutated arrays in `out`, and back.

    `runner` gives a Runner that can trace the formula, to learn what it returns.
    """

    def __init__(self, definition: FormulaDefinition, runner: Callable[[], Runner]) -> None:
        assert definition.formula.mutation
        self._name, self._signature = definition.name, definition.formula.signature
        self._mutation, self._runner = definition.formula.mutation, runner
        self._last = max(self._mutation.positions)
        #: By the types of array that are fit to write to, what registry/native/in_place.c needs.
        self._known: dict[type, tuple[int, Any]] = {}

    def entrance(self, pure: Callable[..., Any], is_warm: bool) -> Callable[..., Any]:
        """Wrap a pure call so that it writes in place. If `is_warm`, the wrapper is in C."""
        general, positions = partial(self.call, pure), self._mutation.positions
        return native().in_place(pure, general, positions, self._known) if is_warm else general

    def call(self, pure: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (returned := self._add_out(args, kwargs)) is None:
            return pure(*args, **kwargs)
        return returned.of(pure(*args, **kwargs))

    def bind(self, pure: Callable[..., BoundCall], /, *args: Any, **kwargs: Any) -> BoundCall:
        returned = self._add_out(args, kwargs)
        assert returned is not None
        return _Bound(pure(*args, **kwargs), returned)

    def _add_out(self, args: Args, kwargs: Kwargs) -> Returned | None:
        """Put the mutated arrays in `out`. It gives None for a call inside another formula."""
        mutation = self._mutation
        given = args if len(args) > self._last else [*self._matched(args, kwargs).values()]
        targets = [given[k] for k in mutation.positions]
        if not all(type(each) in self._known for each in targets):
            if any(issubclass(type(each), Tracer) for each in (*args, *kwargs.values())):
                return None
            self._check(targets, args, kwargs)
        returned, out = mutation.returned, kwargs.get("out")
        assert returned is not None
        own = [None] * returned.own if out is None else _own_outputs(out, returned, targets)
        kwargs["out"] = (*own, *targets)
        return returned

    def _matched(self, args: Args, kwargs: Kwargs) -> Kwargs:
        own = {name: each for name, each in kwargs.items() if name not in ("out", "stream")}
        return arguments.match(self._name, self._signature, args, own)

    def _check(self, targets: Sequence[Any], args: Args, kwargs: Kwargs) -> None:
        """Refuse what cannot be written to, and trace the call."""
        named = self._matched(args, kwargs)
        if library := lazy.library_of(named.values()):
            raise ArgumentError(f"{self._name} writes in place, so cannot take {library}'s arrays")
        for name, each in zip(self._mutation.names, targets, strict=True):
            if each is None or isinstance(each, int | float | list | tuple | np.generic):
                raise OutputTypeError(
                    f"{self._name} writes to {name}, which must be an array, "
                    f"not {type(each).__name__}"
                )
        count = sum(each.kind != each.KEYWORD_ONLY for each in self._signature.parameters.values())
        self._runner().infer((*named.values(),)[:count], dict([*named.items()][count:]))
        returned = self._mutation.returned
        assert returned is not None
        known = returned.own, None if returned.structure == Constant(None) else returned.of
        self._known.update(dict.fromkeys(map(type, targets), known))


def _own_outputs(out: Any, returned: Returned, targets: Sequence[Any]) -> list[Any]:
    """The arrays of the caller's `out`, for the results that come before the new values."""
    given = list(out) if isinstance(out, tuple) else [out]
    if len(given) != len(returned.picks):
        raise OutputTypeError(f"out must hold the {len(returned.picks)} returned arrays")
    own: list[Any] = [None] * returned.own
    for k, each in zip(returned.picks, given, strict=True):
        if k < returned.own:
            own[k] = each
        elif each is not None and each is not targets[k - returned.own]:
            raise ArgumentError("a mutated array is returned itself, so it can have no other out")
    return own


class _Bound:
    """A bound call that returns what the user's function does."""

    def __init__(self, call: BoundCall, returned: Returned) -> None:
        self._call, self._returned = call, returned

    @property
    def symbol(self) -> str:
        return self._call.symbol

    def __call__(self) -> Any:
        return self._returned.of(self._call())


def check_writable(site: Site, mutation: Mutation, given: Sequence[Any]) -> None:
    """Refuse a mutated array by its own name, before it is met as a part of `out`."""
    for name, k in zip(mutation.names, mutation.positions, strict=True):
        if not site.output(given[k], name).dtype.isnative:
            raise ArgumentError(f"{name} is written in place, so must be in native byte order")


def check_not_captured(mutation: Mutation, values: Sequence[Any], captured: Sequence[Any]) -> None:
    """Refuse a mutated array that the formula also reads by an outer name."""
    for name, k in zip(mutation.names, mutation.positions, strict=True):
        if arguments.overlaps_any(values[k], captured):
            raise ArgumentError(
                f"{name} is written in place, and shares memory with an outer array that the "
                "formula reads; pass a copy"
            )


def check_apart(mutation: Mutation, names: Sequence[str], values: Sequence[Any]) -> None:
    """Refuse a mutated array that shares memory with another, which NumPy would see change."""
    for k in mutation.positions:
        for j, (name, other) in enumerate(zip(names, values, strict=True)):
            if j != k and arguments.overlaps_any(other, [values[k]]):
                raise ArgumentError(
                    f"{names[k]} is written in place, and shares memory with {name}; pass a copy"
                )
