"""Renders a kernel's source. Python decides the tiles; the templates fill them in."""

import math
from dataclasses import replace
from functools import cache
from typing import Any

import jinja2

from registry.codegen.expression import Port, Program, identifier
from registry.codegen.lowering import Body, lower
from registry.codegen.recipe import Recipe, structs
from registry.codegen.spec import Spec
from registry.core.dtypes import CODES
from registry.core.keys import VECTOR_BYTES, Isa, Key, Layout
from registry.core.settings import TEMPLATES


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


def render(spec: Spec) -> str:
    spec = spec.for_layout(Layout.plain)
    key, program = spec.key, spec.program
    template, values = (
        _transform(program, key) if isinstance(program, Program) else _from_recipe(program, key)
    )
    if key.isa:
        values["vector_bytes"] = VECTOR_BYTES[key.isa]
    named = replace(key, op=identifier(key.op))
    text = environment().get_template(template).render(symbol=spec.symbol, key=named, **values)
    ending = environment().get_template("aliases.j2")
    return text + ending.render(symbol=spec.symbol, aliases=spec.aliases)
