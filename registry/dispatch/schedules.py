"""Finds the schedule and kernels for a call of an array formula: in a pack, or by scheduling."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from registry.backends import loader
from registry.backends.walk import walker_for
from registry.codegen.schedule import schedule
from registry.codegen.spec import Spec
from registry.codegen.stages import StageKernel, SymbolicSchedule
from registry.core.errors import RegistryError
from registry.core.keys import Key
from registry.formula.formula import Formula, Kinds
from registry.formula.recorder.array_trace import ArrayTrace
from registry.formula.recorder.numbers import Host
from registry.formula.recorder.recording import Generality
from registry.store import packs


class Scheduled(NamedTuple):
    """A schedule, and the kernels that run its stages."""

    schedule: SymbolicSchedule
    kernels: Sequence[StageKernel]
    #: For a pack's: the run-time numbers that it holds for only one value of, with that value.
    assumed: Sequence[tuple[Host, Any]] = ()


class Schedules:
    """One formula's schedules for one place and ISA. With `tags`, symbols have no digest."""

    def __init__(self, formula: Formula, tags: tuple[str, ...] | None = None) -> None:
        self._formula, self._tags = formula, tags
        #: For each trace, what the packs have for it, and their `generalities`.
        self._stored: WeakKeyDictionary[ArrayTrace, Any] = WeakKeyDictionary()
        self._known: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()

    def for_call(
        self, key: Key, kinds: Kinds, trace: ArrayTrace, given: Sequence[Any]
    ) -> tuple[Scheduled, list[int]]:
        """The schedule and kernels for a call that the trace holds for, and its atoms' values."""
        if stored := self.stored(key, kinds, trace, given):
            return stored
        made, values = schedule(trace, given)
        if made not in self._known:
            self._known[made] = self._kernels(made, key)
        return Scheduled(made, self._known[made]), values

    def _kernels(self, made: SymbolicSchedule, key: Key) -> list[StageKernel]:
        kernels = walker_for(key.place).kernels(made, key)
        if self._tags is None:
            return kernels
        tags = [*((*self._tags, f"stage{k}") for k in range(1, len(kernels))), self._tags]
        return [
            k._replace(spec=replace(k.spec, tags=own))
            for k, own in zip(kernels, tags, strict=False)
        ]

    def specs(self, key: Key, kinds: Kinds, given: Sequence[Any]) -> list[Spec]:
        """The kernels of a call. They are today's, unless only a pack's can be had."""
        trace = self._formula.trace_symbolic(kinds, given)[0]
        kernels = self._kernels(schedule(trace, given)[0], key)
        if packs.generalities(key.op) and not all(loader.is_available(k.spec) for k in kernels):
            stored = self.stored(key, kinds, trace, given)
            kernels = list(stored[0].kernels) if stored else kernels
        return [each.spec for each in kernels]

    def stored(
        self, key: Key, kinds: Kinds, trace: ArrayTrace, given: Sequence[Any]
    ) -> tuple[Scheduled, list[int]] | None:
        """A pack's schedule for a call, and its atoms' values. A corrected one is a last resort."""
        for match in self._matches(key, kinds, trace, given):
            if (values := match.decoder.values_for(given)) is None:
                continue
            if match.decoder.corrected and loader.can_compile(key.place):
                continue
            if match.decoder not in self._known:
                with suppress(LookupError):
                    read = match.decoder.read(key)
                    self._known[match.decoder] = Scheduled(*read, match.decoder.assumed)
            if found := self._known.get(match.decoder):
                if match.decoder.corrected:
                    packs.warn_once(key.op, match.folder, match.decoder.corrected)
                return found, values
        return None

    def _matches(
        self, key: Key, kinds: Kinds, trace: ArrayTrace, given: Sequence[Any]
    ) -> Iterator[packs.ScheduleMatch]:
        if trace not in self._stored:
            self._stored[trace] = packs.schedules(key, trace), packs.generalities(key.op)
        matches, generalities = self._stored[trace]
        yield from matches
        # The release that built a pack may have had to show the function less.
        for most in sorted(generalities, reverse=True):
            if most < trace.generality:
                with suppress(RegistryError):
                    other = self._formula.trace_symbolic(kinds, given, Generality(most))[0]
                    yield from self._matches(key, kinds, other, given)
                return
