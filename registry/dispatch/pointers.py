"""How the loads and stores in a user's template tell, from a pointer's C type, what it points to.

Both halves and uint16 are one type in C, and so are bool and uint8. A kernel that meets several of
such a set gives them distinct C types.
"""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from registry.backends.interface import toolchain_for
from registry.core.dtypes import CODES, NAMES, WIDENED, DType, numpy_type
from registry.core.keys import Place


class Pointers(NamedTuple):
    """The parameter of templates/{cpu,cuda}/pointers.j2. Dtypes are short codes, such as `f16`."""

    own: str  # the kernel's dtype
    #: Each dtype that a typed pointer can mean, and whether a `real` can hold its values.
    readable: tuple[tuple[str, bool], ...]
    #: The dtypes that have a distinct C type, with that type.
    distinct: tuple[tuple[str, str], ...]


def pointers_of(
    place: Place, dtype: DType, inputs: Mapping[str, DType], outputs: Mapping[str, DType]
) -> tuple[Pointers, dict[str, str]]:
    """A kernel's pointer types, and the arrays among these whose elements have a distinct one."""
    own = CODES[dtype]
    real = WIDENED.get(own, own)
    written = {own, *(CODES[each] for each in outputs.values())}
    read = {CODES[each] for each in inputs.values()}
    codes = {real, *written, *(read - {"bool", "u8"}), *(["f32", "f64"] if real[0] == "f" else [])}
    if read & {"bool", "u8"} and "bool" not in written:  # the two are read alike
        codes.add("u8")

    toolchain = toolchain_for(place)
    alike = codes & {"f16", "bf16", "u16"}
    distinct = toolchain.half_types(own, alike) if len(alike) > 1 else {}
    if {"bool", "u8"} <= written:
        distinct["bool"] = toolchain.flag_type
    retyped = {
        name: distinct[CODES[each]]
        for name, each in {**inputs, **outputs}.items()
        if CODES[each] in distinct and (each != DType.bool or name in outputs or each == dtype)
    }
    holds = partial(np.can_cast, to=NAMES[real])
    readable = [(code, real[0] == "f" or holds(numpy_type(NAMES[code]))) for code in sorted(codes)]
    return Pointers(own, tuple(readable), tuple(distinct.items())), retyped
