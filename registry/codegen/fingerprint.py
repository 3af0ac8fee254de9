"""Digests of the files that generated code depends on, so that stale code is never loaded."""

import os
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from registry.core.settings import NATIVE, PACKAGE, TEMPLATES
from registry.formula.expression import digest

INCLUDE = TEMPLATES / "include"
_TOOLCHAIN = PACKAGE / "codegen/toolchain.py"  # holds the compiler flags


def _of(paths: Iterable[Path]) -> str:
    return digest(os.uname().machine, *(path.read_bytes() for path in sorted(paths)))


@cache
def of_generator() -> str:
    """With a program and a key, this determines a kernel's source, headers and flags."""
    templates = [path for path in TEMPLATES.rglob("*") if path.suffix in (".j2", ".h", ".cuh")]
    return _of([*templates, *PACKAGE.glob("codegen/*.py"), PACKAGE / "formula/expression.py"])


@cache
def of_runtime() -> str:
    sources = [path for path in NATIVE.iterdir() if path.suffix in (".c", ".h", ".cu")]
    return _of([*sources, INCLUDE / "kr/abi.h", _TOOLCHAIN])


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
