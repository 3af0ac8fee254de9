"""Runs ops on Tensors in any layout, on one ISA or on CUDA, and checks what layouts promise."""

from dataclasses import dataclass

import numpy as np

import registry
from registry import Layout, Tensor, ops
from registry.tensor.layout import BLOCKS, LaidOutArray
from support.arrays import fenced
from support.stand_ins import wide_vectors

LAYOUTS = list(Layout)


def physical(x, layout):
    """The memory of an NCHW array in a layout, from the layouts' definitions."""
    if layout not in BLOCKS:
        return np.ascontiguousarray(x.transpose(0, 2, 3, 1)) if layout == "nhwc" else x.copy()
    (n, c, h, w), block = x.shape, BLOCKS[layout]
    memory = np.zeros((n, -(-c // block), h, w, block), x.dtype)
    for channel in range(c):
        memory[:, channel // block, :, :, channel % block] = x[:, channel]
    return memory


def logical(tensor):
    """Its values, after checking that its padding is zero."""
    laid = tensor.to("cpu")._laid
    if not laid.block:
        return laid.array
    n, blocks, h, w, block = laid.array.shape
    lanes = laid.array.transpose(0, 1, 4, 2, 3).reshape(n, blocks * block, h, w)
    end = laid.first_lane + laid.channels
    assert laid.shares_last_block or not lanes[:, end:].any(), "the padding is not zero"
    return lanes[:, laid.first_lane : end]


@dataclass
class Target:
    name: str  # an ISA, "cuda", or "wide" for AVX-512's sources on portable primitives
    at_end: bool = False

    @property
    def place(self):
        return "cuda" if self.name == "cuda" else "cpu"

    def put(self, x, layout="plain"):
        """Guard pages touch its start and its end by turns."""
        if x is None:
            return None
        layout, self.at_end = Layout(layout if x.ndim == 4 else "plain"), not self.at_end
        memory = fenced(physical(x, layout), self.at_end)
        array = memory.transpose(0, 3, 1, 2) if layout == "nhwc" else memory
        return Tensor(LaidOutArray(array, layout, x.shape[1] if x.ndim == 4 else 0)).to(self.place)

    def junk(self, shape, dtype, layout="plain"):
        return self.put(np.full(shape, 77, dtype), layout)

    def kernel(self, op, first):
        isa = None if self.name == "cuda" else self.name
        return registry.lookup(op, self.place, first.dtype, first.layout, isa)

    def __call__(self, op, *args, **kwargs):
        if self.name == "wide":
            return wide_vectors(getattr(ops, op))(*args, **kwargs)
        return self.kernel(op, args[0][0] if op == "concat" else args[0])(*args, **kwargs)

    def check(self, op, args, kwargs, like, rng):
        """The op's values, from a new result in the first argument's layout or an `out` in any."""
        if rng.random() < 0.3:
            result = self(op, *args, **kwargs)
            assert result.layout == (args[0].layout if like.ndim == 4 else "plain")
        else:
            layout = args[0].layout if rng.random() < 0.6 else pick(rng, LAYOUTS)
            out = self.junk(like.shape, args[0]._array.dtype, layout)
            result = self(op, *args, **kwargs, out=out)
            assert result is out
        assert (result.shape, result.dtype) == (like.shape, args[0].dtype)
        return logical(result)


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def assert_near(got, exact, note=""):
    """The relative L2 error is at most 1e-5, or for the other types a few roundings."""
    bound = {"float32": 1e-5, "float64": 1e-14, "float16": 2**-11, "bfloat16": 2**-8}[
        got.dtype.name
    ]
    assert got.shape == exact.shape, note
    error = np.linalg.norm((got.astype(np.float64) - exact).ravel())
    assert error <= bound * np.linalg.norm(exact.ravel()), note
