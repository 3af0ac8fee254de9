"""What tracing an array formula gives: an expression whose every node has a shape."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from registry.core.dtypes import Array, NumPyType, Shape
from registry.formula.expression import Node
from registry.formula.operands import Host, Scalar


@dataclass(frozen=True, eq=False)
class ArrayTrace:
    """It serves one set of shapes. The kernels that are made from it do not depend on any size."""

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

    @property
    def types(self) -> list[tuple[Shape, NumPyType]]:
        return [(self.shapes[k], own) for k, own in zip(self.results, self.dtypes, strict=True)]

    def holds_for(self, parameters: Sequence[Any]) -> bool:
        return all(host(parameters) == value for host, value in self.guards)
