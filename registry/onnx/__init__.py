"""ONNX models as graphs. This needs the `onnx` package: install the extra of that name."""

from registry.onnx.backend import Backend
from registry.onnx.model import load

__all__ = ["Backend", "load"]
