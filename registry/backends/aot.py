"""The ahead-of-time build: render, compile, check symbols, link, and write the manifest."""

import io
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict
from functools import partial
from pathlib import Path

import filelock

from registry.backends.interface import HOST, toolchain_for
from registry.codegen import fingerprint
from registry.codegen.compiler import Compiler, compile_extension, compile_runtime, copy_renamed
from registry.codegen.spec import Spec
from registry.codegen.toolchain import Toolchain
from registry.core.errors import BuildError
from registry.core.keys import Place
from registry.formula.expression import digest
from registry.store import pack_format
from registry.store.manifest import KERNELS_MODULE, RUNTIME_MODULE, Manifest


def current_build(folder: Path, stamp: str) -> Manifest | None:
    """The folder's manifest, if `build` made it with this stamp and its sources are all there."""
    manifest = Manifest.read(folder)
    if manifest is None or manifest.stamp != stamp:
        return None
    sources = {path.stem for place in Place for path in folder.glob(f"{place}/kr_*")}
    return manifest if sources >= manifest.kernels.keys() else None


def build(specs: Sequence[Spec], folder: Path, jobs: int | None = None, stamp: str = "") -> int:
    """Make `folder` hold exactly these kernels. Returns how many had to be compiled."""
    symbols = {spec.symbol: spec for spec in specs}
    if len(symbols) < len(specs):
        twice, _ = Counter(spec.symbol for spec in specs).most_common(1)[0]
        raise BuildError(f"symbol clash: two kernels are both {twice}; one key has one kernel")
    host = toolchain_for(HOST.place)
    compilers = {host: host.find_compiler(), **_compilers(specs)}
    (folder / "objects").mkdir(parents=True, exist_ok=True)
    sources = {_source_path(folder, spec): spec for spec in specs}
    with filelock.FileLock(folder / "lock"):
        runtime = folder / _runtime_name(compilers[host])
        steps = [partial(_make, runtime, partial(compile_runtime, compilers[host]))]
        objects, compiled = _compile(
            sources, compilers, folder, steps * (not runtime.exists()), jobs
        )
        own = {path: spec.symbol for path, spec in objects.items() if _tools(spec) is host}
        library = _link_extension(own, compilers[host], folder)
        others = {path: spec for path, spec in objects.items() if path not in own}
        devices = _link(others, compilers, folder, "kr_")
        index = {symbol: k for k, symbol in enumerate(own.values())}
        kernels = {
            symbol: {**asdict(spec.key), "program": spec.program.digest, "index": index.get(symbol)}
            for symbol, spec in symbols.items()
        }
        fingerprints = fingerprint.of_generator(), fingerprint.of_runtime()
        files = {str(held[0].key.place): path.name for path, held in devices.items()}
        Manifest(*fingerprints, stamp, library.name, runtime.name, files, kernels).write(folder)
        _remove_outdated(folder, {*sources, *objects, library, runtime, *devices})
    return compiled


def build_pack(
    specs: Sequence[Spec],
    schedules: pack_format.Schedules,
    folder: Path,
    work: Path,
    jobs: int | None,
) -> int:
    """As `build`, for a kernel pack. Its sources and objects stay in `work`, a cache entry."""
    unique, compilers = {spec.symbol: spec for spec in specs}, _compilers(specs)
    (work / "objects").mkdir(parents=True, exist_ok=True)
    sources = {_source_path(work, spec): spec for spec in unique.values()}
    objects, compiled = _compile(sources, compilers, work, [], jobs)
    pack_format.write(folder, _link(objects, compilers, folder), specs, schedules)
    _remove_outdated(work, {*sources, *objects})
    return compiled


def _tools(spec: Spec) -> Toolchain:
    return toolchain_for(spec.key.place).for_spec(spec)


def _compilers(specs: Sequence[Spec]) -> dict[Toolchain, Compiler]:
    return {each: each.find_compiler(portable=True) for each in dict.fromkeys(map(_tools, specs))}


def _source_path(folder: Path, spec: Spec) -> Path:
    return folder / spec.key.place / _tools(spec).file_name(spec)


def _runtime_name(compiler: Compiler) -> str:
    return f"{RUNTIME_MODULE}-{digest(fingerprint.of_runtime(), compiler.identity)}.abi3.so"


def _make(target: Path, step: Callable[[Path], object]) -> Path:
    """Have `step` write a file, which gets its name only when it is whole."""
    unfinished = target.with_name(f"partial-{target.name}")
    step(unfinished)
    return unfinished.replace(target)


