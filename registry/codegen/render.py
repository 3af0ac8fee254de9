"""Renders a kernel's source. Python decides the tiles; the templates fill them in."""

import math
from dataclasses import replace
from functools import cache

import jinja2

from registry.codegen.expression import identifier
from registry.codegen.lowering import Body, lower
from registry.codegen.spec import Spec
from registry.core.keys import Isa
from registry.core.settings import TEMPLATES

_VECTOR_BYTES = {Isa.baseline: 16, Isa.neon: 16, Isa.avx2: 32, Isa.avx512: 64}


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


def render(spec: Spec) -> str:
    key, program = spec.key, spec.program
    body = lower(program, key.place)
    if key.isa is None:
        widest = max(port.size for port in (*program.inputs, *program.outputs))
        template, tile = "cuda/transform.cu.j2", {"pack": 16 // widest}
    else:
        template = "cpu/transform.c.j2"
        tuned = key.isa != Isa.baseline
        whole_registers = [port.size for port in body.outputs] == [body.lane_bytes]
        tile = {
            "vector_bytes": _VECTOR_BYTES[key.isa],
            "streams": _streams(body, key.isa),
            "specializes_columns": len(body.inputs) > 1 and body.cost <= 20 and tuned,
            "may_bypass_cache": whole_registers and body.cost <= 64 and tuned,
        }
    named = replace(key, op=identifier(key.op))
    fill = environment().get_template(template).render
    return fill(symbol=spec.symbol, key=named, program=program, body=body, **tile)
