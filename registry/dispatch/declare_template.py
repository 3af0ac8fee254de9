"""registry.template: the decorator that makes an op of a user's own templates."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from registry.codegen import template_files
from registry.core.dtypes import FLOATS, AnyDType, as_dtype
from registry.core.errors import SignatureError
from registry.core.keys import Place
from registry.dispatch import table
from registry.dispatch.custom import UserTemplate, scalar_kinds, user_template_op
from registry.dispatch.declare import dtypes_of, name_of
from registry.dispatch.op import Op
from registry.dispatch.shape_rule import Patterns, ShapeRule


def template(
    *,
    inputs: Patterns,
    outputs: Patterns,
    scratch: Patterns | None = None,
    cpu: str | os.PathLike[str] | None = None,
    cuda: str | os.PathLike[str] | None = None,
    name: str | None = None,
    dtypes: Iterable[AnyDType] = FLOATS,
    fixed_dtypes: Mapping[str, AnyDType] | None = None,
    sample: Callable[..., Mapping[str, Any]] | None = None,
) -> Callable[[Callable[..., Any]], Op]:
    """Make an op of a Jinja template for each place. The function is its signature and reference.

    Positional parameters are arrays, and keyword-only ones are scalars. `inputs` and `outputs` give
    each array's axes, as in `{"x": (..., "n")}`: `...` for any leading ones, then names and sizes.
    An output's axis may also be a function of those names and of scalars. `scratch` gives the axes
    of temporary arrays in the same way.

    `cpu` and `cuda` are paths from the folder of the function's file. Arrays have the kernel's
    dtype, one of `dtypes`, except those in `fixed_dtypes`. `sample(rng, **arrays)` gets the random
    inputs of `registry.check`, and returns by name any arguments to use instead.
    """
    paths = {place: path for place, path in ((Place.cpu, cpu), (Place.cuda, cuda)) if path}
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths.values()):
        raise SignatureError("give the path of a template as cpu=, cuda= or both")

    def declare(reference: Callable[..., Any]) -> Op:
        if not inspect.isfunction(reference):
            raise SignatureError(f"a reference must be a Python function, not {reference!r}")
        file = inspect.unwrap(reference).__globals__.get("__file__")  # a notebook has none
        folder = Path(file).absolute().parent if file else Path.cwd()
        given = UserTemplate(
            name_of(reference, name),
            reference,
            ShapeRule(inputs, outputs, {} if scratch is None else scratch, scalar_kinds(reference)),
            {place: template_files.read(folder / path) for place, path in paths.items()},
            dtypes_of(dtypes),
            {array: as_dtype(dtype) for array, dtype in (fixed_dtypes or {}).items()},
            sample,
        )
        table.register(op := user_template_op(given))
        return op

    return declare
