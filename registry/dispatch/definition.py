"""What an op declares, and how a formula op gets from argument types to a kernel's Spec."""

import inspect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

from registry.codegen.spec import Spec
from registry.core import forks
from registry.core.dtypes import (
    FLOAT16,
    FLOATS,
    USUAL,
    DType,
    NumPyType,
    Shape,
    is_float,
    is_inexact,
    numpy_type,
    promote,
)
from registry.core.errors import DTypeError, RangeError, RegistryError
from registry.core.keys import Isa, Key, Layout, Place
from registry.dispatch.reference import Reference
from registry.dispatch.samples import Sample, Shaped, dtypes_in, samples
from registry.dispatch.traits import ELEMENTWISE, Traits
from registry.formula.expression import identifier
from registry.formula.formula import Formula, Kinds, Option
from registry.formula.recorder.operands import NeedsShapes
from registry.formula.recorder.recording import Recording
from registry.formula.recorder.trace import Trace
from registry.formula.rules.functions import as_arguments

#: With up to this many numbers, a build covers every mix of ints and floats among them.
_ALL_MIXES = 4
#: Of a vectorized function, the last so many arrays are tried as integers.
_MOST_COUNTS = 6


@dataclass(frozen=True, eq=False)
class Definition(ABC):
    """All that an op declares. There are two kinds: FormulaDefinition and TemplateDefinition."""

    name: str
    dtypes: tuple[DType, ...]
    _: KW_ONLY
    traits: Traits
    #: For `registry.check`. An elementwise formula needs none, since it is its own.
    reference: Reference | None = None
    builtin: bool = False
    places: tuple[Place, ...] = tuple(Place)

    @property
    def usual_dtypes(self) -> tuple[DType, ...]:
        """The dtypes that builds and checks cover by default: the usual ones, or a user's list."""
        if self.builtin or self.dtypes == tuple(DType):
            return tuple(each for each in self.dtypes if each in USUAL)
        return self.dtypes

    @property
    @abstractmethod
    def function(self) -> Callable[..., Any]:
        """The function that gives the op its `__name__` and its docstring."""

    @property
    @abstractmethod
    def parameters(self) -> list[inspect.Parameter]:
        """The op's parameters, without `out` and `stream`."""

    @abstractmethod
    def specs(self, dtype: DType, place: Place, isa: Isa | None) -> Iterator[Spec]:
        """The kernel that the key names, then the siblings that a build includes."""


def check_served(name: str, dtype: DType, dtypes: Sequence[DType]) -> None:
    if dtype not in dtypes:
        raise DTypeError(
            f"{name} has no {dtype} kernel; convert the arguments to one of {', '.join(dtypes)}"
        )


def _ints_and_floats(kinds: Kinds, dtype: DType) -> Iterator[Kinds]:
    """The mixes of int and float scalars to prebuild, since users write 2 for 2.0.

    Beside floats that is seldom another kernel; beside integers it is.
    """
    numbers = [k for k, kind in enumerate(kinds) if kind is int or kind is float]
    most = 0 if dtype not in FLOATS else len(numbers) if len(numbers) <= _ALL_MIXES else 1
    yield kinds
    for count in sorted({*range(most + 1), len(numbers)}):
        for ints in itertools.combinations(numbers, count):
            yield tuple(
                int if k in ints else float if k in numbers else kind
                for k, kind in enumerate(kinds)
            )


_COPY = Formula(lambda x: x)


def _copying(dtype: DType) -> Sample:
    kinds = (numpy_type(dtype),)
    return Sample(kinds, [(2,)], _COPY.trace_shaped(kinds, [(2,)]))


