"""registry.check: runs an op's cases in another process, and reports how they ended."""

import json
import os
import pickle
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from registry.backends import loader
from registry.backends.interface import HOST, backend_for
from registry.checking.cases import Checker
from registry.checking.catalogue import Case
from registry.core.errors import CheckError, MissError
from registry.core.keys import Key, Layout, Place
from registry.dispatch import pickling, table
from registry.dispatch.lookup import served_dtypes, spec_for
from registry.dispatch.op import Op, dispatcher_of

_SHOWN = 6
_SIGNALS = {
    signal.SIGSEGV: "crashed with SIGSEGV: it reads or writes outside its arrays",
    signal.SIGALRM: "did not finish",
}


def check(op: Op | str, *, case: str | None = None) -> list[Key]:
    """Compare an op's kernels with its reference, and return the keys that were checked.

    Every dtype and layout is run on each ISA of this CPU, and on a GPU if there is one. Float
    scalars are varied, and a formula's `.grad` is checked too. A failure, crashes included, raises
    an AssertionError whose message gives the `case` that replays it.
    """
    op = table.find(op)
    checker, only = Checker(op), None if case is None else Case.parse(op.name, case)
    keys = _keys(op)
    if only and only.key not in keys:
        raise MissError(f"this machine cannot run {only.key}")
    keys = [only.key] if only else keys
    notes, ending = _in_worker(op, keys, only)
    failures = [(note["failed"], note["problem"]) for note in notes if "failed" in note]
    if ending and not (notes and "started" in notes[-1]):
        raise CheckError(f"the process that checks {op.name} {ending}")
    if ending:
        failures.insert(0, (notes[-1]["started"], f"the process {ending}"))
    if failures:
        raise CheckError(_report(op, checker, failures))
    checked = [keys[note["done"]] for note in notes if note.get("applied")]
    if unchecked := {key.dtype for key in keys} - {key.dtype for key in checked}:
        raise CheckError(
            f"{op.name} refused every case in {', '.join(sorted(unchecked))}, so nothing was "
            "checked there; give it a `sample`, or narrow its dtypes"
        )
    return checked


def _keys(op: Op) -> list[Key]:
    definition = dispatcher_of(op).current()
    dtypes = served_dtypes(definition) or definition.dtypes  # spec_for then says what is wrong
    backends = [backend_for(place) for place in Place if backend_for(place).is_present()]
    targets = [(each.place, isa) for each in backends for isa in reversed(each.isas())]
    places = definition.places
    specs = [
        spec_for(definition, place, dtype, isa)
        for place, isa in targets
        if place in places
        for dtype in dtypes
    ]
    specs = [spec for spec in specs if spec.key.place == HOST.place or loader.is_available(spec)]
    if not specs:
        raise MissError(f"{op.name} has only a CUDA template, and that needs a GPU and nvcc")
    return [spec.for_layout(layout).key for spec in specs for layout in Layout]


def _in_worker(op: Op, keys: list[Key], only: Case | None) -> tuple[list[Any], str]:
    """Run the cases in another process. Return its notes, and how it ended if that was badly."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "work").write_bytes(pickle.dumps((op, keys, only)))
        (notes := Path(folder, "notes")).touch()
        done = subprocess.run(
            [sys.executable, "-P", "-m", "registry.checking.worker", folder],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
        written = [json.loads(line) for line in notes.read_text().splitlines()]
    if done.returncode >= 0:
        return written, f"failed:\n{done.stderr[-2000:].rstrip()}" if done.returncode else ""
    killer = signal.Signals(-done.returncode)
    return written, _SIGNALS.get(killer, f"crashed with {killer.name}")


def _report(op: Op, checker: Checker, failures: list[tuple[str, str]]) -> str:
    lines = [f"{op.name} failed its check:"]
    for text, problem in failures[:_SHOWN]:
        case, path = Case.parse(op.name, text), pickling.import_path(checker.forward)
        replay = (
            shlex.join(["registry", "check", path[0], "--op", op.name, "--case", text])
            if path
            else f"registry.check({op.name!r}, case={text!r})"
        )
        try:
            called = checker.described(case)
        except Exception:  # the problem is then the op's own `sample`
            called = "arguments that could not be made"
        lines += [f"{case.key}: {problem}", f"  called with {called}", f"  replay: {replay}"]
    if len(failures) > _SHOWN:
        lines.append(f"and {len(failures) - _SHOWN} more keys")
    return "\n".join(lines)
