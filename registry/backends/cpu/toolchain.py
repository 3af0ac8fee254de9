"""Compiling for the CPU: the C compiler, its flags for each ISA, and a formula's vector loop."""

import os
import shlex
import shutil
from typing import TYPE_CHECKING, Any

from registry.codegen.compiler import C_FLAGS, Compiler
from registry.codegen.spec import Spec
from registry.codegen.toolchain import Toolchain
from registry.core.dtypes import part_of
from registry.core.errors import NoCompilerError
from registry.core.keys import VECTOR_BYTES, Isa, Key
from registry.formula.expression import Program

if TYPE_CHECKING:
    from registry.codegen.lowering import Body

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_ISA_FLAGS: dict[Isa | None, tuple[str, ...]] = {
    Isa.baseline: (),
    Isa.neon: (),  # every aarch64 has it; this key differs from the baseline in its tuning
    Isa.avx2: _AVX2,
    Isa.avx512: (*_AVX2, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"),
}
# Without contraction a formula rounds each step as NumPy does; the math library fuses by hand.
_KERNEL = ("-O2", "-ftree-vectorize", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math")
_INTERLEAVE = ("-fschedule-insns", "-fsched-pressure")  # GCC's alone; off by default on x86


def _vectors_in_flight(body: "Body", tuned: bool) -> int:
    """How far to unroll. Each vector holds registers, and is another copy to compile."""
    if not tuned:
        return 2 if body.cost <= 8 else 1
    if body.block:  # a loop's turns wait for each other, but more lanes also diverge more
        return 2 if len(body.nodes) <= 400 else 1
    if body.cost <= 8 * len(body.inputs):  # memory sets the pace, and wide bursts upset prefetching
        is_complex = all(port.dtype.kind == "c" for port in (*body.inputs, *body.outputs))
        return 1 if is_complex else 2  # a complex vector is two already
    return 4 if body.cost <= 64 else 2 if body.cost <= 200 else 1


def _only_streams(body: "Body") -> bool:
    """Whether it does little but load and store. Half a line at a time is then up to 15% faster."""
    ports = (*body.inputs, *body.outputs)
    if body.block or body.cost >= 8:
        return False
    computed = [node for node in body.nodes if node.args and node.op != "retype"]
    steps = sum(not node.value.startswith(("real", "imag", "complex")) for node in computed)
    sizes = {part_of(port.dtype).itemsize for port in ports}
    return sizes == {body.lane_bytes} and steps <= len(ports)


class CpuToolchain(Toolchain):
    suffix, flag_type = ".c", "kr_flag"
    isas = {
        "x86_64": (Isa.baseline, Isa.avx2, Isa.avx512),
        "aarch64": (Isa.baseline, Isa.neon),
    }.get(os.uname().machine, (Isa.baseline,))

    def find_compiler(self, portable: bool = False) -> Compiler:
        chosen = os.environ.get("CC", "").strip()
        if not chosen:
            for path in filter(None, map(shutil.which, ("cc", "gcc", "clang"))):
                return Compiler((path,))
            raise NoCompilerError("there is no C compiler on PATH; install gcc or clang, or set CC")
        name, *options = [chosen] if shutil.which(chosen) else shlex.split(chosen)
        if found := shutil.which(name):
            return Compiler((found, *options))
        raise NoCompilerError(f"CC is {chosen!r}, which is not a program; set CC to a C compiler")

    def flags(self, compiler: Compiler, isa: Isa | None) -> tuple[str, ...]:
        is_gcc = "Free Software Foundation" in compiler.version
        return (*C_FLAGS, *_KERNEL, *_ISA_FLAGS[isa], *(_INTERLEAVE if is_gcc else ()))

    def tiling(self, program: Program, body: "Body", key: Key) -> dict[str, Any]:
        assert key.isa
        tuned = key.isa != Isa.baseline
        whole_registers = [port.size for port in body.outputs] == [body.lane_bytes]
        whole_registers &= body.outputs[0].dtype.kind != "c"  # whose parts are apart until stored
        is_light = body.cost <= (48 if body.has_quotient else 20)
        is_halved = key.isa == Isa.avx512 and _only_streams(body)
        return {
            "folds": program.summed and is_light and tuned and not (body.has_rare or body.block),
            "vector_bytes": 32 if is_halved else VECTOR_BYTES[key.isa],
            "streams": _vectors_in_flight(body, tuned),
            "specializes_columns": len(body.inputs) > 1 and is_light and tuned,
            "may_bypass_cache": whole_registers and body.cost <= 64 and tuned,
        }

    def half_types(self, own: str, alike: set[str]) -> dict[str, str]:
        return {"f16": "kr_f16_bits", "bf16": "kr_bf16_bits"}

    def without_names(self, source: str, spec: Spec) -> str:
        for name in (*spec.aliases, spec.symbol):
            source = source.replace(name, "")
        return source.partition("*/")[2]  # the opening comment names the key


TOOLCHAIN = CpuToolchain()
