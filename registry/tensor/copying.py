"""The kernel that moves elements between any strides, and so between layouts."""

from collections.abc import Callable
from typing import Any

import numpy as np

from registry.backends import launcher, loader
from registry.backends.interface import Executor
from registry.codegen.recipe import Recipe
from registry.codegen.spec import Spec
from registry.core.dtypes import USUAL, Array, DType, as_dtype, as_pairs
from registry.core.keys import Isa, Key, Layout
from registry.formula.formula import Formula
from registry.tensor.layout import LaidOutArray, pieces

#: It takes a transform's arguments, so the native runtime sorts and merges its axes.
RECIPE = Recipe("copy", None)
_LAUNCHERS: dict[Any, Any] = {}
_IDENTITY = Formula(lambda x: x)
#: The prebuilt kernels that move the other dtypes.
_OF_SIZE = {1: DType.uint8, 2: DType.float16, 4: DType.int32, 8: DType.int64}


class Copier:
    """Makes calls of copy kernels. Ops that have none of their own use transpose's."""

    def __init__(
        self,
        executor: Executor,
        isa: Isa | None = None,
        address: Callable[[Spec], int] = loader.address,
        launchers: dict[Any, Any] = _LAUNCHERS,
    ) -> None:
        """`launchers` keeps what `address` has loaded."""
        self._executor, self._isa = executor, isa
        self._address, self._launchers = address, launchers

    def call(self, to: Array, source: Any, op: str = "transpose") -> Any:
        """`source` is a scalar, or an array of the same dtype that broadcasts to `to`."""
        if to.dtype == np.complex128:  # it moves as pairs, and a scalar must have equal parts
            is_array = isinstance(source, np.ndarray)
            return self.call(as_pairs(to), as_pairs(source) if is_array else source.real, op)
        device = self._executor.device
        isa = self._isa or device.backend.choose_isa()
        if (ready := self._launchers.get(name := (op, device.place, isa, to.dtype))) is None:
            dtype = as_dtype(to.dtype) if to.dtype.name in USUAL else _OF_SIZE[to.itemsize]
            spec = Spec(Key(op, device.place, dtype, Layout.plain, isa), RECIPE)
            trace = _IDENTITY.trace((to.dtype,))
            ready = launcher.make_launcher(self._address(spec), spec.symbol, trace, 1)
            self._launchers[name] = ready
        if isinstance(source, np.ndarray) and source.shape != to.shape:
            source = np.broadcast_to(source, to.shape, subok=True)
        return launcher.bind(ready, (source,), (to,), self._executor.native_device)

    def calls(self, to: LaidOutArray, source: LaidOutArray, op: str = "transpose") -> list[Any]:
        return [self.call(*pair, op) for pair in pieces(to, source) if pair[0].size]
