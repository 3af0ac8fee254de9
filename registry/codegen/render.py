"""Renders a kernel's source. Python decides the tiles; the templates fill them in."""

import math
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

import jinja2

from registry.codegen import user_templates
from registry.codegen.lowering import lower
from registry.codegen.recipe import Recipe, structs
from registry.codegen.spec import Spec
from registry.core.dtypes import CODES, ELEMENTS, HALVES, WIDENED
from registry.core.keys import VECTOR_BYTES, Key, Layout
from registry.core.settings import TEMPLATES
from registry.formula.expression import identifier

if TYPE_CHECKING:
    from registry.codegen.toolchain import Toolchain


def _literal(number: float, code: str) -> str:
    if code[0] != "f":
        return (
            f"({number + 1} - 1)"
            if number == -(2**63)
            else f"{int(number)}{'u' * (code[0] == 'u')}"
        )
    if math.isfinite(number):
        return repr(number) if code == "f64" else f"{number:#.9g}f"
    return "KR_NAN" if math.isnan(number) else f"{'-' * (number < 0)}KR_INFINITY"


@cache
def environment() -> jinja2.Environment:
    made = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    made.filters.update(literal=_literal, temporary="t{}".format, in_stream="{}_{}".format)
    made.globals.update(halves=HALVES, widened=WIDENED)
    return made


def _recipe_values(recipe: Recipe, key: Key) -> dict[str, Any]:
    element = ELEMENTS[CODES[key.dtype]]
    return {
        "structs": structs(recipe.arguments),
        "T": element.code,
        "R": element.register,
        "size": element.size,
        "body": recipe.formula and lower(recipe.formula, vectors=bool(key.isa)),
        **dict(recipe.parameters),
    }


def render(spec: Spec, toolchain: "Toolchain", marked: bool = False) -> str:
    """A kernel's source. `marked` notes on each line of a user's template where it came from."""
    spec = spec.for_layout(Layout.plain)
    key, program = spec.key, spec.program
    name = program.template if isinstance(program, Recipe) else "transform"
    template = f"{key.place}/{name}{toolchain.suffix}.j2"
    if isinstance(program, Recipe):
        values = {"source": template, **_recipe_values(program, key)}
    else:
        body = lower(program, vectors=bool(key.isa))
        values = {"program": program, "body": body, **toolchain.tiling(program, body, key)}
    if key.isa:
        values.setdefault("vector_bytes", VECTOR_BYTES[key.isa])
    named = replace(key, op=identifier(key.op))
    values |= {"symbol": spec.symbol, "key": named}
    if isinstance(program, Recipe) and program.files:
        text = user_templates.render(environment(), program.files, template, values, marked)
    else:
        text = environment().get_template(template).render(values)
    if not toolchain.has_host_code:
        return text
    ending = environment().get_template("aliases.j2")
    return text + ending.render(symbol=spec.symbol, aliases=spec.aliases)
