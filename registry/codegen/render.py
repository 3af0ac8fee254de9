"""Renders a kernel's source. Python decides the tiles; the templates fill them in."""

import math
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from registry.codegen import toolchain, user_templates
from registry.codegen.lowering import Body, lower
from registry.codegen.recipe import Recipe, structs
from registry.codegen.spec import Spec
from registry.core.dtypes import CODES
from registry.core.errors import BuildError
from registry.core.keys import VECTOR_BYTES, Isa, Key, Layout
from registry.core.settings import TEMPLATES
from registry.formula.expression import Port, Program, identifier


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
    made.filters.update(literal=_literal, temporary="t{}".format)
    return made


def _streams(body: Body, isa: Isa) -> int:
    """Vectors in flight. Each holds registers, and each is another copy to compile."""
    if isa == Isa.baseline:
        return 2 if body.cost <= 8 else 1
    if body.cost <= 8 * len(body.inputs):  # memory sets the pace, and wide bursts upset prefetching
        return 2
    return 4 if body.cost <= 64 else 2 if body.cost <= 200 else 1


def _transform(program: Program, key: Key) -> tuple[str, dict[str, Any]]:
    body = lower(program, key.place)
    if key.isa is None:
        widest = max(port.size for port in (*program.inputs, *program.outputs))
        pack = 16 // widest
        tile = {"pack": pack, "in_flight": 2 if body.cost * pack * len(body.inputs) <= 512 else 1}
        return "cuda/transform.cu.j2", {"program": program, "body": body, **tile}
    tuned = key.isa != Isa.baseline
    whole_registers = [port.size for port in body.outputs] == [body.lane_bytes]
    return "cpu/transform.c.j2", {
        "program": program,
        "body": body,
        "streams": _streams(body, key.isa),
        "specializes_columns": len(body.inputs) > 1 and body.cost <= 20 and tuned,
        "may_bypass_cache": whole_registers and body.cost <= 64 and tuned,
    }


def _from_recipe(recipe: Recipe, key: Key) -> tuple[str, dict[str, Any]]:
    source = f"cpu/{recipe.template}.c.j2" if key.isa else f"cuda/{recipe.template}.cu.j2"
    stored = CODES[key.dtype]
    element = Port("", stored, "f32" if stored in ("f16", "bf16") else stored)
    return source, {
        "source": source,
        "structs": structs(recipe.arguments),
        "T": element.type,
        "R": element.register,
        "size": element.size,
        "body": recipe.formula and lower(recipe.formula, key.place),
        **dict(recipe.parameters),
    }


def render(spec: Spec, marked: bool = False) -> str:
    """`marked` notes on each line of a user's template where it came from."""
    spec = spec.for_layout(Layout.plain)
    key, program = spec.key, spec.program
    template, values = (
        _transform(program, key) if isinstance(program, Program) else _from_recipe(program, key)
    )
    if key.isa:
        values["vector_bytes"] = VECTOR_BYTES[key.isa]
    named = replace(key, op=identifier(key.op))
    values |= {"symbol": spec.symbol, "key": named}
    if isinstance(program, Recipe) and program.files:
        text = user_templates.render(environment(), program.files, template, values, marked)
    else:
        text = environment().get_template(template).render(values)
    ending = environment().get_template("aliases.j2")
    return text + ending.render(symbol=spec.symbol, aliases=spec.aliases)


def compile_rendered(compiler: toolchain.Compiler, spec: Spec, source: Path, target: Path) -> None:
    """A failure in a user's template is reported at the template's own line."""
    try:
        toolchain.compile_kernel(compiler, spec.key.isa, source, target)
    except BuildError as error:
        if not (isinstance(spec.program, Recipe) and spec.program.files):
            raise
        marked = render(spec, marked=True)
        lines = user_templates.blamed(spec.program.files, marked, source.name, str(error))
        raise BuildError(f"{spec.key} does not compile:{lines}\n{error}") from None
