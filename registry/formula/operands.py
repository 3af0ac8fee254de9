"""The values that tracing rules compute with. They record what NumPy would have computed."""

import json
import math
import operator
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from registry.core import agreement
from registry.core.dtypes import (
    BOOL,
    NAMES,
    Array,
    Kind,
    NumPyType,
    Shape,
    code_of,
    computed_as,
    is_complex,
    is_float,
    is_half,
    numpy_type,
    part_of,
)
from registry.core.errors import DTypeError, RangeError, TraceError
from registry.core.meaning import axes_of, refuse_meaning
from registry.formula.expression import Builder, Node, digest
from registry.formula.sealed import Sealed
from registry.formula.sizes import Size, Symbols, broadcast_shapes, evaluated, require, values_of
from registry.formula.structures import leaves_of

#: Computes a number on the host from one call's parameters.
Host: TypeAlias = Callable[[Sequence[Any]], Any]

#: The rule for each NumPy function, from `functions.py`; and under `np.ufunc`, that for all ufuncs.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}

ROUNDING = "rounding halves before a comparison or step"
#: Each gives one of its float operands, but for the sign.
_CHOICES = ("abs", "negative", "select", "minimum", "maximum", "at_least", "at_most", "copysign")
#: On complex numbers, each acts on the real and on the imaginary parts alike.
_PARTWISE = ("select", "view", "reshape", "paste", "scatter", "item")


class NeedsShapes(TraceError):
    """The formula is not elementwise, so it must be traced again with a call's shapes."""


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

NOT_ELEMENTWISE = (
    "the formula uses shapes, reductions or indexing, and only elementwise ones fit here"
)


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
        #: Each node's, if there is `given`.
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
        #: Those of them that have labels, by a name for messages.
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
        #: The origins of the calls that added those.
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
        """A node, in the dtype that it is computed in."""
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
        """A Value, Scalar or number. An array that the formula closes over becomes an input."""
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
        """The result of `operand` as a value of `dtype`."""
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
        if given.source is not None and given.source < self.arrays and self.given is None:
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
        """For each of `questioned`: the inputs behind it, and whether it is one itself."""
        for index in self.questioned:
            nodes, _ = self.needed_for([index])
            inputs = [node.value[0] for node in nodes if node.op == "input"]
            yield tuple(inputs), nodes[-1].op == "input"


def _position(items: list[Any], item: object) -> int:
    if not any(item is other for other in items):
        items.append(item)
    return next(index for index, other in enumerate(items) if item is other)


def origin_of(call: str, *args: Any) -> str:
    """The digest of a call as the user wrote it. Packs store these, so it must never change."""
    return digest(json.dumps([call, *map(_spelled, args)]))


def origin_in(recording: Recording, call: str, *args: Any) -> str:
    """As `origin_of`. In an array formula, a call that cannot be written down matches no other."""
    try:
        return origin_of(call, *args)
    except (TraceError, TypeError, ValueError):
        if recording.given is None:
            raise
        return uuid.uuid4().hex


def _spelled(given: Any) -> Any:
    if isinstance(given, Operand):
        return {"result": given.origin}
    if type(given) is Size:
        return {"size": given.polynomial}
    if type(given) is slice:
        return {"slice": _spelled((given.start, given.stop, given.step))}
    if given is ...:
        return {"ellipsis": None}
    if isinstance(given, np.generic) and code_of(given.dtype):
        return {given.dtype.name: _spelled(float(given) if is_float(given.dtype) else given.item())}
    if isinstance(given, float):
        return {"float": given.hex()}
    if isinstance(given, complex):
        return {"complex": [given.real.hex(), given.imag.hex()]}
    if given is None or isinstance(given, bool | int | str):
        return given
    if isinstance(given, np.dtype | type):
        return {"dtype": np.dtype(given).name}
    if isinstance(given, dict):
        return {"named": {name: _spelled(given[name]) for name in sorted(given)}}
    if isinstance(given, tuple | list):
        return [_spelled(each) for each in given]
    array = np.asarray(given)
    if not code_of(array.dtype):
        raise TraceError(f"the formula computes with {given!r:.60}, which is no number")
    if array.ndim == 0:
        return _spelled(array[()])
    return {"array": [array.dtype.name, array.shape, digest(array.tobytes())]}


def fitted(number: Any, dtype: NumPyType) -> Any:
    try:
        with np.errstate(all="ignore"):
            return np.array(number, dtype).item()
    except (OverflowError, ValueError):
        raise RangeError(
            f"{number} does not fit in {dtype}; widen the array with .astype"
        ) from None


