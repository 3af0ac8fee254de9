"""Writes the type stub of `registry.ops`, and the manual's op table, from the declarations."""

import inspect
from pathlib import Path

from registry.core import settings
from registry.core.dtypes import FLOATS, INEXACT, NUMBERS, REALS, AnyDType, DType
from registry.dispatch import table
from registry.dispatch.op import Op, definition_of, traits_of

_STUB = '''\
"""The built-in ops. Written by build.py from their declarations; do not edit."""

# mypy: disable-error-code="overload-overlap"

from collections.abc import Sequence
from typing import Any, Literal, Protocol, TypeAlias, overload

from numpy.typing import ArrayLike, DTypeLike, NDArray

from registry.tensor.tensor import Tensor

class _DLPack(Protocol):
    def __dlpack_device__(self) -> Any: ...

_Operand: TypeAlias = ArrayLike | _DLPack
_Array: TypeAlias = NDArray[Any]
_Out: TypeAlias = _Array | _DLPack | None
'''
_TABLE_HEAD = "| Op | Result | dtypes |\n|---|---|---|\n"
_GROUPS = {
    tuple(DType): "all",
    NUMBERS: "numbers",
    REALS: "reals",
    (*REALS, DType.bool): "reals, bool",
    FLOATS: "floats",
    INEXACT: "floats, complex",
}


def _annotation(parameter: inspect.Parameter) -> str:
    if parameter.annotation == AnyDType:
        return "DTypeLike"
    return (
        inspect.formatannotation(parameter.annotation)
        .replace("'", '"')
        .replace("collections.abc.", "")
    )


def _declaration(op: Op) -> str:
    """The op's lines of the stub, where a Tensor in gives a Tensor out."""
    traits, text = traits_of(op), f'"""{(op.__doc__ or "").strip()}"""'
    arrays = len(traits.arrays) if traits.results else 0
    out, result = "_Out", "{0}"
    if (count := traits.results or 1) > 1:
        out, result = (f"tuple[{', '.join([each] * count)}]" for each in (out, result))
        out += " | None"
    words = [f"{each.name}: _Operand" for each in definition_of(op).parameters[:arrays]]
    for each in definition_of(op).parameters[arrays:]:
        default = "" if each.default is each.empty else f" = {each.default!r}".replace("'", '"')
        words.append(f"{each.name}: {_annotation(each)}{default}")
    words += ["*", f"out: {out if arrays else 'Any'} = None", "stream: object = None"]
    general = f"def {op.name}({', '.join(words)})"
    if not arrays:
        return f"\n{general} -> Any:\n    {text}\n"
    special = general.replace("_Operand", "Tensor", 1)
    return (
        f"\n@overload\n{special} -> {result.format('Tensor')}: ...\n"
        f"@overload\n{general} -> {result.format('_Array')}:\n    {text}\n"
    )


def _row(op: Op) -> str:
    parameters = list(op.__signature__.parameters.values())[:-2]
    shown = [
        each.name if each.default is each.empty else f"{each.name}={_short(each.default)}"
        for each in parameters
    ]
    dtypes = definition_of(op).dtypes
    text = " ".join((op.__doc__ or "").split())
    return (
        f"| `{op.name}({', '.join(shown)})` | {text} | {_GROUPS.get(dtypes, ', '.join(dtypes))} |\n"
    )


def _short(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else repr(value)


def expected_files() -> dict[Path, str]:
    ops = table.builtins().values()
    files = {settings.PACKAGE / "ops/__init__.pyi": _STUB + "".join(map(_declaration, ops))}
    manual = settings.PACKAGE.parent / "docs/ops.md"
    if manual.exists():  # the table ends the page
        prose = manual.read_text().partition(_TABLE_HEAD)[0]
        files[manual] = prose + _TABLE_HEAD + "".join(map(_row, ops))
    return files


def refresh() -> None:
    for path, text in expected_files().items():
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
