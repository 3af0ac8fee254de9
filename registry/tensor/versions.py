"""Tells torch of writes to its tensors, so that autograd refuses a saved one that has changed."""

import sys
from collections.abc import Sequence
from typing import Any

from registry.tensor.tensor import Tensor, torch_tensors_of


def torch_tensors(value: Any) -> Sequence[Any]:
    """The torch tensors whose memory is that of an array, or of a tuple or list of arrays."""
    if isinstance(value, Tensor):
        return torch_tensors_of(value)
    if isinstance(value, (tuple, list)):
        return [tensor for each in value for tensor in torch_tensors(each)]
    return [value] if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())) else []


def mark_written(tensors: Sequence[Any]) -> None:
    """Raise the version of each. An inference tensor has none, and torch passes over it."""
    if tensors:
        sys.modules["torch"].autograd.graph.increment_version(tensors)
