"""The names that a function's code uses, and so the outer values that it can reach."""

import dis
import types
from functools import lru_cache
from typing import NamedTuple


class Names(NamedTuple):
    variables: frozenset[str]
    imports: frozenset[str]
    every: frozenset[str]


@lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> Names:
    found: dict[str, set[str]] = {"LOAD_GLOBAL": set(), "IMPORT_NAME": set(), "other": set()}
    for each in dis.get_instructions(code):
        if isinstance(each.argval, str) and not each.opname.startswith(("STORE", "LOAD_FAST")):
            found.get(each.opname, found["other"]).add(each.argval)
        elif each.opname == "MATCH_CLASS":
            found["other"].add("isinstance")
    variables, imports, other = found.values()
    for inner in (names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)):
        variables, imports, other = variables | inner[0], imports | inner[1], other | inner[2]
    return Names(frozenset(variables), frozenset(imports), frozenset(variables | other))
