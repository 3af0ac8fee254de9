"""ONNX models as graphs. This needs the `onnx` package: install the extra of that name."""

from registry.onnx import (  # noqa: F401 - each adds operators to the table
    attention,
    elementwise,
    layers,
    lookups,
    norms,
    pools,
    recurrent,
    reductions,
    resizing,
    sampling,
    sequences,
    shapes,
    signals,
    ufuncs,
)
from registry.onnx.backend import Backend
from registry.onnx.model import load

__all__ = ["Backend", "load"]
