"""Python's `if` on one value of the data, as in `if np.any(x < 0): raise ValueError(...)`.

The function runs once for each way that its branches can go. The results of the ways that return
are merged into one expression, and a way that raises becomes a failure that each call tests for.
So does a way that cannot be traced, which is often one that only explains bad input.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from registry.core.errors import TraceError
from registry.formula.recorder.recording import Recording
from registry.formula.recorder.values import Value
from registry.formula.tracing.refusals import is_deliberate

_MOST_RUNS, _MOST_DECISIONS = 128, 64
_TOO_MANY = (
    "the formula branches or loops on its data in too many ways to be traced; "
    "loop a fixed number of times and choose with np.where, or use registry.vectorize"
)
_OTHER_RESULTS = (
    "the number, shapes or dtypes of the formula's results depend on a test of its data, which "
    "cannot be traced; make that test outside the formula"
)
#: A choice between two of these is made on their results, since their operands must be stored.
_NOT_ENTERED = "view reshape paste reduce scatter matmul scan rank search power".split()


class _TooManyWays(TraceError):
    """The one refusal that is not left to the calls whose data goes its way."""


class Outcome(NamedTuple):
    """What a run of the function returned."""

    results: list[Value]
    structure: Any


class Paths:
    """The decisions of the present run, and the search through all runs.

    `record` is that of the Transcript.
    """

    def __init__(self, recording: Recording, record: Callable[..., Any]) -> None:
        self._recording, self._record = recording, record
        #: Each condition, and which way this run takes it. Those past `_taken` are yet to be met.
        self._decisions: list[tuple[Value, bool]] = []
        self._taken = self._runs = 0
        self._lines: dict[int, str] = {}

    def decide(self, condition: Value, lines: str) -> bool:
        """The way that this run goes at a bool of rank 0, which the user's `lines` test."""
        self._lines[condition.index] = lines
        for earlier, way in self._decisions[: self._taken]:
            if earlier.index == condition.index:
                return way
        if self._taken == len(self._decisions):
            if self._taken == _MOST_DECISIONS:
                raise _TooManyWays(_TOO_MANY)
            self._decisions.append((condition, False))
        way = self._decisions[self._taken][1]
        self._decisions[self._taken] = condition, way
        self._taken += 1
        self._recording.path = self._record("branch", _narrowed, condition, way)
        return way

    def explore(self, run: Callable[[], Outcome]) -> Outcome:
        """The merged outcome of every run. If all of them raise, so does this."""
        before, self._runs = self._recording.path, 0
        try:
            found = self._from([], run, before)
        finally:
            self._recording.path = before
        if isinstance(found, Exception):
            raise found
        return found

    def _from(
        self, start: list[tuple[Value, bool]], run: Callable[[], Outcome], path: Value | None
    ) -> Outcome | Exception:
        """The outcome of the runs that begin with these decisions."""
        self._runs += 1
        if self._runs > _MOST_RUNS:
            raise _TooManyWays(_TOO_MANY)
        self._decisions, self._taken, self._recording.path = (decisions := list(start)), 0, path
        found: Outcome | Exception
        try:
            found = run()
        except Exception as error:
            if not decisions or isinstance(error, _TooManyWays):
                raise
            self._record("raise", partial(_raised, found := error), self._recording.path)
        for depth in reversed(range(len(start), len(decisions))):
            condition = decisions[depth][0]
            other = self._from([*decisions[:depth], (condition, True)], run, path)
            self._recording.path = path
            for each in decisions[:depth]:
                self._recording.path = self._record("branch", _narrowed, *each)
            found = self._merged(condition, self._lines[condition.index], other, found)
        return found

    def _merged(self, condition: Value, where: str, yes: Any, no: Any) -> Any:
        """The outcome of a branch, where the Recording's path leads to it."""
        if isinstance(yes, Exception) or isinstance(no, Exception):
            return max(no, yes, key=_importance)
        types = [[(each.shape, each.dtype) for each in own.results] for own in (yes, no)]
        if yes.structure != no.structure or types[0] != types[1]:
            keeps_yes = all(each.node.op == "constant" for each in no.results)  # the rarer way
            path = self._record("branch", _narrowed, condition, not keeps_yes)
            self._record("raise", partial(_raised, TraceError(_OTHER_RESULTS + where)), path)
            return yes if keeps_yes else no
        results = self._record("merge", _chosen, condition, yes.results, no.results)
        return Outcome(results, yes.structure)


def _importance(found: Outcome | Exception) -> int:
    """A rank for a way's outcome: a result, then a refusal, a fault, and the user's own `raise`."""
    if not isinstance(found, Exception):
        return 3
    return 2 if isinstance(found, TraceError) else int(not is_deliberate(found))


def _narrowed(recording: Recording, condition: Any, way: bool) -> Any:
    holds = condition if way else ~condition
    return holds if recording.path is None else recording.path & holds


def _raised(error: Exception, recording: Recording, path: Value) -> Value:
    recording.fail_if(path, error)
    return path


def _chosen(recording: Recording, condition: Any, yes: list[Value], no: list[Value]) -> list[Value]:
    """One of two lists of results. What the two ways do alike after a branch is done only once."""
    nodes, shapes, at = recording.nodes, recording.shapes, recording.at
    done: dict[tuple[int, int], int] = {}

    def are_alike(a: int, b: int) -> bool:
        own, other = nodes[a], nodes[b]
        if own._replace(args=()) != other._replace(args=()) or own.op in _NOT_ENTERED:
            return False
        pairs = zip(own.args, other.args, strict=True)
        is_plain = own.args and {a, b}.isdisjoint(recording.composites)
        return bool(is_plain) and all(nodes[j].type == nodes[k].type for j, k in pairs)

    pending = [(a.index, b.index) for a, b in zip(yes, no, strict=True)]
    while pending:
        a, b = pair = pending[-1]
        operands = list(zip(nodes[a].args, nodes[b].args, strict=False))
        if a == b or pair in done:
            done.setdefault(pending.pop(), a)
        elif shapes[a] != shapes[b] or not are_alike(a, b):
            done[pair] = np.where(condition, at(a), at(b)).index  # type: ignore[call-overload]
        elif waiting := [each for each in operands if each not in done]:
            pending += waiting
        else:
            op, args = nodes[a].op, [at(done[each]) for each in operands]
            done[pair] = recording.value(op, at(a).dtype, *args, value=nodes[a].value).index
    return [Value(recording, done[a.index, b.index], a.dtype) for a, b in zip(yes, no, strict=True)]