@dataclass(frozen=True, eq=False)
class FormulaDefinition(Definition):
    """An op whose kernels are generated from a NumPy function."""

    formula: Formula
    _: KW_ONLY
    traits: Traits = ELEMENTWISE
    #: If the arrays do not line up by broadcasting: from the op's arguments to an Arrangement.
    arrange: Callable[..., Any] | None = None
    #: Integer arrays count as the float type that `np.exp` would give them.
    promotes: bool = False
    #: Sets of options and arrays' dtypes to prebuild. The first is the kernel that a key names.
    variants: Sequence[Mapping[str, Any]] = field(default_factory=lambda: [{}])
    #: Python numbers that have kernels of their own as the last operand.
    special: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if not self.traits.arrays:
            names = tuple(self.formula.signature.parameters)[: self.formula.arrays]
            object.__setattr__(self, "traits", self.traits._replace(arrays=names))

    @property
    def function(self) -> Callable[..., Any]:
        return self.arrange or self.formula.function

    @property
    def parameters(self) -> list[inspect.Parameter]:
        signature = inspect.signature(self.arrange) if self.arrange else self.formula.signature
        return list(signature.parameters.values())

    @property
    def takes_counts(self) -> bool:
        """Whether it is made by `vectorize`, so that some arrays may have to be integers."""
        return getattr(self.formula.function, "takes_counts", False)

    def inline(self, recording: Recording, *values: Any) -> Any:
        """Record this op's work on operands, numbers and options, as part of a larger formula."""
        count = self.formula.arrays
        arrays = as_arguments(recording, values[:count])
        with recording.rounding(False):
            return self.formula.call([*arrays, *values[count:]])

    def key_dtype(self, kinds: Kinds) -> DType:
        """The dtype that the array arguments promote to, which must be one of this op's."""
        arrays = [kind for kind in kinds[: self.formula.arrays] if not isinstance(kind, Option)]
        if self.takes_counts:
            arrays = [
                k for k in arrays if isinstance(k, np.dtype) and k.kind not in "biu"
            ] or arrays
        promoted = promote(arrays)
        if self.promotes and not is_float(promoted):
            promoted = promote([promoted, FLOAT16])
        dtype = DType(promoted.name)
        if dtype == DType.int16 and promoted not in arrays and DType.int32 in self.dtypes:
            dtype = DType.int32  # packs keep int8 with uint8 under this key
        check_served(self.name, dtype, self.dtypes)
        return dtype

    def array_dtype(self, kinds: Kinds) -> DType:
        """The dtype of an array formula's key, for which integers beside floats do not count."""
        arrays = [kind for kind in kinds[: self.formula.arrays] if isinstance(kind, np.dtype)]
        return self.key_dtype(tuple(each for each in arrays if is_inexact(each)) or kinds)

    def takes_indices(self, kinds: Kinds) -> bool:
        """Whether it is an array formula for these types, so that `array_dtype` is their key's."""
        try:
            return self.formula.needs_shapes(kinds)
        except RegistryError:
            return False

    def plan(self, kinds: Kinds, place: Place, isa: Isa | None) -> tuple[Spec, Trace]:
        """The kernel for these argument types, and the trace that it is generated from."""
        key = Key(self.name, place, self.key_dtype(kinds), Layout.plain, isa)
        trace = self.formula.trace(kinds)
        tags = self._tags(kinds) if self.builtin else (trace.program.digest[:8],)
        return Spec(key, trace.program, tuple(tags), trace), trace

    def _tags(self, kinds: Kinds) -> Iterator[str]:
        for parameter, kind in zip(self.formula.parameters, kinds, strict=True):
            if isinstance(kind, Option) and kind.value is True:
                yield parameter.name
            elif isinstance(kind, Option) and type(kind.value) in (int, float):
                yield identifier(f"{parameter.name} {kind.value:g}".replace("-", "minus "))

    def special_for(self, dtype: NumPyType) -> list[float]:
        """The `special` numbers that have kernels in a dtype. Integers must stay integers."""
        return [
            each for each in self.special if is_float(dtype) or (type(each) is int and each > 0)
        ]

    def usual_kinds(self, dtype: DType, variant: Mapping[str, Any]) -> Kinds:
        """The argument types of a variant's call. An array has `dtype`, unless it needs another."""
        if self.takes_counts and numpy_type(dtype).kind not in "biu":
            return self.traceable_kinds(dtype, variant)
        return self.formula.usual_kinds(numpy_type(dtype), dtypes_in(variant))

    def traceable_kinds(self, dtype: DType, variant: Mapping[str, Any]) -> Kinds:
        """Those of a variant's call, with int64 for the fewest arrays that must be integers."""
        given, own = dtypes_in(variant), numpy_type(dtype)
        free = [name for name in reversed(self.traits.arrays) if name not in given][:_MOST_COUNTS]
        for count in range(min(len(free) + 1, self.formula.arrays)):
            for names in itertools.combinations(free, count):
                kinds = self.formula.usual_kinds(own, dict.fromkeys(names, "int64") | given)
                with suppress(DTypeError):
                    self.formula.needs_shapes(kinds)
                    return kinds
        return self.formula.usual_kinds(own, given)

    def variants_for(self, dtype: DType) -> Sequence[Mapping[str, Any]]:
        """The variants whose dtypes the formula takes, or if there are none, all of them."""

        def is_taken(variant: Mapping[str, Any]) -> bool:
            with suppress(DTypeError):
                self.formula.needs_shapes(self.usual_kinds(dtype, variant))
                return True
            return False

        is_plain = self.builtin or len(self.variants) == 1
        return self.variants if is_plain else list(filter(is_taken, self.variants)) or self.variants

    def samples(self, dtype: DType) -> Iterator[Sample]:
        """Sample calls, with shapes that suit, of each variant that is an array formula."""
        variants = self.variants_for(dtype)
        given = [own for own in variants if any(isinstance(k, Shaped) for k in own.values())]
        found, first_error = False, None
        for variant in given or variants:
            try:
                if self.formula.needs_shapes(kinds := self.usual_kinds(dtype, variant)):
                    for sample in samples(self.formula, kinds, variant):
                        found = True
                        yield sample
            except RegistryError as error:
                first_error = first_error or error
        if first_error and not found and self.is_array_formula(dtype):
            raise first_error

    @property
    def origin(self) -> "FormulaDefinition":
        """The op that the user wrote, whose sample calls lead to this one's."""
        return self

    def call_after(
        self,
        kinds: Kinds,
        given: list[Any],
        results: Sequence[tuple[Shape, NumPyType]],
        dtype: DType,
    ) -> tuple[Kinds, list[Any]] | None:
        """This op's call that goes with a call of its `origin`, which has these results."""
        return kinds, given

    def stage_key(self, kinds: Kinds, place: Place, isa: Isa | None) -> Key:
        return Key(self.name, place, self.array_dtype(kinds), Layout.plain, isa)

    def is_array_formula(self, dtype: DType) -> bool:
        """Whether the call that a key names needs shapes."""
        return self.formula.needs_shapes(self.usual_kinds(dtype, self.variants_for(dtype)[0]))

    def stage_specs(
        self,
        calls: Iterable[Sample],
        dtype: DType,
        place: Place,
        isa: Isa | None,
        own: Formula | None = None,
    ) -> Iterator[Spec]:
        """The kernels of these calls of an array formula. The first call's last kernel leads."""
        seen: set[str] = set()
        for kinds, given, _ in calls:
            with forks.postponed():  # only now, so that `import registry` stays quick
                from registry.dispatch.schedules import Schedules

            key, formula = self.stage_key(kinds, place, isa), own or self.formula
            for spec in reversed(Schedules(formula).specs(key, kinds, given)):
                if spec.symbol not in seen:
                    seen.add(spec.symbol)
                    yield spec
        if not (seen or own) and self.is_array_formula(
            dtype
        ):  # no shapes suit it, so a call must say
            yield from self.stage_specs([_copying(dtype)], dtype, place, isa, _COPY)

    def calls(self, dtype: DType) -> Iterator[Kinds]:
        """The argument types that a build covers. The first are those that a key names."""
        for options in self.variants_for(dtype):
            yield (kinds := self.usual_kinds(dtype, options))
            if not self.builtin and not self.formula.needs_shapes(kinds):
                starts = kinds, self._with_default_numbers(kinds, options)
                others = (each for start in starts for each in _ints_and_floats(start, dtype))
                yield from filter(self._can_trace, others)
        for number in self.special_for(numpy_type(dtype)):
            yield (*kinds[:-1], Option(number))

    def _with_default_numbers(self, kinds: Kinds, options: Mapping[str, Any]) -> Kinds:
        """The argument types of a call that leaves out each parameter with a number for default."""
        return tuple(
            type(each.default)
            if type(each.default) in (int, float) and each.name not in options and k > 0
            else kind
            for k, (each, kind) in enumerate(zip(self.formula.parameters, kinds, strict=True))
        )

    def _can_trace(self, kinds: Kinds) -> bool:
        try:
            self.formula.trace(kinds)
        except RegistryError:
            return False
        return True

    def specs(self, dtype: DType, place: Place, isa: Isa | None) -> Iterator[Spec]:
        elementwise = self.specs_for(self.calls(dtype), place, isa)
        stages = self.stage_specs(self.samples(dtype), dtype, place, isa)
        if self.is_array_formula(dtype):
            return itertools.chain(stages, elementwise)
        return itertools.chain(elementwise, () if self.builtin else stages)

    def specs_for(self, calls: Iterable[Kinds], place: Place, isa: Isa | None) -> Iterator[Spec]:
        """The kernels of these calls. Any but the first is skipped if its dtypes are refused."""
        seen: set[str] = set()
        for kinds in calls:
            try:
                if repr(kinds) not in seen:
                    yield self.plan(kinds, place, isa)[0]
            except NeedsShapes:
                pass
            except (DTypeError, RangeError):
                if not seen:
                    raise
            seen.add(repr(kinds))
