"""Look at ops, their generated code and this machine; check and build your own; run a model."""

import argparse
import sys
from collections.abc import Sequence

from registry._commands import cache, models, modules
from registry.backends.cpu.features import hardware_isas, usable_isas
from registry.backends.cuda.gpu import gpu_names
from registry.backends.cuda.toolchain import NVCC
from registry.backends.interface import backend_for, toolchain_for
from registry.backends.native import built, native
from registry.codegen import fingerprint
from registry.codegen.toolchain import Toolchain
from registry.core import settings
from registry.core.dtypes import DType
from registry.core.errors import MissError, NoCompilerError, RegistryError
from registry.core.keys import Isa, Place
from registry.dispatch import table
from registry.dispatch.lookup import served_dtypes, spec_for
from registry.dispatch.op import dispatcher_of


def _columns(rows: Sequence[tuple[str, str]]) -> None:
    width = max(len(left) for left, _ in rows)
    for left, right in rows:
        print(f"{left:{width}}  {right}")


def _list(_: argparse.Namespace) -> None:
    rows = []
    for op in table.all_ops():
        names = [name for name in op.__signature__.parameters if name not in ("out", "stream")]
        try:
            dtypes = " ".join(served_dtypes(dispatcher_of(op).current()))
        except RegistryError:
            dtypes = "cannot be traced; `registry show` says why"
        rows.append((f"{op.name}({', '.join(names)})", dtypes))
    _columns(rows)


def _show(options: argparse.Namespace) -> None:
    """Any key can be shown, whether or not this machine can run it."""
    definition, place = dispatcher_of(table.find(options.op)).current(), Place(options.place)
    best = backend_for(place).choose_isa()
    isa = Isa(options.isa) if options.isa else best
    if isa and not best:
        raise MissError(f"there is no {place} kernel for ISA {isa}; leave --isa out")
    dtype = DType(options.dtype or next(iter(served_dtypes(definition)), DType.float32))
    spec = spec_for(definition, place, dtype, isa)
    print(f"// symbol: {spec.symbol}\n{toolchain_for(place).render(spec)}", end="")


def _compiler(tools: Toolchain) -> str:
    try:
        compiler = tools.find_compiler()
    except NoCompilerError as error:
        return f"none: {error}"
    lines = compiler.version.splitlines() or [""]
    version = next((line for line in lines if "release" in line), lines[0])
    return f"{' '.join(compiler.command)} ({version})"


def _prebuilt() -> str:
    manifest = built()
    if manifest is None:
        return "none; run `python build.py`"
    if manifest.generator != fingerprint.of_generator():
        return "out of date; run `python build.py`"
    places = sorted({entry["place"] for entry in manifest.kernels.values()})
    return f"{len(manifest.kernels)} kernels ({', '.join(places)}) in {settings.GENERATED}"


def _info(_: argparse.Namespace) -> None:
    cached = [path for kind in ("so", "zip") for path in settings.cache_dir().glob(f"*/*.{kind}")]
    megabytes = sum(path.stat().st_size for path in cached) / 1e6
    _columns(
        [
            ("ISA", f"{usable_isas()[-1]} (the CPU has {', '.join(hardware_isas())})"),
            ("threads", str(native().threads())),
            ("C compiler", _compiler(toolchain_for(Place.cpu))),
            ("NVRTC", _compiler(toolchain_for(Place.cuda))),
            ("nvcc", _compiler(NVCC)),
            (
                "compiling",
                "on first use" if settings.may_compile() else "off (REGISTRY_NO_COMPILE)",
            ),
            ("GPU", ", ".join(gpu_names()) or "none"),
            ("prebuilt", _prebuilt()),
            ("cache", f"{settings.cache_dir()} ({len(cached)} libraries, {megabytes:.1f} MB)"),
        ]
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="registry", description=__doc__)
    parser.set_defaults(module=[])
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    listing = commands.add_parser("list", help="the ops and their dtypes")
    listing.set_defaults(run=_list)
    show = commands.add_parser("show", help="a kernel's symbol and source")
    show.set_defaults(run=_show)
    show.add_argument("op", metavar="OP")
    show.add_argument("--place", default="cpu", help="cpu (the default) or cuda")
    show.add_argument("--dtype", help="default: the op's first, usually float32")
    show.add_argument("--isa", help="default: the best that this CPU has")
    for command in (listing, show):
        command.add_argument(
            "--module", action="append", default=[], help="import this module's ops"
        )
    commands.add_parser("info", help="ISA, compilers, GPU and cache").set_defaults(run=_info)
    cache.add_to(commands)
    modules.add_to(commands)
    models.add_to(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        for name in options.module:
            modules.imported(name)
        options.run(options)
    except (RegistryError, ModuleNotFoundError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0
