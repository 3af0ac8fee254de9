"""Tells arrays that are only their numbers from those that mean more: units, masks or labels.

A type that overrides one of NumPy's or torch's protocols decides what arithmetic on it does. A
kernel sees only the numbers, so such a type is refused. The exceptions are the containers whose
overrides are understood. Each of those is opened, and its contents are judged by the same rule.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterable
from functools import lru_cache
from inspect import getattr_static
from itertools import chain
from typing import Any, NamedTuple, NoReturn

import numpy as np

from registry.core.errors import DTypeError

_PROTOCOLS = """
    __array_ufunc__ __array_function__ __array_wrap__ __array_finalize__
    __torch_function__ __torch_dispatch__
""".split()
_OPERATORS = [
    f"__{side}{name}__"
    for name in "add sub mul truediv floordiv mod pow and or xor neg abs lt le gt ge eq ne".split()
    for side in ("", "r")
]
#: A method or an attribute that gives the bare numbers, and how a message spells its use.
_UNWRAPPERS = {
    "filled": "{}.filled(value), which replaces the masked elements",
    "m_as": "{}.m_as(unit)",
    "to_value": "{}.to_value(unit)",
    "magnitude": "{}.magnitude",
    "full_tensor": "{}.full_tensor()",
    "toarray": "{}.toarray()",
    "todense": "{}.todense()",
    "__torch_dispatch__": "a plain torch.Tensor that holds its elements",
    "to_numpy": "{}.to_numpy()",
}
_SEQUENCES = (list, tuple, deque)
_MAX_RANK = 64
_DLPACK_CPU = 1

Check = Callable[[Any, str], None]


class Axis(NamedTuple):
    """One axis of a labelled array."""

    size: int
    name: Any  # None if the library pairs axes by position
    labels: Any  # a pandas Index, or None


def refuse_meaning(value: Any, name: str) -> None:
    """Raise an error that says how to unwrap `value`, if it means more than numbers and labels."""
    check_numbers(value, name)
    if has_own_operators(value):
        _refuse(value, name, "whose operators are not those of an array")


def check_numbers(value: Any, name: str) -> None:
    """As `refuse_meaning`, for a caller that sees to operators itself."""
    if check := _kind(type(value)).check:
        check(value, name)


def is_only_numbers(kind: type) -> bool:
    """Whether no value of this type can mean more than its numbers."""
    return _kind(kind) == _Kind()


def has_own_operators(value: Any) -> bool:
    """Whether `+` or `*` may differ from NumPy's function of that name, as on an `np.matrix`."""
    return _kind(type(value)).operators


def axes_of(value: Any) -> list[Axis]:
    """The axes of a labelled array, and an empty list for anything else."""
    library = _kind(type(value)).library
    if library == "xarray":
        indexes = getattr(value, "indexes", {})
        return [Axis(size, name, indexes.get(name)) for name, size in value.sizes.items()]
    if library == "pandas":
        return [Axis(len(each), None, each) for each in getattr(value, "axes", ())]
    return []


def computed(value: Any, name: str) -> Any:
    """`value`, with any Dask array in it computed. Its blocks may mean more than it declares."""
    library = _kind(type(value)).library
    if library == "xarray":
        return computed(value.data, name)
    if library == "dask.array":
        value = value.compute()
        check_numbers(value, f"a block of {name}")
    return value


def _refuse(value: Any, name: str, reason: str, remedy: str = "") -> NoReturn:
    known = (text for method, text in _UNWRAPPERS.items() if hasattr(value, method))
    remedy = remedy or next(known, "np.asarray({})")
    raise DTypeError(
        f"{name} is of type {type(value).__name__}, {reason}; a kernel sees only numbers, so "
        f"unwrap it: pass {remedy.format(name if name.isidentifier() else 'x')}"
    )


def _check_overriding(value: Any, name: str) -> None:
    _refuse(value, name, "which means more than its numbers")


def _check_attributes(value: Any, name: str) -> None:
    """For a type whose only override hands its attributes on to results."""
    if object.__getstate__(value):
        _check_overriding(value, name)


def _check_producer(value: Any, name: str) -> None:
    """An array on a GPU overrides NumPy's protocols just because NumPy cannot read its memory."""
    if hasattr(value, "__dlpack_device__"):
        is_on_host = value.__dlpack_device__()[0] == _DLPACK_CPU
    else:
        is_on_host = not hasattr(value, "__cuda_array_interface__")
    if is_on_host:
        _check_overriding(value, name)


def _check_items(value: Iterable[Any], name: str) -> None:
    """One depth at a time, so that a long list of numbers costs no Python call for each."""
    items = value
    for _ in range(_MAX_RANK):
        kinds = set(map(type, items))
        nested = {kind for kind in kinds if issubclass(kind, _SEQUENCES)}
        if doubtful := {kind for kind in kinds - nested if _kind(kind).check}:
            for item in items:
                if type(item) in doubtful:
                    check_numbers(item, f"an item of {name}")
        if not nested:
            return
        rows = items if nested == kinds else [item for item in items if type(item) in nested]
        items = list(chain.from_iterable(rows))