def kind_of(given: Any) -> Kind:
    if isinstance(given, Scalar):
        return given.kind
    if isinstance(given, Value) and given.weak and given.dtype != BOOL:
        return {"i": int, "c": complex}.get(given.dtype.kind, float)
    if isinstance(given, Value | np.generic):
        return given.dtype
    return BOOL if isinstance(given, bool) else type(given)


def traced_dtype(spelling: Any) -> NumPyType:
    if isinstance(spelling, type) and issubclass(spelling, np.dtype):  # as in `type(x.dtype)`
        spelling = spelling.type
    try:
        dtype = numpy_type(spelling)
    except (TypeError, ValueError, SyntaxError):
        raise DTypeError(f"{spelling!r} is not a dtype") from None
    if not (code_of(dtype) and dtype.isnative):
        raise DTypeError(f"a kernel cannot compute in {dtype}; use a type such as float32")
    return dtype


class Operand(NDArrayOperatorsMixin):
    """What arrays and run-time scalars have in common while tracing."""

    recording: Recording
    #: The digest of the calls that a user wrote to compute it. Empty inside a rule.
    origin = ""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return FUNCTIONS[np.ufunc](ufunc, self.recording, *args, **kwargs)

    def __array_function__(self, function: Any, _types: Any, args: Any, kwargs: Any) -> Any:
        return FUNCTIONS[function](self.recording, *args, **kwargs)


class Value(Operand):
    """An array. A half stays in float32 until it is stored or rounded."""

    #: The arrays of the call that broadcast to its shape, in an elementwise trace.
    spans: frozenset[int] = frozenset()
    # A Transcript sets the rest, on the values that the formula itself holds.
    #: If it depends on no array: the HostCall that computes it.
    host: Any = None
    #: Whether it stands for a Python number, and so is weakly typed.
    weak = False
    #: If it stands for `x[mask]`: the mask. And if for one of `np.nonzero(mask)`: the axis.
    picked: "Value | None" = None
    position_along: int | None = None

    def __init__(self, recording: Recording, index: int, dtype: NumPyType) -> None:
        self.recording, self.index, self.dtype = recording, index, dtype

    @property
    def node(self) -> Node:
        return self.recording.nodes[self.index]

    @property
    def shape(self) -> Shape:
        if self.recording.given is None:
            if self.spans or self.recording.released:
                raise NeedsShapes(NOT_ELEMENTWISE)
            self.recording.keeps_shapes = True
            return ()
        return self.recording.shapes[self.index]

    def then(self, op: str, *others: "Value", dtype: NumPyType | None = None) -> "Value":
        return self.recording.value(op, self.dtype if dtype is None else dtype, self, *others)

    def differentiated_as(self, name: str, *operands: "Value") -> "Value":
        """Note that this is one function of the operands, whatever nodes compute it."""
        if is_float(self.dtype):
            self.recording.composites[self.index] = name, tuple(each.index for each in operands)
        return self

    def converted(self, dtype: NumPyType) -> "Value":
        if computed_as(dtype) == computed_as(self.dtype):
            made = Value(self.recording, self.index, dtype)
            made.spans = self.spans
            return made
        if is_complex(dtype):
            return Value.joined(*(each.converted(part_of(dtype)) for each in self.parts()))
        if is_complex(self.dtype):
            if dtype == BOOL:
                real, imaginary = (each.converted(BOOL) for each in self.parts())
                return real.then("or", imaginary)
            raise DTypeError(f"{self.dtype} would lose its imaginary part here; take .real first")
        return self.then("convert", dtype=dtype)

    def joined(self, imaginary: "Value") -> "Value":
        """The complex number with this real part."""
        return self.then("complex", imaginary, dtype=np.dtype(f"c{2 * self.dtype.itemsize}"))

    def parts(self) -> tuple["Value", "Value"]:
        """The real and the imaginary part. Either may be smaller, and broadcast to the whole."""
        part, node = part_of(self.dtype), self.node
        if not is_complex(self.dtype):
            return self, self.recording.lift(0, part)
        if node.op != "complex":  # it is an input
            return self.then("real", dtype=part), self.then("imag", dtype=part)
        real, imaginary = (Value(self.recording, each, part) for each in node.args)
        real.spans = imaginary.spans = self.spans
        return real, imaginary

    def whole_parts(self) -> tuple["Value", "Value"]:
        """Both parts, in the shape of the whole."""
        real, imaginary = (np.full_like(self, k, part_of(self.dtype)) for k in self.parts())
        return real, imaginary  # type: ignore[return-value]

    def astype(self, dtype: Any) -> "Value":
        target = traced_dtype(dtype)
        if is_complex(self.dtype) and target.kind not in "cb":  # NumPy warns, and drops a part
            return self.whole_parts()[0].astype(target)
        if not is_half(target):
            return self.converted(target)
        narrows = self.dtype == np.float64
        single = self.then("narrow", dtype=target) if narrows else self.converted(target)
        return single.then(f"as_{code_of(target)}")

    def copy(self) -> "Value":
        return self.converted(self.dtype)

    def rounded(self) -> "Value":
        """With no more precision than its dtype has."""
        if not is_half(self.dtype) or self._is_exact(self.node):
            return self
        self.recording.rules.add(ROUNDING)
        return self.astype(self.dtype)

    def _is_exact(self, node: Node, depth: int = 4) -> bool:
        recording, code = self.recording, code_of(self.dtype)
        if node.op in _CHOICES and depth:
            operands = [recording.nodes[arg] for arg in node.args]
            return all(self._is_exact(each, depth - 1) for each in operands if each.type != "bool")
        if node.op == "constant":
            return repr(float(fitted(node.value, self.dtype))) == repr(node.value)
        if node.op == "scalar":
            return recording.scalars[node.value].exact_in is self.dtype
        return node.op == f"as_{code}" or (node.op == "input" and node.value[1] == code)


