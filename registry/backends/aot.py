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
from registry.codegen.compiler import Compiler, compile_extension, copy_renamed
from registry.codegen.spec import Spec
from registry.core.errors import BuildError
from registry.core.keys import Place
from registry.formula.expression import digest
from registry.store import pack_format
from registry.store.manifest import KERNELS_MODULE, Manifest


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
    places = [HOST.place, *sorted({spec.key.place for spec in specs})]
    compilers = {place: toolchain_for(place).find_compiler() for place in places}
    (folder / "objects").mkdir(parents=True, exist_ok=True)
    sources = {_source_path(folder, spec): spec for spec in specs}
    with filelock.FileLock(folder / "lock"):
        runtimes = {place: folder / _runtime_name(place, each) for place, each in compilers.items()}
        objects, compiled = _compile(sources, compilers, folder, runtimes, jobs)
        library = _link(list(symbols), objects, compilers, folder)
        kernels = {
            symbol: {**asdict(spec.key), "program": spec.program.digest, "index": index}
            for index, (symbol, spec) in enumerate(symbols.items())
        }
        fingerprints = fingerprint.of_generator(), fingerprint.of_runtime()
        files = {str(place): path.name for place, path in runtimes.items()}
        Manifest(*fingerprints, stamp, library.name, files, kernels).write(folder)
        _remove_outdated(folder, {*sources, *objects, library, *runtimes.values()})
    return compiled


def build_pack(specs: Sequence[Spec], folder: Path, work: Path, jobs: int | None = None) -> int:
    """As `build`, for a kernel pack. Its sources and objects stay in `work`, a cache entry.

    Each place has a library of its own, so that using the CPU's does not load a GPU's runtime.
    """
    unique = {spec.symbol: spec for spec in specs}
    places = sorted({spec.key.place for spec in specs})
    compilers = {place: toolchain_for(place).find_compiler() for place in places}
    (work / "objects").mkdir(parents=True, exist_ok=True)
    sources = {_source_path(work, spec): spec for spec in unique.values()}
    objects, compiled = _compile(sources, compilers, work, {}, jobs)
    libraries: dict[Path, list[Spec]] = {}
    for place, linker in compilers.items():
        pairs = zip(objects, sources.values(), strict=True)
        own = {path: spec for path, spec in pairs if spec.key.place == place}
        library = folder / f"{place}-{digest(*(path.name for path in own))}.so"
        link = partial(linker.link, own)
        libraries[_make(library, link)] = list(own.values())
    pack_format.write(folder, libraries, specs)
    _remove_outdated(work, {*sources, *objects})
    return compiled


def _source_path(folder: Path, spec: Spec) -> Path:
    return folder / spec.key.place / toolchain_for(spec.key.place).file_name(spec)


def _runtime_name(place: Place, compiler: Compiler) -> str:
    tools, stamp = toolchain_for(place), digest(fingerprint.of_runtime(), compiler.identity)
    return f"{tools.runtime_name}-{stamp}{tools.runtime_suffix}"


def _make(target: Path, step: Callable[[Path], object]) -> Path:
    """Have `step` write a file, which gets its name only when it is whole."""
    unfinished = target.with_name(f"partial-{target.name}")
    step(unfinished)
    return unfinished.replace(target)


def _compile(
    sources: dict[Path, Spec],
    compilers: dict[Place, Compiler],
    folder: Path,
    runtimes: dict[Place, Path],
    jobs: int | None,
) -> tuple[list[Path], int]:
    """Bring sources and objects up to date. Returns the objects, and how many were compiled.

    An object is named for its source, headers, flags and compiler, so a stale one is missed.
    """
    from registry.codegen.symbols import check_symbols

    steps: list[Callable[[], object]] = [
        partial(_make, path, partial(toolchain_for(place).compile_runtime, compilers[place]))
        for place, path in runtimes.items()
        if not path.exists()
    ]
    identities = {place: compiler.identity for place, compiler in compilers.items()}
    objects, unchecked = [], {}
    alike: dict[object, list[tuple[Spec, Path, Path]]] = defaultdict(list)
    for path, spec in sources.items():
        tools, compiler = toolchain_for(spec.key.place), compilers[spec.key.place]
        text = tools.render(spec)
        if not path.exists() or path.read_text() != text:
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
        flags = tools.flags(compiler, spec.key.isa)
        stamp = digest(fingerprint.of_source(text), identities[spec.key.place], *flags)
        objects.append(folder / "objects" / f"{spec.symbol}-{stamp}.o")
        if not objects[-1].exists():
            target = objects[-1].with_suffix(".unchecked.o")
            unchecked[target] = [spec.symbol, *spec.aliases]
            if not target.exists():
                alike[spec.key.isa, tools.without_names(text, spec)].append((spec, path, target))
    for group in alike.values():
        steps.append(partial(_compile_alike, compilers[group[0][0].key.place], group))
    _run_all(steps, jobs or len(os.sched_getaffinity(0)))
    check_symbols(unchecked)
    for path in unchecked:
        path.replace(path.with_name(path.name.replace(".unchecked", "")))
    return objects, len(unchecked)


def _compile_alike(compiler: Compiler, group: Sequence[tuple[Spec, Path, Path]]) -> None:
    """Compile once for sources that differ only in their names, as split's and concat's do."""
    (first, source, compiled), *others = group
    _make(compiled, partial(toolchain_for(first.key.place).compile, compiler, first, source))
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
    symbols: list[str], objects: list[Path], compilers: dict[Place, Compiler], folder: Path
) -> Path:
    """Link all places into one cffi extension. A device's compiler does it, to add its runtime."""
    import cffi

    from registry.codegen.render import environment

    library = folder / f"{KERNELS_MODULE}-{digest(*(path.name for path in objects))}.abi3.so"
    if library.exists():
        return library
    ffi, text = cffi.FFI(), io.StringIO()
    ffi.cdef("int (*kr_entry_at(int index))(const void *, const void *);")
    table = environment().get_template("entries.c.j2").render(symbols=symbols)
    ffi.set_source(KERNELS_MODULE, table, compiler_verbose=False)
    ffi.emit_c_code(text)  # type: ignore[arg-type]
    source, wrapper = folder / f"{KERNELS_MODULE}.c", folder / f"{KERNELS_MODULE}.o"
    source.write_text(text.getvalue())
    compile_extension(compilers[HOST.place], [source], wrapper, "-c")
    *_, linker = compilers.values()
    return _make(library, partial(linker.link, [wrapper, *objects]))


def _remove_outdated(folder: Path, current: set[Path]) -> None:
    """Delete stale files. The objects of kernels that are merely not selected stay."""
    rebuilt = {path.name.partition("-")[0] for path in current if path.suffix == ".o"}
    objects = [path for path in folder.glob("objects/*") if path.name.partition("-")[0] in rebuilt]
    patterns = ("kr_*.so", "partial-*", "objects/partial-*", *(f"{place}/kr_*" for place in Place))
    for path in {*objects, *(path for each in patterns for path in folder.glob(each))} - current:
        path.unlink()
