"""The launch plans of a template op's eager calls, by the signature of their arguments.

A signature is all that planning can depend on: each array's dtype, shape and strides, every other
argument's value, and the thread count or the device. registry/native/replay.c reads it, and runs
the plan.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from registry.backends.interface import Executor
from registry.backends.native import native
from registry.core import forks
from registry.core.errors import RegistryError
from registry.dispatch.runner import Args, Kwargs
from registry.tensor.recording import NotReusable, Recorded, RecordingSite
from registry.tensor.site import Site

Bind = Callable[[Site, Args, Kwargs], Any]

#: Past either limit, an op's oldest plans are dropped.
_MOST_PLANS, _MOST_BYTES = 1024, 2**24
#: Enough for some thousands of arrays.
_LONGEST_SIGNATURE = 2**19


class LaunchPlans:
    """A call is recorded when its signature comes a second time, so a one-off pays nothing."""

    def __init__(
        self, names: Sequence[str], arrays: Collection[str], run_time: Mapping[str, type]
    ) -> None:
        """Of the parameters' `names`, kernels alone read the `arrays` and `run_time` scalars."""
        self._names, self._arrays, self._run_time = names, {*arrays, "out"}, dict(run_time)
        #: None marks a signature that has no plan.
        self._plans: dict[bytes, Recorded | None] = {}
        self._sizes: dict[bytes, int] = {}
        self._seen: set[int] = set()
        self._lock = forks.lock()
        self.replay = partial(native().replay, self._plans, self._run_time)

    def note(self, bind: Bind, executor: Executor, args: Args, kwargs: Kwargs) -> None:
        """Take note of a call that has succeeded. `bind` plans it on a site."""
        signature = native().signature(self._run_time, args, kwargs, executor.native_device)
        if signature is NotImplemented or signature in self._plans or executor.is_capturing():
            return
        if hash(signature) not in self._seen:
            if len(self._seen) >= 4 * _MOST_PLANS:
                self._seen.clear()
            self._seen.add(hash(signature))
        elif len(signature) <= _LONGEST_SIGNATURE and self._lock.acquire(blocking=False):
            try:
                self._keep(
                    signature, self._record(signature, bind, RecordingSite(executor), args, kwargs)
                )
            finally:
                self._lock.release()

    def _record(
        self, signature: bytes, bind: Bind, site: RecordingSite, args: Args, kwargs: Kwargs
    ) -> Recorded | None:
        try:
            own = tuple(map(partial(self._placeholders, site), self._names, args))
            named = {name: self._placeholders(site, name, each) for name, each in kwargs.items()}
            recorded = site.recorded(bind(site, own, named))
        except (NotReusable, RegistryError):  # a kernel for a copy may need a missing compiler
            return None
        # Another thread may have changed a list, or the thread count.
        is_same = native().signature(self._run_time, own, named, site.device) == signature
        return recorded if is_same else None

    def _placeholders(self, site: RecordingSite, name: str, value: Any) -> Any:
        if name in self._run_time:
            return site.scalar(self._run_time[name])
        if isinstance(value, list | tuple):
            return type(value)([self._placeholders(site, name, each) for each in value])
        if not isinstance(value, np.ndarray):
            return value
        if name not in self._arrays:  # planning would read its elements
            raise NotReusable
        return site.argument(value, is_output=name == "out")

    def _keep(self, signature: bytes, recorded: Recorded | None) -> None:
        self._sizes[signature] = len(signature) + (recorded.nbytes if recorded else 0)
        self._plans[signature] = recorded
        excess = sum(self._sizes.values()) - _MOST_BYTES
        while len(self._plans) > 1 and (excess > 0 or len(self._plans) > _MOST_PLANS):
            oldest = next(iter(self._plans))
            excess -= self._sizes.pop(oldest)
            del self._plans[oldest]
