"""What the sites that record a call have in common (recording.py and taped_site.py)."""

from typing import Any

from registry.backends.interface import Executor
from registry.core.dtypes import Array
from registry.tensor import transfer
from registry.tensor.site import Site


class StandInSite(Site):
    """A Site whose arrays have no memory yet, so that even a copy or a fill must be a launch."""

    plans = True

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self.place, self.device = executor.device.place, executor.native_device
        super().__init__()

    def copy(self, to: Array, source: Any) -> None:
        if to.dtype == source.dtype:
            super().copy(to, source)
        else:
            self.steps.append(transfer.converting_call(to, source, self.executor))

    def clear(self, array: Array) -> None:
        self.steps.append(self.copier.call(array, array.dtype.type(0)))
