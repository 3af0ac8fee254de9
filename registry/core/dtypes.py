"""Element types, their short codes in C, and promotion."""

import importlib
import math
from collections.abc import Iterable
from enum import StrEnum
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from registry.core import forks
from registry.core.errors import UnknownNameError

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
NumPyType: TypeAlias = np.dtype[Any]
#: A dtype, or the type of a Python number, which takes on the dtype of what it meets.
Kind: TypeAlias = NumPyType | type[int] | type[float] | type[complex]

BOOL, FLOAT16, FLOAT32 = np.dtype("bool"), np.dtype("float16"), np.dtype("float32")


class Element(NamedTuple):
    """All that the package knows of one element type. Its conversions are in templates/include."""

    name: str  # NumPy's
    code: str  # in symbols, and in C after `kr_`
    size: int  # in bytes
    register: str  # the code of the type that it is computed in
    module: str = "numpy"  # which defines it


#: Every element type, by its code.
ELEMENTS = {
    each.code: each
    for each in (
        Element("float32", "f32", 4, "f32"),
        Element("float64", "f64", 8, "f64"),
        Element("float16", "f16", 2, "f32"),
        Element("bfloat16", "bf16", 2, "f32", "ml_dtypes"),
        Element("int8", "i8", 1, "i32"),
        Element("int16", "i16", 2, "i32"),
        Element("int32", "i32", 4, "i32"),
        Element("int64", "i64", 8, "i64"),
        Element("uint8", "u8", 1, "i32"),
        Element("uint16", "u16", 2, "i32"),
        Element("uint32", "u32", 4, "u32"),
        Element("uint64", "u64", 8, "u64"),
        Element("bool", "bool", 1, "i32"),
        Element("complex64", "c64", 8, "c64"),
        Element("complex128", "c128", 16, "c128"),
        Element("float8_e4m3fn", "f8e4m3", 1, "f32", "ml_dtypes"),
        Element("float8_e5m2", "f8e5m2", 1, "f32", "ml_dtypes"),
    )
}
NAMES = {code: each.name for code, each in ELEMENTS.items()}
CODES = {name: code for code, name in NAMES.items()}
#: The codes of the types that are computed in a wider one, each with that one's.
WIDENED = {code: each.register for code, each in ELEMENTS.items() if each.register != code}
#: The codes of the floats among those. The 8-bit ones count as halves too.
HALVES = tuple(code for code, register in WIDENED.items() if register == "f32")
_FLOAT_CODES = {code for code, each in ELEMENTS.items() if each.register[0] == "f"}
_MODULES = {each.name: each.module for each in ELEMENTS.values() if each.module != "numpy"}


class DType(StrEnum):
    """The dtype in a kernel's key. It also accepts NumPy's spellings, such as `np.float32`."""

    float32 = "float32"
    float64 = "float64"
    float16 = "float16"
    bfloat16 = "bfloat16"
    int32 = "int32"
    int64 = "int64"
    int8 = "int8"
    uint8 = "uint8"
    bool = "bool"
    int16 = "int16"
    uint16 = "uint16"
    uint32 = "uint32"
    uint64 = "uint64"
    complex64 = "complex64"
    complex128 = "complex128"
    float8_e4m3fn = "float8_e4m3fn"
    float8_e5m2 = "float8_e5m2"

    def __eq__(self, other: object) -> Any:
        if isinstance(other, type) and issubclass(other, np.generic):
            other = other.__name__
        return str.__eq__(self, other)

    def __ne__(self, other: object) -> Any:
        return not self == other

    __hash__ = str.__hash__

    @classmethod
    def _missing_(cls, value: Any) -> "DType":
        if isinstance(value, np.dtype) and (found := listed(value)):
            return found
        try:
            if value is not None:
                return cls[np.dtype(value).name]
        except (TypeError, ValueError, KeyError, SyntaxError):
            pass
        raise UnknownNameError(f"there is no dtype {value!r}; the dtypes are {', '.join(cls)}")


AnyDType: TypeAlias = DType | DTypeLike

