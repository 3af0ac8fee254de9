"""One trace in progress: its nodes, and all else that tracing learns about the formula."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import numpy as np

from registry.core import agreement
from registry.core.dtypes import (
    BOOL,
    NAMES,
    Array,
    NumPyType,
    Shape,
    code_of,
    computed_as,
    is_complex,
    is_half,
    numpy_type,
    part_of,
)
from registry.core.errors import DTypeError, TraceError
from registry.core.meaning import axes_of, refuse_meaning
from registry.formula.expression import Builder, digest
from registry.formula.outer.sealed import Sealed
from registry.formula.recorder.numbers import Host, Scalar
from registry.formula.recorder.operands import (
    FUNCTIONS,
    NOT_ELEMENTWISE,
    NeedsShapes,
    Operand,
    fitted,
)
from registry.formula.recorder.origins import origin_of
from registry.formula.recorder.values import ROUNDING, Value
from registry.formula.shapes.polynomials import evaluated, values_of
from registry.formula.shapes.sizes import Size, broadcast_shapes, require
from registry.formula.shapes.symbols import Symbols
from registry.formula.structures import leaves_of

#: On complex numbers, each acts on the real and on the imaginary parts alike.
_PARTWISE = ("select", "view", "reshape", "paste", "scatter", "item")


class Generality(IntEnum):
    """How much of an array formula's sizes a trace leaves as symbols. Packs store these numbers."""

    #: Nothing. The trace serves one set of shapes.
    NONE = 0
    #: Rules see symbols, and the function sees ints.
    RULES = 1
    #: The function sees symbols too, but `np.arange` of one gives a constant table.
    NUMBERS = 2
    ALL = 3


#: A constant array of up to this many elements, such as a colour matrix, has sizes that are fixed.
SMALL_CONSTANT = 16


