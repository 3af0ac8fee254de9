"""Digests of the files that generated code depends on, so that stale code is never loaded."""

import os
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from registry.core.keys import Place
from registry.core.settings import NATIVE, PACKAGE, TEMPLATES
from registry.formula.expression import digest

INCLUDE = TEMPLATES / "include"


def _of(paths: Iterable[Path]) -> str:
    return digest(os.uname().machine, *(path.read_bytes() for path in sorted(paths)))


def runtime_files() -> list[Path]:
    """The sources and headers of the native runtime, and of each place's part of it."""
    folders = [NATIVE, *(PACKAGE / "backends" / place / "native" for place in Place)]
    return [path for each in folders for path in sorted(each.glob("*.[ch]"))]


@cache
def of_generator() -> str:
    """With a program and a key, this determines a kernel's source, headers and flags."""
    templates = [path for path in TEMPLATES.rglob("*") if path.suffix in (".j2", ".h", ".cuh")]
    python = [*PACKAGE.glob("codegen/*.py"), PACKAGE / "formula/expression.py"]
    toolchains = [PACKAGE / "backends" / place / "toolchain.py" for place in Place]
    return _of([*templates, *python, *toolchains])


@cache
def of_runtime() -> str:
    """The sources and flags of the native runtime."""
    return _of([*runtime_files(), INCLUDE / "kr/abi.h", PACKAGE / "codegen/compiler.py"])


def of_package() -> str:
    """Everything that the built-in kernels are made from."""
    return digest(of_generator(), of_runtime(), _of(PACKAGE.rglob("*.py")))


def of_source(source: str) -> str:
    """The source with the headers that it names, directly or not."""
    names = re.findall(r'#include "(kr/[^"]+)"', source)
    return digest(source, *map(_of_header, names))


@cache
def _of_header(name: str) -> str:
    return of_source((INCLUDE / name).read_text())