def _compile(
    sources: dict[Path, Spec],
    compilers: dict[Toolchain, Compiler],
    folder: Path,
    beside: Sequence[Callable[[], object]],
    jobs: int | None,
) -> tuple[dict[Path, Spec], int]:
    """Bring sources and objects up to date. Returns the objects, and how many were compiled.

    An object is named for its source, headers, flags and compiler, so a stale one is missed.
    """
    identities = {tools: compiler.identity for tools, compiler in compilers.items()}
    objects, steps = {}, list(beside)
    unchecked: dict[Toolchain, dict[Path, list[str]]] = defaultdict(dict)
    alike: dict[object, list[tuple[Spec, Path, Path]]] = defaultdict(list)
    for path, spec in sources.items():
        tools = _tools(spec)
        text = tools.render(spec)
        if not path.exists() or path.read_text() != text:
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
        flags = tools.flags(compilers[tools], spec.key.isa)
        stamp = digest(fingerprint.of_source(text), identities[tools], *flags)
        objects[made := folder / "objects" / f"{spec.symbol}-{stamp}.o"] = spec
        if not made.exists():
            target = made.with_suffix(".unchecked.o")
            unchecked[tools][target] = [spec.symbol, *spec.aliases]
            if not target.exists():
                alike[spec.key.isa, tools.without_names(text, spec)].append((spec, path, target))
    for group in alike.values():
        steps.append(partial(_compile_alike, compilers[_tools(group[0][0])], group))
    _run_all(steps, jobs or len(os.sched_getaffinity(0)))
    for tools, own in unchecked.items():
        tools.check_symbols(own)
        for path in own:
            path.replace(path.with_name(path.name.replace(".unchecked", "")))
    return objects, sum(map(len, unchecked.values()))


def _compile_alike(compiler: Compiler, group: Sequence[tuple[Spec, Path, Path]]) -> None:
    """Compile once for sources that differ only in their names, as split's and concat's do."""
    (first, source, compiled), *others = group
    _make(compiled, partial(_tools(first).compile, compiler, first, source))
    for spec, _, target in others:
        names = zip((first.symbol, *first.aliases), (spec.symbol, *spec.aliases), strict=True)
        _make(target, partial(copy_renamed, compiled, dict(names)))


def _run_all(steps: Sequence[Callable[[], object]], jobs: int) -> None:
    from rich.progress import MofNCompleteColumn, Progress

    pool = ThreadPoolExecutor(jobs)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    try:
        with Progress(*columns, refresh_per_second=4, disable=not steps) as progress:
            task = progress.add_task("Compiling", total=len(steps))
            for done in as_completed([pool.submit(step) for step in steps]):
                done.result()
                progress.advance(task)
    finally:
        pool.shutdown(cancel_futures=True)


def _link(
    objects: dict[Path, Spec], compilers: dict[Toolchain, Compiler], folder: Path, prefix: str = ""
) -> dict[Path, list[Spec]]:
    """Make a library for each toolchain, so that using the CPU's loads nothing of a GPU's."""
    libraries = {}
    for tools, linker in compilers.items():
        if own := {path: spec for path, spec in objects.items() if _tools(spec) is tools}:
            place, stamp = next(iter(own.values())).key.place, digest(*(path.name for path in own))
            library = folder / f"{prefix}{place}-{stamp}{tools.library_suffix}"
            libraries[_make(library, partial(linker.link, own))] = list(own.values())
    return libraries


def _link_extension(objects: dict[Path, str], compiler: Compiler, folder: Path) -> Path:
    """Link the host's objects, each given with its symbol, into one cffi extension."""
    import cffi

    from registry.codegen.render import environment

    library = folder / f"{KERNELS_MODULE}-{digest(*(path.name for path in objects))}.abi3.so"
    if library.exists():
        return library
    ffi, text = cffi.FFI(), io.StringIO()
    ffi.cdef("int (*kr_entry_at(int index))(const void *, const void *);")
    table = environment().get_template("entries.c.j2").render(symbols=list(objects.values()))
    ffi.set_source(KERNELS_MODULE, table, compiler_verbose=False)
    ffi.emit_c_code(text)  # type: ignore[arg-type]
    source, wrapper = folder / f"{KERNELS_MODULE}.c", folder / f"{KERNELS_MODULE}.o"
    source.write_text(text.getvalue())
    compile_extension(compiler, [source], wrapper, "-c")
    return _make(library, partial(compiler.link, [wrapper, *objects]))


def _remove_outdated(folder: Path, current: set[Path]) -> None:
    """Delete stale files. The objects of kernels that are merely not selected stay."""
    rebuilt = {path.name.partition("-")[0] for path in current if path.suffix == ".o"}
    objects = [path for path in folder.glob("objects/*") if path.name.partition("-")[0] in rebuilt]
    patterns = (
        "kr_*.so",
        "kr_*.zip",
        "partial-*",
        "objects/partial-*",
        *(f"{place}/kr_*" for place in Place),
    )
    for path in {*objects, *(path for each in patterns for path in folder.glob(each))} - current:
        path.unlink()
