"""Keeps a model's half values in float32 between its nodes, as ONNX Runtime does on a CPU.

An exporter spells a normalization out as nodes whose squares and sums leave float16's range. So a
half is rounded only where the model casts to it, and at the model's outputs.
"""

from typing import NamedTuple

from registry.core.dtypes import FLOAT32, NumPyType, is_half
from registry.graph.assembly import Assembler
from registry.graph.ir import Value, constant
from registry.ops._broadcasts import on_stored
from registry.tensor.layout import LaidOutArray


class Typed(NamedTuple):
    """A value, and the dtype that the model gives it."""

    value: Value
    dtype: NumPyType
    #: Whether it comes from a Cast to the dtype that it had already. Exporters leave many of those,
    #: so one rounds only if another Cast follows, as in `x.half().float()`.
    is_recast: bool = False

    @property
    def is_widened(self) -> bool:
        return self.value.dtype != self.dtype


class Widener:
    """Converts each half value at most once, however many nodes read it."""

    def __init__(self, assembler: Assembler) -> None:
        self._assembler, self._widened = assembler, dict[Value, Value]()

    def widened(self, value: Value) -> Value:
        if not is_half(value.dtype):
            return value
        if value not in self._widened:
            self._widened[value] = self._converted(value)
        return self._widened[value]

    def _converted(self, value: Value) -> Value:
        if value.constant is None:
            return self._assembler.call("cast", value, FLOAT32)  # type: ignore[no-any-return]
        wide = on_stored(
            LaidOutArray(value.constant), lambda own: LaidOutArray(own.array.astype(FLOAT32))
        )
        return constant(wide.array, value.name)

    def rounded(self, typed: Typed) -> Value:
        """The value in the model's own dtype."""
        if not typed.is_widened:
            return typed.value
        self._assembler.name = typed.value.name
        return self._assembler.call("cast", typed.value, typed.dtype)  # type: ignore[no-any-return]