class Scalar(Operand):
    """A run-time number. Arithmetic among numbers is left to Python, once for each call."""

    #: The parameter, when this is one unchanged.
    source: int | None = None
    #: The half type that it has been rounded to.
    exact_in: NumPyType | None = None
    #: The int or Size that it is, if it follows from shapes by exact arithmetic.
    size: Any = None

    def __init__(
        self, recording: Recording, host: Host, kind: Kind, label: str, origin: str
    ) -> None:
        self.recording, self.host, self.kind, self.label = recording, host, kind, label
        self.origin = origin
        recording.numbers[origin] = self

    @classmethod
    def parameter(cls, recording: Recording, source: int, kind: Kind, name: str) -> "Scalar":
        origin = origin_of("number", source, kind.__name__)  # type: ignore[union-attr]
        made = cls(recording, operator.itemgetter(source), kind, name, origin)
        made.source = source
        return made

    def derive(self, name: str, function: Callable[..., Any], *args: Any) -> "Scalar":
        """`function` of some numbers and Scalars, deferred to the call. Packs store its `name`."""
        with np.errstate(all="ignore"):
            sample = function(*(arg.sample() if isinstance(arg, Scalar) else arg for arg in args))
        kind = kind_of(self.recording.operand(sample))
        host = _deferred(function, args)
        if kind is int and "pow" in name:
            host = partial(_still_an_int, host)
        label = f"from_{self.label.removeprefix('from_')}"
        return Scalar(self.recording, host, kind, label, origin_of(name, *args))

    def sample(self) -> Any:
        return self.kind.type(1) if isinstance(self.kind, np.dtype) else self.kind(1)


def _deferred(function: Callable[..., Any], args: Sequence[Any]) -> Host:
    """A function of Scalars and numbers as a host. Calls wait for it, so operators go straight."""
    hosts = [arg.host if isinstance(arg, Scalar) else lambda _, arg=arg: arg for arg in args]
    if len(args) != 2:
        return lambda values: function(*[each(values) for each in hosts])
    (a, b), (first, second) = args, hosts
    if not isinstance(a, Scalar):
        return lambda values: function(a, second(values))
    if not isinstance(b, Scalar):
        return lambda values: function(first(values), b)
    return lambda values: function(first(values), second(values))


def _still_an_int(power: Host, parameters: Sequence[Any]) -> Any:
    if isinstance(result := power(parameters), float):
        raise ValueError("an int to a negative power is a float; pass floats")
    return result


def _python_operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    """An operator that keeps Python numbers Python numbers, as a ufunc would not."""
    function = getattr(operator, f"__{name}__")
    inherited = getattr(Operand, f"__{'r' * reflected}{name}__")

    def method(self: Scalar, *others: Any) -> Any:
        if not all(isinstance(other, Scalar | int | float | complex) for other in others):
            return inherited(self, *others)
        args = (*others, self) if reflected else (self, *others)
        return self.derive(f"__{name}__", function, *args)

    return method


#: Python's operators on numbers.
ARITHMETIC = "add sub mul truediv floordiv mod pow lshift rshift and or xor".split()
OTHER_OPERATORS = "lt le gt ge eq ne neg pos abs invert".split()

for _name in ARITHMETIC:
    setattr(Scalar, f"__{_name}__", _python_operator(_name))
    setattr(Scalar, f"__i{_name}__", _python_operator(_name))
    setattr(Scalar, f"__r{_name}__", _python_operator(_name, reflected=True))
for _name in OTHER_OPERATORS:
    setattr(Scalar, f"__{_name}__", _python_operator(_name))
