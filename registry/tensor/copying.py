"""The kernel that moves elements between any strides, and so between layouts."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from registry.backends import launcher, loader
from registry.backends.interface import Executor
from registry.codegen.recipe import Recipe
from registry.codegen.spec import Spec
from registry.core.dtypes import Array, DType, NumPyType, listed
from registry.core.keys import Isa, Key, Layout
from registry.formula.formula import Formula
from registry.tensor.layout import LaidOutArray, pieces

#: It takes a transform's arguments, so the native runtime sorts and merges its axes.
RECIPE = Recipe("copy", None)
_IDENTITY = Formula(lambda x: x)
_OF_SIZE = {2: DType.float16, 4: DType.int32, 8: DType.int64}


@cache
def _launcher(address: int, symbol: str, dtype: NumPyType) -> Any:
    return launcher.make_launcher(address, symbol, _IDENTITY.trace((dtype,)), 1)


class Copier(NamedTuple):
    """Makes calls of one op's copy kernel. Ops that have none of their own use transpose's."""

    executor: Executor
    isa: Isa | None = None
    op: str = "transpose"
    address: Callable[[Spec], int] = loader.address

    def call(self, to: Array, source: Any) -> Any:
        """Bind a copy from a scalar, or from an array of `to`'s dtype that broadcasts to it."""
        backend = self.executor.device.backend
        place, isa = backend.place, self.isa or backend.choose_isa()
        dtype = listed(to.dtype) or _OF_SIZE[to.itemsize]
        spec = Spec(Key(self.op, place, dtype, Layout.plain, isa), RECIPE)
        ready = _launcher(self.address(spec), spec.symbol, to.dtype)
        if isinstance(source, np.ndarray) and source.shape != to.shape:
            source = np.broadcast_to(source, to.shape, subok=True)
        return launcher.bind(ready, [source], [to], self.executor.native_hooks())

    def calls(self, to: LaidOutArray, source: LaidOutArray) -> Iterator[Any]:
        return (self.call(*pair) for pair in pieces(to, source) if pair[0].size)
