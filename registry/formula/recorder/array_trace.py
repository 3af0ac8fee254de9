"""What tracing an array formula gives: an expression whose every node has a shape."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from registry.core.cached import cached_property
from registry.core.dtypes import BOOL, Array, NumPyType, Shape
from registry.formula.expression import Node
from registry.formula.recorder.numbers import Host, Scalar
from registry.formula.recorder.recording import Generality, Recording
from registry.formula.shapes.polynomials import Validity
from registry.formula.shapes.sizes import evaluator, with_sizes
from registry.formula.shapes.symbols import Symbols
from registry.formula.structures import Structure

_CHEAP = "view reshape paste convert select add subtract multiply negative abs".split()


@dataclass(frozen=True, eq=False)
class ArrayTrace:
    """The trace of an array formula. Its sizes may be symbols, so it serves many shapes."""

    #: An input's value is its parameter and its type's code; captured arrays follow the parameters.
    nodes: tuple[Node, ...]
    shapes: tuple[Shape, ...]
    results: tuple[int, ...]
    dtypes: tuple[NumPyType, ...]
    returns_tuple: bool
    captured: tuple[Array, ...]
    #: A scalar node's value is its position here.
    scalars: tuple[Scalar, ...]
    checks: tuple[Host, ...]
    #: The run-time numbers that Python needed, such as an axis, each with the value that it had.
    guards: tuple[tuple[Host, Any], ...]
    #: Whether the formula's constants may have been computed from sizes.
    reads_sizes: bool
    symbols: Symbols
    generality: Generality
    #: The digest of the argument types and ranks, and of the calls that the user wrote.
    origin: str
    #: The names of the rules that turned those calls into the nodes.
    rules: frozenset[str]
    #: Every Scalar that was made, by its origin, and the value of each that a rule has asked for.
    numbers: Mapping[str, Scalar]
    assumed: Mapping[str, Any]
    #: The positions in `captured` of those that the user's calls were given. Rules made the rest.
    given_arrays: tuple[int, ...]
    #: The containers that the results are in, unless there is none or one tuple.
    structure: Structure | None
    #: Bools of rank 0, and the error or the warning that a call gives for each that is true.
    flags: tuple[int, ...]
    failures: tuple[Exception, ...]

    @property
    def outputs(self) -> list[tuple[int, NumPyType]]:
        """The nodes that a call stores, with their dtypes: the results, and then the flags."""
        return [*zip(self.results, self.dtypes, strict=True), *((k, BOOL) for k in self.flags)]

    @property
    def types(self) -> list[tuple[Shape, NumPyType]]:
        return [(self.shapes[k], own) for k, own in zip(self.results, self.dtypes, strict=True)]

    @cached_property
    def _validity(self) -> Validity:
        return self.symbols.validity

    @cached_property
    def _result_shapes(self) -> Callable[[Sequence[int]], tuple[Shape, ...]]:
        return evaluator(tuple(self.shapes[k] for k in self.results))

    def shapes_in(self, given: Sequence[Any]) -> list[Any]:
        """A call's parameters as tracing takes them, and then the captured arrays' shapes."""
        return [*given, *[each.shape for each in self.captured]]

    def results_for(self, given: Sequence[Any]) -> tuple[Shape, ...] | None:
        """The shapes of a call's results. None if the trace does not hold for that call."""
        shapes = self.shapes_of_results(given)
        return shapes if shapes is not None and self.takes_the_same_path(given) else None

    def shapes_of_results(self, given: Sequence[Any]) -> tuple[Shape, ...] | None:
        """The shapes of a call's results, or None if its sizes fail a guard."""
        values = self._validity.values_at(self.shapes_in(given))
        return None if values is None else self._result_shapes(values)

    def takes_the_same_path(self, given: Sequence[Any]) -> bool:
        """Whether a call has the same value of each number that Python needed."""
        try:
            return all(host(given) == value for host, value in self.guards)
        except (ArithmeticError, ValueError):  # tracing again will raise it, with the user's line
            return False

    def rewritten(self, nodes: list[Node], shapes: list[Shape], moved: list[int]) -> "ArrayTrace":
        """The trace with other nodes. `moved` has the position among them of each of its own."""
        results, flags = (tuple(moved[k] for k in own) for own in (self.results, self.flags))
        return replace(self, nodes=tuple(nodes), shapes=tuple(shapes), results=results, flags=flags)

    def at(self, shapes: Sequence[Any]) -> "ArrayTrace":
        """The trace on symbols of its own, which have their values in another call."""
        symbols = self.symbols.at(shapes)
        nodes, own = with_sizes(lambda k: symbols.size(k.polynomial), (self.nodes, self.shapes))
        return replace(self, nodes=nodes, shapes=own, symbols=symbols)


def computes_a_table(recording: Recording) -> bool:
    """Whether floats are computed from `np.arange` alone. NumPy had better do that, just once."""
    counted, varying = set(recording.counts), set[int]()
    for index, node in enumerate(recording.nodes if counted else ()):
        is_argument = node.op == "input" and node.value[0] < recording.parameters
        if is_argument or not varying.isdisjoint(node.args):
            varying.add(index)
        elif not counted.isdisjoint(node.args):
            counted.add(index)
            if node.type[0] == "f" and node.op not in _CHEAP:
                return True
    return False