class Recording(Builder):
    """One trace in progress. Its first `arrays` parameters are positional.

    With `released`, every rule is at revision 1, as it was for the packs in format 1. For an array
    formula, `given` has the shape of each array of one call, and the value of each number.
    """

    def __init__(
        self,
        arrays: int,
        parameters: int,
        released: bool = False,
        given: Sequence[Any] | None = None,
        generality: Generality = Generality.NONE,
    ) -> None:
        super().__init__()
        self.given, self.generality, self.symbols = given, generality, Symbols()
        #: The shape of each node, in an array formula.
        self.shapes: list[Shape] = []
        #: Whether the formula has been told a size as an int, and whether it has returned.
        self.reads_sizes = self.is_finished = False
        #: Whether a rule has raised an error, which the formula may have caught.
        self.has_raised = False
        #: The run-time numbers whose values the trace depends on.
        self.guards: list[tuple[Host, Any]] = []
        #: The value of each that a rule has asked for, by its origin.
        self.fixed_numbers: dict[str, Any] = {}
        #: The constant results of the formula's calls of `np.arange`, and the nodes of the others.
        self.ranges: list[Array] = []
        self.counts: set[int] = set()
        #: An array formula's outer arrays. Any other that it captures is copied as it is then.
        self.outer: list[Array] = []
        self._copies: dict[object, Array] = {}
        self._uncopied: dict[int, tuple[Array, bytes]] = {}
        self.arrays, self.parameters, self.released = arrays, parameters, released
        self.captured: list[Array] = []
        #: Each array or list that became an input, as it was given, with that input.
        self.captures: list[tuple[Any, Value]] = []
        #: The positions in `captured` of the arrays that the formula's own calls were given.
        self.given_arrays: dict[int, None] = {}
        #: The captured arrays that have labels, by a name for messages.
        self.labelled: dict[str, Any] = {}
        self.scalars: list[Scalar] = []
        #: Every Scalar that was made, used or not, by its origin.
        self.numbers: dict[str, Scalar] = {}
        self.checks: list[Host] = []
        #: The names of the rules that were used.
        self.rules: set[str] = set()
        #: For the last node of a function that takes several: its name and its operands' nodes.
        self.composites: dict[int, tuple[str, tuple[int, ...]]] = {}
        #: The nodes whose type the formula asked for.
        self.questioned: set[int] = set()
        #: Whether halves are now rounded at each step, as NumPy's are.
        self.rounds = False
        #: Without `given`: a likely value for each parameter that is a number.
        self.likely: Sequence[Any] = ()
        #: Whether the results must have NumPy's shapes, even if the formula is elementwise.
        self.keeps_shapes = False
        #: The containers that the results are in, unless there is none or one tuple.
        self.structure: Any = None
        #: Bools of rank 0, each with the error or warning that a call gives if it is true.
        self.failures: list[tuple[Value, Exception]] = []
        #: The origins of the calls that added the failures.
        self.failure_origins: list[str] = []
        #: Inside a branch on the data: a bool of rank 0 that says whether the branch is taken.
        self.path: Value | None = None
        #: While a rule works on `x[mask]`: the mask along the first axis. See masks.py.
        self.rows: Value | None = None

    def corrects(self, rule: str) -> bool:
        """Note the use of a rule that has changed. False if its revision 1 is wanted."""
        self.rules.add(rule)
        return not self.released

    @contextmanager
    def rounding(self, rounds: bool) -> Iterator[None]:
        before, self.rounds = self.rounds, rounds
        try:
            yield
        finally:
            self.rounds = before

    def value(
        self,
        op: str,
        dtype: NumPyType,
        *args: "Value",
        value: Any = None,
        shape: Shape | None = None,
    ) -> "Value":
        """Add a node. Its shape is that which its operands broadcast to, unless one is given."""
        if any(arg.recording is not self for arg in args):
            raise TraceError("the formula uses a value that was left over from another trace")
        if shape is not None and self.given is None:
            raise NeedsShapes(NOT_ELEMENTWISE)
        self.check_size()
        if op not in ("input", "complex", "real", "imag") and is_complex(dtype):
            return self._in_parts(op, dtype, args, value, shape)
        code = code_of(computed_as(dtype))
        if self.given is not None and shape is None:
            shape = broadcast_shapes(*(self.shapes[arg.index] for arg in args))
        index = self.add(op, code, *(arg.index for arg in args), value=value)
        if shape is not None and self.given is not None and index == len(self.shapes):
            self.shapes.append(shape)
        made = Value(self, index, dtype)
        made.spans = made.spans.union(*(arg.spans for arg in args))
        return made

    def _in_parts(
        self, op: str, dtype: NumPyType, args: Sequence["Value"], value: Any, shape: Shape | None
    ) -> "Value":
        """A movement, sum or product of complex numbers, as the same on their parts."""

        def real(*own: Value) -> Any:
            return self.value(op, part_of(dtype), *own, value=value, shape=shape)

        parts = [each.whole_parts() if is_complex(each.dtype) else (each, each) for each in args]
        if op == "size":
            return real().joined(self.lift(0, part_of(dtype)))  # type: ignore[no-any-return]
        if op == "matmul":
            (a, b), (c, d) = parts
            return (real(a, c) - real(b, d)).joined(real(a, d) + real(b, c))  # type: ignore[no-any-return]
        if op in _PARTWISE or getattr(value, "kind", "") == "add":
            return Value.joined(*(real(*own) for own in zip(*parts, strict=True)))
        raise DTypeError(f"this cannot be traced for {dtype}; work on .real and .imag, or np.abs")

    def at(self, index: int) -> "Value":
        """The Value of a node, in the dtype that it is computed in."""
        return Value(self, index, numpy_type(NAMES[self.nodes[index].type]))

    def sampled(self, host: Host) -> Any:
        """What a host gives in this call or, in an elementwise trace, for likely numbers."""
        if self.given is not None:
            return host(self.given)
        self.keeps_shapes = True
        try:
            return host(self.likely)
        except (ArithmeticError, LookupError, TypeError, ValueError):
            raise NeedsShapes(NOT_ELEMENTWISE) from None

    def assumed(self, test: Host) -> Any:
        """The outcome of a test of run-time numbers. The trace serves only the calls that agree."""
        if self.given is None:
            raise NeedsShapes(NOT_ELEMENTWISE)
        self.guards.append((test, outcome := test(self.given)))
        return outcome

    def require_same_shapes(self, *spans: frozenset[int]) -> None:
        """Give up an elementwise trace, unless Values with these `spans` always have one shape."""
        self.keeps_shapes = True
        if self.given is None and len(set(spans)) > 1:
            raise NeedsShapes(NOT_ELEMENTWISE)

    def fail_if(self, condition: Any, error: Exception) -> "Value":
        """Have a call raise an error, or give a warning, if a condition holds anywhere."""
        if self.given is None:
            raise NeedsShapes(NOT_ELEMENTWISE)
        holds: Any = np.any(self.lift(self.operand(condition), BOOL))  # type: ignore[call-overload]
        if self.path is not None and self.path.index != holds.index:
            holds = holds & self.path
        self.failures.append((holds, error))
        return holds  # type: ignore[no-any-return]

    def known(self, number: "Scalar") -> Any:
        """A run-time number's value in this call. The trace then serves only that value."""
        if self.given is None:
            raise NeedsShapes(NOT_ELEMENTWISE)
        self.guards.append((number.host, value := number.host(self.given)))
        self.fixed_numbers[number.origin] = value.item() if isinstance(value, np.generic) else value
        self.reads_sizes = True
        return value

    def as_scalar(self, size: int | Size, origin: str) -> "Scalar":
        """An int or a Size as a run-time number."""
        host: Host = lambda _: size  # noqa: E731
        if type(size) is Size:
            polynomial, atoms = size.polynomial, tuple(self.symbols.atoms)
            count, captured = self.parameters, [each.shape for each in self.captured]

            def host(parameters: Sequence[Any]) -> int:
                shapes = [getattr(each, "shape", each) for each in parameters[:count]]
                return evaluated(polynomial, values_of(atoms, shapes + captured))

        made = Scalar(self, host, int, "size", origin)
        made.size = size
        return made

    def input(self, source: int, dtype: NumPyType) -> "Value":
        """Add the node that reads a parameter or a captured array."""
        shapes = self.given and [*self.given, *(each.shape for each in self.captured)]
        shape = shapes[source] if shapes else None
        if shape and self.generality:
            sizes, shape = shape, self.symbols.shape_of(source, shape)
            if source >= self.parameters and math.prod(sizes) <= SMALL_CONSTANT:
                require(shape == sizes)  # so that work along its axes can be unrolled
        made = self.value("input", dtype, value=(source, code_of(dtype)), shape=shape)
        made.origin, made.spans = origin_of("array", source, dtype), frozenset([source])
        return made

    def operand(self, given: Any) -> Any:
        """An argument as a Value, Scalar or number. An outer array becomes an input."""
        if isinstance(given, Operand) or type(given) in (bool, int, float, complex):
            return given
        if type(given) is Size:
            return self.as_scalar(given, origin_of("size", given))
        if type(given) in (list, tuple) and any(isinstance(k, Operand) for k in leaves_of(given)):
            return FUNCTIONS[np.stack](self, given)
        bare = given.for_the_kernel() if isinstance(given, Sealed) else given
        refuse_meaning(bare, "a value that the formula closes over")
        if axes_of(bare):
            self.labelled[f"outer array {len(self.labelled) + 1}"] = bare
            agreement.check_labels(self.labelled, agreement.as_broadcast)
        array = np.asarray(bare)
        if not (code_of(array.dtype) and array.dtype.isnative):
            raise TraceError(f"the formula computes with {given!r:.60}, which is no number")
        if array.ndim == 0:
            return array[()]
        is_outer = isinstance(given, Sealed) or any(
            np.may_share_memory(array, k) for k in self.outer
        )
        if self.given is not None and not is_outer:
            contents = array.dtype, array.shape, digest(array.tobytes())
            array = self._copies.setdefault(contents, array.copy())
        elif not is_outer and not self.released:
            self.check_unchanged()
            self._uncopied.setdefault(id(array), (array, array.tobytes()))
        made = self.input(self.parameters + _position(self.captured, array), array.dtype)
        self.captures.append((given, made))
        return made

    def check_unchanged(self) -> None:
        """Give up an elementwise trace if the formula has written to an array that it has used."""
        if any(array.tobytes() != contents for array, contents in self._uncopied.values()):
            raise NeedsShapes(NOT_ELEMENTWISE)

    def lift(self, given: Any, dtype: NumPyType) -> "Value":
        """Convert a Value, Scalar or number to a Value of `dtype`."""
        if isinstance(given, Value):
            return given.converted(dtype)
        if is_complex(dtype):
            return self._lift_complex(given, part_of(dtype))
        rounds = self.rounds and is_half(dtype)
        if not isinstance(given, Scalar):
            number = fitted(given, computed_as(dtype))
            exact = float(fitted(given, dtype)) if rounds else number
            if repr(exact) != repr(number):  # repr, for NaN's sake
                self.rules.add(ROUNDING)
            return self.value("constant", dtype, value=exact)
        if given.source is not None and 0 <= given.source < self.arrays and self.given is None:
            made = self.input(given.source, dtype)  # so add(x, 1) and add(x, y) are one kernel
            made.spans = frozenset()
            return made
        if type(given.size) is Size and not rounds and dtype != BOOL:
            return self.value("size", dtype, value=(given.size, given.origin))
        if rounds:
            self.rules.add(ROUNDING)
            given = given.derive(f"as {dtype.name}", lambda n: float(fitted(n, dtype)), given)
            given.exact_in = dtype
        if self.given is not None:  # each run through a branch makes its numbers anew
            given = next((each for each in self.scalars if each.origin == given.origin), given)
        return self.value("scalar", dtype, value=_position(self.scalars, given))

    def _lift_complex(self, given: Any, part: NumPyType) -> "Value":
        parts: tuple[Any, Any]
        if not isinstance(given, Scalar):
            parts = complex(given).real, complex(given).imag
        elif is_complex(np.dtype(given.kind)):
            parts = given.derive("real", np.real, given), given.derive("imag", np.imag, given)
        else:
            parts = given, 0.0
        return Value.joined(*(self.lift(each, part) for each in parts))

    def sources_asked_about(self) -> Iterator[tuple[tuple[int, ...], bool]]:
        """For each node whose type was asked for: the inputs behind it, and whether it is one."""
        for index in self.questioned:
            nodes, _ = self.needed_for([index])
            inputs = [node.value[0] for node in nodes if node.op == "input"]
            yield tuple(inputs), nodes[-1].op == "input"


def _position(items: list[Any], item: object) -> int:
    if not any(item is other for other in items):
        items.append(item)
    return next(index for index, other in enumerate(items) if item is other)
