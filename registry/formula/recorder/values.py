"""The array that tracing rules compute with: one node of a Recording, with its NumPy dtype."""

from typing import TYPE_CHECKING, Any

import numpy as np

from registry.core.dtypes import (
    BOOL,
    NumPyType,
    Shape,
    code_of,
    computed_as,
    is_complex,
    is_float,
    is_half,
    part_of,
)
from registry.core.errors import DTypeError
from registry.formula.expression import Node
from registry.formula.recorder.operands import (
    NOT_ELEMENTWISE,
    NeedsShapes,
    Operand,
    fitted,
    traced_dtype,
)

if TYPE_CHECKING:
    from registry.formula.recorder.recording import Recording


ROUNDING = "rounding halves before a comparison or step"
#: Each gives one of its float operands, but for the sign.
_CHOICES = ("abs", "negative", "select", "minimum", "maximum", "at_least", "at_most", "copysign")


class Value(Operand):
    """An array while tracing. A half stays in float32 until it is stored or rounded."""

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

    def __init__(self, recording: "Recording", index: int, dtype: NumPyType) -> None:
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
        """Record an operation whose first operand is this. It keeps the dtype by default."""
        return self.recording.value(op, self.dtype if dtype is None else dtype, self, *others)

    def differentiated_as(self, name: str, *operands: "Value") -> "Value":
        """Note that this is one function of the operands, whatever nodes compute it."""
        if is_float(self.dtype):
            self.recording.composites[self.index] = name, tuple(each.index for each in operands)
        return self

    def converted(self, dtype: NumPyType) -> "Value":
        """Convert to a dtype. Unlike `astype`, it does not round a half."""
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
        """The real and the imaginary part, each in the shape of the whole."""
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
        """The value with no more precision than its dtype has."""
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
