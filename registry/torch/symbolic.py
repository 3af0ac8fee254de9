"""Shapes of results when torch's sizes are symbols, as under `torch.compile(dynamic=True)`."""

from collections.abc import Sequence
from typing import Any

import torch

from registry.core.dtypes import Shape

_TYPES = {torch.SymInt: int, torch.SymFloat: float}


def is_symbolic(shapes: Sequence[Shape], numbers: Sequence[Any]) -> bool:
    return any(type(each) in _TYPES for own in (*shapes, numbers) for each in own)


def samples(numbers: Sequence[Any]) -> list[Any]:
    """Numbers of the same types, for work that does not depend on their values."""
    return [_TYPES[type(each)](1) if type(each) in _TYPES else each for each in numbers]


def pinned(numbers: Sequence[Any]) -> list[Any]:
    """Their present values, which the captured program is then specialized on."""
    return [_TYPES[type(each)](each) if type(each) in _TYPES else each for each in numbers]
