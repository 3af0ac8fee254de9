"""Runs the real AVX-512 machine code on a CPU that lacks it, in the Bochs emulator."""

import ctypes
import os
import re
import shutil
import subprocess
from pathlib import Path

import jinja2
import numpy as np
from numpy.lib.array_utils import byte_bounds

from registry.backends import aot
from registry.codegen import fingerprint
from registry.codegen.spec import Spec
from registry.core import settings
from registry.dispatch.templated import Job

HERE = Path(__file__).with_name("bare_metal")
#: What the stand-ins for the C library's sin, cos, tan and fmod return.
MARK = 12345
DISK_BYTES = 16 * 16 * 63 * 512  # whole cylinders; boot.S reads all of it
CONFIGURATION = """
megs: 64
cpu: model=corei7_skylake_x, reset_on_triple_fault=0
floppya: 1_44=boot.img, status=inserted
boot: floppy
ata0-master: type=disk, path=program.bin, mode=flat
display_library: term
port_e9_hack: enabled=1
sound: driver=dummy
panic: action=fatal
log: bochs.log
"""


def _describe(spec, trace, parameters, outputs, data):
    """One call on two-dimensional operands, which are appended to `data`."""
    arrays = [*(parameters[source] for source in trace.sources), *map(np.zeros_like, outputs)]
    shape, operands = np.broadcast_shapes(*(array.shape for array in arrays)), []
    for array in arrays:
        operands.append((len(data), np.broadcast_to(array.copy(), shape).strides[::-1]))
        data += array.tobytes() + bytes(-array.nbytes % 8)
    values = [scalar.host(parameters) for scalar in trace.scalars]
    packed = [np.array(v, port.dtype) for v, port in zip(values, spec.program.scalars, strict=True)]
    places = zip(operands[-len(outputs) :], outputs, strict=True)
    return {
        "symbol": spec.symbol,
        "shape": shape[::-1],
        "operands": operands,
        "scalars": [hex(int.from_bytes(each.tobytes(), "little")) for each in packed],
        "outputs": [(offset, array.nbytes) for (offset, _), array in places],
    }


def run(cases, folder, machine=None):
    """Yields the outputs of each (spec, trace, parameters, arrays like its outputs)."""
    data = bytearray()
    calls = [_describe(*case, data) for case in cases]
    lines = (machine or execute)([spec for spec, *_ in cases], calls, data, folder)
    for *_, outputs in cases:
        yield [np.frombuffer(next(lines), like.dtype).reshape(like.shape) for like in outputs]


def snapshot(spec, values, data):
    """One launch of a template op, whose arrays are appended to `data` as they are now."""
    words, output = [], None
    for name, value in _fields(values):
        if isinstance(value, np.ndarray):
            low, high = byte_bounds(value)
            data += bytes((low - len(data)) % 64)
            words.append(f"(kr_u64)data + {len(data) + value.ctypes.data - low}")
            output = (len(data), value) if name in ("y", "y.data") else output
            data += ctypes.string_at(low, high - low)
        else:
            real = name in ("low", "high") or name.startswith("scalars.")
            words.append(f"{np.array(value or 0, 'f8' if real else 'i8').view('u8')}u")
    return {
        "symbol": spec.symbol,
        "words": words,
        "outputs": [(output[0], output[1].nbytes)],
    }, output[1]


def _fields(values, prefix=""):
    for name, value in values._asdict().items():
        if isinstance(value, tuple):
            yield from _fields(value, "" if name == "conv" else f"{prefix}{name}.")
        else:
            yield prefix + name, value


def write_program(calls, data, folder, hosted=False):
    (folder / "data.bin").write_bytes(data)
    template = jinja2.Template((HERE / "program.c.j2").read_text())
    text = template.render(calls=calls, data="data.bin", mark=MARK, hosted=hosted)
    (folder / "program.c").write_text(text)


def printed(output):
    for line in re.findall(rb"^=([0-9a-f]*)\r?$", output, re.MULTILINE):
        yield bytes.fromhex(line.decode())


def _borrow_objects(specs, folder):
    """Start from the package's own objects. The build takes only those that are up to date."""
    (folder / "objects").mkdir(exist_ok=True)
    for spec in specs:
        for path in settings.GENERATED.glob(f"objects/{spec.symbol}-*.o"):
            shutil.copy(path, folder / "objects")


def execute(specs, calls, data, folder):
    """The bytes of each call's outputs."""
    _borrow_objects(specs, folder)
    aot.build(specs, folder)
    write_program(calls, data, folder)
    (folder / "bochsrc").write_text(CONFIGURATION)

    runtime = settings.NATIVE
    cc = ["cc", "-O1", "-static", "-nostdlib", "-fno-stack-protector", "-U_FORTIFY_SOURCE"]
    cc += ["-Wl,--build-id=none", "-I", fingerprint.INCLUDE, "-I", runtime]
    sources = ["program.c", *(runtime / name for name in ("tiling.c", "sum.c", "copy.c"))]
    for command in (
        [*cc, "-Ttext=0x7c00", HERE / "boot.S", "-o", "boot.img"],
        [
            *cc,
            "-T",
            HERE / "program.ld",
            *sources,
            *folder.glob("objects/*.o"),
            "-o",
            "program.bin",
        ],
    ):
        subprocess.run(command, cwd=folder, check=True)
        subprocess.run(["objcopy", "-O", "binary", command[-1]], cwd=folder, check=True)
    os.truncate(folder / "program.bin", DISK_BYTES)
    done = subprocess.run(
        ["bochs", "-q", "-f", "bochsrc"],
        cwd=folder,
        input=b"continue\nquit\n",
        capture_output=True,
        timeout=600,
    )
    return printed(done.stdout)


def record_launches(monkeypatch):
    """The memory and the list to which each launch of a template op adds its snapshot."""
    launch, data, recorded = Job.launch, bytearray(), []

    def recording(job, variant, values):
        spec = Spec(job.key, *variant)
        if getattr(values, "unprepared", None) is None:  # else it only transforms weights
            job.site.steps.append(lambda: recorded.append((spec, *snapshot(spec, values, data))))
        launch(job, variant, values)

    monkeypatch.setattr(Job, "launch", recording)
    return data, recorded
