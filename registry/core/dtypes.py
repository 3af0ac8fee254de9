"""Element types, their short codes in C, and promotion."""

from collections.abc import Iterable
from enum import StrEnum
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from registry.core import forks
from registry.core.errors import UnknownNameError

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
NumPyType: TypeAlias = np.dtype[Any]
#: A dtype, or the type of a Python number, which takes on the dtype of what it meets.
Kind: TypeAlias = NumPyType | type[int] | type[float]

BOOL, FLOAT16, FLOAT32 = np.dtype("bool"), np.dtype("float16"), np.dtype("float32")

#: Everything that a formula can compute in. This is more than DType: int8 + uint8 is int16.
NAMES = {
    **{f"{kind[0]}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "bf16": "bfloat16",
    "bool": "bool",
}
CODES = {name: code for code, name in NAMES.items()}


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

    def __eq__(self, other: object) -> Any:
        if isinstance(other, type) and issubclass(other, np.generic):
            other = other.__name__
        return str.__eq__(self, other)

    def __ne__(self, other: object) -> Any:
        return not self == other

    __hash__ = str.__hash__

    @classmethod
    def _missing_(cls, value: Any) -> "DType":
        try:
            if value is not None:
                return cls[np.dtype(value).name]
        except (TypeError, ValueError, KeyError, SyntaxError):
            pass
        raise UnknownNameError(f"there is no dtype {value!r}; the dtypes are {', '.join(cls)}")


AnyDType: TypeAlias = DType | DTypeLike

FLOATS = (DType.float32, DType.float64, DType.float16, DType.bfloat16)
NUMBERS = (*FLOATS, DType.int32, DType.int64, DType.int8, DType.uint8)


def as_dtype(value: Any) -> DType:
    return DType(value)


@cache
@forks.postponed()
def _bfloat16() -> Any:
    import ml_dtypes  # only on need: some releases take seconds to import

    return ml_dtypes.bfloat16


def numpy_type(spelling: Any) -> NumPyType:
    if isinstance(spelling, str) and spelling == DType.bfloat16:
        spelling = _bfloat16()
    return np.dtype(spelling)  # type: ignore[no-any-return]


@cache
def code_of(dtype: NumPyType) -> str:
    """Empty for a dtype that no kernel computes in. Byte order is ignored."""
    return CODES.get(dtype.name, "")


@cache
def listed(dtype: NumPyType) -> DType | None:
    return DType.__members__.get(dtype.name)


def is_float(dtype: NumPyType) -> bool:
    return dtype.kind == "f" or code_of(dtype) == "bf16"


def is_half(dtype: NumPyType) -> bool:
    return code_of(dtype) in ("f16", "bf16")


def computed_as(dtype: NumPyType) -> NumPyType:
    return FLOAT32 if is_half(dtype) else dtype


def stand_ins(kinds: Iterable[Kind]) -> tuple[list[Kind], dict[NumPyType, NumPyType]]:
    """Let bfloat16 promote as float16 does, since NumPy has no rules for it.

    Returns the kinds to ask NumPy about, and the replacements to make in its answer.
    """
    kinds = list(kinds)
    present = {code_of(kind): kind for kind in kinds if isinstance(kind, np.dtype)}
    if "bf16" not in present:
        return kinds, {}
    stand_in, bfloat16 = FLOAT32 if "f16" in present else FLOAT16, present["bf16"]
    return [stand_in if kind == bfloat16 else kind for kind in kinds], {FLOAT16: bfloat16}


def promote(kinds: Iterable[Kind]) -> NumPyType:
    """NumPy 2's result type."""
    asked, back = stand_ins(kinds)
    result = np.result_type(*(kind if isinstance(kind, np.dtype) else kind(0) for kind in asked))
    return back.get(result, result)
