import contextlib
import ctypes
import tempfile
from pathlib import Path

import numpy as np

from registry import Place
from registry.backends.interface import toolchain_for
from registry.codegen.compiler import compile_extension


@contextlib.contextmanager
def counted_array_buffers():
    """Yields a function that gives how many host buffers were allocated or freed so far."""
    with tempfile.TemporaryDirectory() as folder:
        source, path = Path(__file__).with_suffix(".c"), Path(folder, "allocations.so")
        compiler = toolchain_for(Place.cpu).find_compiler()
        compile_extension(compiler, [source], path, "-shared", "-I", np.get_include())
        library = ctypes.PyDLL(path)
    library.watch(1)
    try:
        yield lambda: ctypes.c_long.in_dll(library, "count").value
    finally:
        library.watch(0)
