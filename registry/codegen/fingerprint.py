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


def _of_places(*suffixes: str) -> list[Path]:
    """The toolchains, which hold flags and tilings, and the places' files with these suffixes."""
    folders = [PACKAGE / "backends" / place for place in Place]
    sources = [path for each in folders for path in each.iterdir() if path.suffix in suffixes]
    return [*sources, *(each / "toolchain.py" for each in folders)]


@cache
def of_generator() -> str:
    """With a program and a key, this determines a kernel's source, headers and flags."""
    templates = [path for path in TEMPLATES.rglob("*") if path.suffix in (".j2", ".h", ".cuh")]
    python = [*PACKAGE.glob("codegen/*.py"), PACKAGE / "formula/expression.py"]
    return _of([*templates, *python, *_of_places()])


@cache
def of_runtime() -> str:
    """The sources and flags of the native runtime, and of each place's own library."""
    suffixes = ".c", ".h", ".cu"
    sources = [path for path in NATIVE.iterdir() if path.suffix in suffixes]
    shared = INCLUDE / "kr/abi.h", PACKAGE / "codegen/compiler.py"
    return _of([*sources, *shared, *_of_places(*suffixes)])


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