#: The dtypes that builds and checks cover unless told otherwise. The rest compile on first use.
USUAL = tuple(DType)[: tuple(DType).index(DType.bool) + 1]
FLOATS = tuple(each for each in USUAL if CODES[each] in _FLOAT_CODES)
NUMBERS = tuple(each for each in DType if each != DType.bool)
INEXACT = (*FLOATS, DType.complex64, DType.complex128)
REALS = tuple(each for each in NUMBERS if not each.startswith("complex"))


def as_dtype(value: Any) -> DType:
    return DType(value)


@cache
@forks.postponed()
def _imported(name: str) -> Any:
    """Only on need: some releases of ml_dtypes take seconds to import."""
    return getattr(importlib.import_module(_MODULES[name]), name)


def numpy_type(spelling: Any) -> NumPyType:
    if isinstance(spelling, str) and spelling in _MODULES:
        spelling = _imported(spelling)
    return np.dtype(spelling)  # type: ignore[no-any-return]


@cache
def code_of(dtype: NumPyType) -> str:
    """A dtype's code, or "" for one that no kernel computes in. Byte order is ignored."""
    return CODES.get(dtype.name, "")


@cache
def listed(dtype: NumPyType) -> DType | None:
    """The DType of a NumPy dtype, if it has one."""
    return DType.__members__.get(dtype.name)


def is_float(dtype: NumPyType) -> bool:
    return dtype.kind == "f" or code_of(dtype) in HALVES


def is_complex(dtype: NumPyType) -> bool:
    return dtype.kind == "c"


def is_inexact(dtype: NumPyType) -> bool:
    """Whether it is a float or complex, and so has gradients."""
    return is_float(dtype) or is_complex(dtype)


def part_of(dtype: NumPyType) -> NumPyType:
    """The type of a complex type's two parts. A real type is its own."""
    return np.dtype(dtype.char.lower()) if is_complex(dtype) else dtype


def as_pairs(array: Array) -> Array:
    """A complex array's memory as reals, with a last axis of 2."""
    return array[..., None].view(part_of(array.dtype))


def phantom_array(shape: Shape, dtype: NumPyType) -> Array:
    """A read-only array of zeros that takes no memory, for checks of its shape and dtype."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def is_half(dtype: NumPyType) -> bool:
    return code_of(dtype) in HALVES


def limits(dtype: NumPyType) -> tuple[float, float]:
    """The lowest and the highest value of a type of number."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return -math.inf, math.inf


def finite_limit(dtype: NumPyType) -> float:
    """The largest finite value of a type of float."""
    return float(importlib.import_module(ELEMENTS[code_of(dtype)].module).finfo(dtype).max)


def computed_as(dtype: NumPyType) -> NumPyType:
    return FLOAT32 if is_half(dtype) else dtype


def stand_ins(kinds: Iterable[Kind]) -> tuple[list[Kind], dict[NumPyType, NumPyType]]:
    """Let bfloat16 and the 8-bit floats promote as float16 does, since NumPy has no rules for them.

    Returns the kinds to ask NumPy about, and the replacements to make in its answer.
    """
    kinds = list(kinds)
    halves = {code_of(k): k for k in kinds if isinstance(k, np.dtype) and is_half(k)}
    if halves.keys() <= {"f16"}:
        return kinds, {}
    stand_in: NumPyType
    back: dict[NumPyType, NumPyType]
    if len(halves) > 1 and ("f16" in halves or "bf16" not in halves):  # none holds the others
        stand_in, back = FLOAT32, {}
    else:
        stand_in, back = FLOAT16, {FLOAT16: halves.get("bf16", next(iter(halves.values())))}
    return [stand_in if isinstance(k, np.dtype) and is_half(k) else k for k in kinds], back


def promote(kinds: Iterable[Kind]) -> NumPyType:
    """NumPy 2's result type."""
    asked, back = stand_ins(kinds)
    result = np.result_type(*(kind if isinstance(kind, np.dtype) else kind(0) for kind in asked))
    return back.get(result, result)
