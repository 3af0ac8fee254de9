"""An op's formula with the dtypes that it serves: from argument types to a kernel's Spec."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from registry.codegen.expression import identifier
from registry.codegen.formula import Formula, Kinds, Option, Trace
from registry.codegen.spec import Spec
from registry.core.dtypes import FLOAT16, DType, NumPyType, is_float, listed, numpy_type, promote
from registry.core.errors import DTypeError, RangeError
from registry.core.keys import Isa, Key, Layout, Place


class Declared(Protocol):
    """What the table, lookup and the build know of any op's definition."""

    @property
    def name(self) -> str: ...

    @property
    def dtypes(self) -> tuple[DType, ...]: ...

    @property
    def builtin(self) -> bool: ...

    @property
    def places(self) -> tuple[Place, ...]: ...

    def specs(self, dtype: DType, place: Place, isa: Isa | None) -> Iterator[Spec]:
        """The kernel that the key names, then the siblings that a build includes."""


def check_served(name: str, dtype: DType, dtypes: Sequence[DType]) -> None:
    if dtype not in dtypes:
        raise DTypeError(
            f"{name} has no {dtype} kernel; convert the arguments to one of {', '.join(dtypes)}"
        )


@dataclass(frozen=True)
class Definition:
    name: str
    formula: Formula
    dtypes: tuple[DType, ...]
    builtin: bool = False
    #: Integer arrays count as the float type that `np.exp` would give them.
    promotes: bool = False
    #: Sets of options and arrays' dtypes to prebuild. The first is the kernel that a key names.
    variants: Sequence[Mapping[str, Any]] = field(default_factory=lambda: [{}])
    #: Python numbers that have kernels of their own as the last operand.
    special: tuple[float, ...] = ()
    places: tuple[Place, ...] = tuple(Place)

    def key_dtype(self, kinds: Kinds) -> DType:
        """The dtype that the array arguments promote to, which must be one of this op's."""
        arrays = [kind for kind in kinds[: self.formula.arrays] if not isinstance(kind, Option)]
        promoted = promote(arrays)
        if self.promotes and not is_float(promoted):
            promoted = promote([promoted, FLOAT16])
        dtype = listed(promoted) or DType.int32  # int8 with uint8 is int16
        check_served(self.name, dtype, self.dtypes)
        return dtype

    def plan(self, kinds: Kinds, place: Place, isa: Isa | None) -> tuple[Spec, Trace]:
        key = Key(self.name, place, self.key_dtype(kinds), Layout.plain, isa)
        trace = self.formula.trace(kinds)
        tags = self._tags(kinds) if self.builtin else (trace.program.digest[:8],)
        return Spec(key, trace.program, tuple(tags)), trace

    def _tags(self, kinds: Kinds) -> Iterator[str]:
        for parameter, kind in zip(self.formula.parameters, kinds, strict=True):
            if isinstance(kind, Option) and kind.value is True:
                yield parameter.name
            elif isinstance(kind, Option) and type(kind.value) in (int, float):
                yield identifier(f"{parameter.name} {kind.value:g}".replace("-", "minus "))

    def special_for(self, dtype: NumPyType) -> list[float]:
        """Integer arrays have kernels only for the numbers that keep them integers."""
        return [
            each for each in self.special if is_float(dtype) or (type(each) is int and each > 0)
        ]

    def specs(self, dtype: DType, place: Place, isa: Isa | None) -> Iterator[Spec]:
        for position, options in enumerate(self.variants):
            kinds = self.formula.usual_kinds(numpy_type(dtype), options)
            try:
                yield self.plan(kinds, place, isa)[0]
            except (DTypeError, RangeError):
                if not position:  # any other need not make sense in every dtype
                    raise
        for number in self.special_for(numpy_type(dtype)):
            yield self.plan((*kinds[:-1], Option(number)), place, isa)[0]
