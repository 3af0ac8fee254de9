"""A kernel that is written as a template of its own, and the struct that carries its arguments."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple, get_type_hints

from registry.codegen.template_files import TemplateFile
from registry.core.cached import cached_property
from registry.core.dtypes import Array
from registry.formula.expression import Program, digest

_C_TYPES = {int: "kr_i64 ", float: "double ", Array: "char *", Array | None: "char *"}
_FORMATS = {"kr_i64 ": "q", "double ": "d", "char *": "P"}


@dataclass(frozen=True)
class Recipe:
    """A kernel made by `template`, a file in each place's folder, which gets `parameters`."""

    template: str
    #: A NamedTuple of ints, floats, arrays and such tuples. Its C declaration is generated.
    #: None for a kernel that takes a transform's arguments.
    arguments: type | None
    parameters: tuple[tuple[str, Any], ...] = ()
    #: A formula for the template to apply.
    formula: Program | None = None
    #: A user's template, for `template` to include, and those that it includes in turn.
    files: tuple[TemplateFile, ...] = ()
    #: The parts of the vocabulary with a revision of their own that the user's template relies on.
    rules: frozenset[str] = frozenset()
    #: For a place whose kernels do not launch themselves: from the arguments to their launches.
    grid: Callable[[Any], Any] | None = field(default=None, compare=False)

    @cached_property
    def digest(self) -> str:
        if self.files:  # stored in kernel packs, so it must never change
            members = [member for each in structs(self.arguments) for member in each.members]
            return digest(
                *members, *(part for each in self.files for part in (each.name, each.text))
            )
        formula = self.formula.digest if self.formula else ""
        return digest(self.template, repr((structs(self.arguments), self.parameters)), formula)


class Struct(NamedTuple):
    name: str
    members: tuple[str, ...]


def _c_name(kind: type) -> str:
    words = "".join(f"_{c.lower()}" if c.isupper() else c for c in kind.__name__)
    return f"kr_{words.strip('_')}"


@cache
def structs(kind: type | None) -> tuple[Struct, ...]:
    """The declarations of a NamedTuple, after those of the ones inside it."""
    if kind is None:
        return ()
    fields = get_type_hints(kind)
    inner = [each for own in fields.values() if own not in _C_TYPES for each in structs(own)]
    annotated = get_type_hints(kind, include_extras=True)  # an array may give its pointer's type

    def c_type(name: str) -> str:
        usual = _C_TYPES.get(fields[name]) or f"{_c_name(fields[name])} "
        return str(getattr(annotated[name], "__metadata__", [usual])[0])

    members = tuple(c_type(name) + name for name in fields)
    return (*dict.fromkeys(inner), Struct(_c_name(kind), members))


@cache
def struct_format(kind: type) -> str:
    """A code of Python's `struct` for each member. All are eight bytes wide, so none is padded."""
    kinds = get_type_hints(kind).values()
    return "".join(_FORMATS[_C_TYPES[k]] if k in _C_TYPES else struct_format(k) for k in kinds)
