"""An op's parameters and results in the language of torch's schemas, and the calls that fit."""

import inspect
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

from registry.dispatch import derived
from registry.dispatch.op import Op, Transform, definition_of, traits_of
from registry.torch.forms import Form, Slot


class _Parameter(NamedTuple):
    name: str
    type: str
    #: As the schema spells it. Where it cannot, None stands for the op's own default.
    default: str | None

    def __str__(self) -> str:
        return f"{self.type} {self.name}" + ("" if self.default is None else f"={self.default}")


def _type_of_option(parameter: inspect.Parameter, is_built_in: bool) -> str:
    default, annotation = parameter.default, parameter.annotation
    named = annotation.__name__ if isinstance(annotation, type) else str(annotation)
    if isinstance(default, bool | str):
        return "bool" if isinstance(default, bool) else "str"
    if named in ("bool", "str") and default is parameter.empty:
        return named
    if "dtype" in named or not (default in (None, parameter.empty) or isinstance(default, Real)):
        return "ScalarType"
    if is_built_in and ("Sequence" in named or named == "Any"):
        return "float[]" if "float" in named else "int[1]"
    return "Scalar"


def _declared(op: Op, parameter: inspect.Parameter) -> _Parameter:
    name, default, traits = parameter.name, parameter.default, traits_of(op)
    mutated = traits_of(op).mutates
    if name in mutated:
        kind = f"Tensor(a{mutated.index(name)}!)"
    elif name in traits.ops:
        kind = "str"
    elif name not in traits.arrays or isinstance(default, bool | str):
        kind = _type_of_option(parameter, definition_of(op).builtin)
    else:
        kind = "Scalar" if isinstance(default, Real) else "Tensor" + "[]" * (name in traits.lists)
    if default is parameter.empty:
        return _Parameter(name, kind, None)
    if kind == "bool":
        return _Parameter(name, kind, str(default))
    if isinstance(default, str) and default.isascii() and default.replace("-", "_").isidentifier():
        return _Parameter(name, kind, f'"{default}"')
    return _Parameter(name, f"{kind}?", "None")


class Schema:
    """The signature of the torch op that has an op's own parameters."""

    def __init__(self, op: Op) -> None:
        self._op, self._given = op, definition_of(op).parameters
        self._declared = [_declared(op, each) for each in self._given]
        #: How many tensors it returns, or None if that depends on the call.
        self.results = derived.result_count(op)
        words = list(map(str, self._declared))
        if star := sum(each.kind == each.KEYWORD_ONLY for each in self._given):
            words.insert(-star, "*")
        count = self.results
        returns = {None: "Tensor[]", 1: "Tensor"}.get(
            count
        ) or f"({', '.join(['Tensor'] * (count or 0))})"
        self.text = f"({', '.join(words)}) -> {returns}"

    def named(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """The op's own arguments, from those that torch's dispatcher passes."""
        given = dict(zip((each.name for each in self._given), args, strict=False)) | kwargs
        values, named = [], {}
        for own, declared in zip(self._given, self._declared, strict=True):
            value = given.get(own.name)
            if isinstance(value, list | tuple) and "Tensor" not in declared.type and not value[1:]:
                value = value[0] if value else value
            if own.kind == own.POSITIONAL_ONLY:
                values.append(own.default if value is None else value)
            elif value is not None:
                named[own.name] = value
        return values, named

    def returned(self, results: Sequence[Any]) -> Any:
        """A list of results as the torch op returns it."""
        if self.results is None:
            return list(results)
        return tuple(results) if len(results) > 1 else results[0] if results else None

    def listed(self, returned: Any) -> list[Any]:
        """What the torch op has returned, as a list of results."""
        return [returned] if self.results == 1 else list(returned) if self.results != 0 else []

    def takes(self, form: Form, is_usual: bool) -> bool:
        """Whether a call can be spelled in it.

        With `is_usual`, a user's formula must also have the options that its results were counted
        with, since any other could change their number.
        """
        is_usual &= isinstance(self._op, Transform) and not definition_of(self._op).builtin
        for own, declared in zip(self._given, self._declared, strict=True):
            value, kind = form.named[own.name], declared.type.removesuffix("?")
            is_free = kind == "bool" or type(value) is Slot
            if value is own.default or (type(value) is str and value == own.default):
                continue
            if not _fits(value, kind, form) or (is_usual and not is_free):
                return False
        return True


def _fits(value: Any, kind: str, form: Form) -> bool:
    if type(value) in (list, tuple):
        inner = {"Tensor[]": "Tensor", "int[1]": "int", "float[]": "Scalar"}.get(kind, "")
        is_long = len(value) > (inner != "Tensor")  # a list of one number stands for that number
        return bool(inner) and is_long and all(_fits(each, inner, form) for each in value)
    if type(value) is not Slot:
        return (type(value), kind) in ((bool, "bool"), (str, "str"))
    if value.is_tensor:
        return kind.partition("(")[0] == "Tensor"
    return kind == "Scalar" or (kind.startswith("int") and not form.floats[value.index_])