def _check_null_count(value: Any, name: str) -> None:
    count = value.null_count
    if np.asarray(count() if callable(count) else count).any():
        _refuse(value, name, "with missing values", "{}.fill_null(value)")


def _check_pandas(value: Any, name: str) -> None:
    dtypes = list(value.dtypes) if value.ndim == 2 else [value.dtype]
    for k, dtype in enumerate(dtypes):
        if isinstance(dtype, np.dtype):
            continue
        if dtype.kind not in "biuf":
            _refuse(value, name, f"whose dtype {dtype} is no plain number")
        column = value.iloc[:, k] if value.ndim == 2 else value
        if not isinstance(dtype.na_value, float) and column.isna().any():
            _refuse(value, name, "with missing values", "{}.to_numpy(float, na_value=np.nan)")


def _check_torch(value: Any, name: str) -> None:
    torch = sys.modules["torch"]
    if value.is_nested:
        _refuse(value, name, "and nested", "each of {}.unbind()")
    if value.is_quantized:
        _refuse(value, name, "and quantized", "{}.dequantize()")
    if value.layout is not torch.strided:
        _refuse(value, name, f"in layout {value.layout}", "{}.to_dense()")
    if not torch._C._has_storage(value) or (not value.data_ptr() and value.numel()):
        _refuse(value, name, "with no memory of its own (as on meta, or under torch.func)")
    forward_ad = torch.autograd.forward_ad
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(value).tangent is not None:
        _refuse(value, name, "with a tangent", "{}.detach()")


#: For each module, the classes whose overrides are understood, and the check of their contents.
_CONTAINERS: dict[str, tuple[str, Check | None]] = {
    "numpy": ("ndarray generic memmap recarray matrix", None),
    "torch": ("Tensor", _check_torch),
    "pandas": ("Series DataFrame Index", _check_pandas),
    "pandas.arrays": (
        "BooleanArray IntegerArray FloatingArray SparseArray "
        "NumpyExtensionArray ArrowExtensionArray",
        _check_pandas,
    ),
    "polars": ("Series DataFrame", _check_null_count),
    "xarray": ("DataArray Variable", lambda x, name: check_numbers(x.data, f"{name}'s data")),
    "dask.array": ("Array", lambda x, name: check_numbers(x._meta, f"a block of {name}")),
}


class _Kind(NamedTuple):
    """What a type alone says about its values."""

    check: Check | None = None
    library: str | None = None  # of a container
    operators: bool = False


def _overrides(kind: type, bases: Iterable[type], methods: Iterable[str]) -> set[str]:
    """The methods that `kind` has, and did not inherit from any of `bases`."""
    return {
        name
        for name in methods
        if all(
            getattr_static(kind, name, ...) is not getattr_static(base, name, ...) for base in bases
        )
    }


def _classify(kind: type) -> _Kind:
    for library, (names, check) in _CONTAINERS.items():
        module = sys.modules.get(library)
        classes = (getattr(module, name, None) for name in names.split())
        if bases := [each for each in classes if each and issubclass(kind, each)]:
            return _container_kind(kind, library, bases, check)
    own = _overrides(kind, [object], _PROTOCOLS)
    exports = hasattr(kind, "__dlpack__") or hasattr(kind, "__cuda_array_interface__")
    if exports and any(getattr(kind, name) for name in own):  # None only opts out of NumPy
        return _Kind(_check_producer)
    defers = hasattr(kind, "__array_priority__") and not hasattr(kind, "__array__")
    if (own or defers) and not exports:
        return _Kind(_check_overriding)
    if issubclass(kind, _SEQUENCES):
        return _Kind(_check_items)
    if hasattr(kind, "null_count"):
        return _Kind(_check_null_count)
    computes = hasattr(kind, "__array__") and hasattr(kind, "__add__") and not exports
    return _Kind(operators=computes)


def _container_kind(kind: type, library: str, bases: list[type], check: Check | None) -> _Kind:
    if library == "torch":  # a Parameter's one override switches overriding off
        bases = [*bases, sys.modules["torch"].nn.Parameter]
    own = _overrides(kind, bases, _PROTOCOLS)
    operators = np.generic not in bases and bool(_overrides(kind, bases[:1], _OPERATORS))
    if own - {"__array_finalize__"} or (operators and library == "torch"):
        return _Kind(_check_overriding)
    if check:
        return _Kind(check, library, operators)
    return _Kind(_check_attributes if own else None, None, operators)


_kind: Callable[[type], _Kind] = lru_cache(maxsize=512)(_classify)
