"""The launch plans of eager calls of a template op or an array formula, by their signature.

A signature is all that planning can depend on: each array's dtype, shape and strides, every other
argument's value, and the thread count or the device. registry/native/replay.c reads it, and runs
the plan.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import repeat
from typing import Any

import numpy as np

from registry.backends.interface import Executor
from registry.backends.native import native
from registry.core import forks
from registry.core.errors import RegistryError
from registry.dispatch.runner import Args, Kwargs
from registry.tensor.call_numbers import CallNumbers
from registry.tensor.recording import NotReusable, Recorded, RecordingSite
from registry.tensor.site import Site

Bind = Callable[[Site, Args, Kwargs], Any]
_Key = bytes | tuple[bytes, int]

#: Past either limit, an op's oldest plans are dropped.
_MOST_PLANS, _MOST_BYTES = 1024, 2**24
#: The open plans for one signature, and the latest choices among them that C repeats by itself.
_MOST_WAYS, _MOST_CHOICES = 8, 256
#: Enough for some thousands of arrays.
_LONGEST_SIGNATURE = 2**19


class LaunchPlans:
    """An op's recorded plans. A call is recorded when its signature comes a second time.

    A formula whose numbers keep changing also gets *open* plans, which serve any values of them
    that take the function the same way.
    """

    def __init__(
        self,
        names: Sequence[str],
        arrays: Collection[str],
        run_time: Mapping[str, type] | None = None,
    ) -> None:
        """Of the parameters' `names`, kernels alone read the `arrays` and `run_time` scalars.

        A formula declares no such scalars, since only its trace tells which they are.
        """
        self._names, self._arrays, self._run_time = names, {*arrays, "out"}, dict(run_time or {})
        #: By signature, or for an open plan by `_open_keys`. None marks a call that has no plan.
        self._plans: dict[_Key, Recorded | None] = {}
        self._sizes: dict[_Key, int] = {}
        #: By the hash of a key: how many calls Python has planned.
        self._seen: Counter[int] = Counter()
        self._lock = forks.lock()
        self._choose = None
        if run_time is None:
            self._choose = lru_cache(_MOST_CHOICES)(partial(_choose, self._plans))
        self.replay = partial(native().replay, self._plans, self._choose, self._run_time)

    def note(self, bind: Bind, executor: Executor, args: Args, kwargs: Kwargs) -> None:
        """Take note of a call that has succeeded. `bind` plans it on a site."""
        signature = native().signature(self._run_time, args, kwargs, executor.native_device)
        if signature is NotImplemented or signature in self._plans or executor.is_capturing():
            return
        key: _Key | None = signature
        numbers = None
        if self._count(signature) == 1:
            numbers = _numbers_in(args, kwargs) if self._choose else {}
            key = self._free_key(signature, len(numbers)) if numbers else None
        if key and len(signature) <= _LONGEST_SIGNATURE and self._lock.acquire(blocking=False):
            try:
                site = RecordingSite(executor)
                site.numbers = numbers and CallNumbers(numbers, partial(site.scalar, int))
                self._keep(key, len(signature), self._record(signature, bind, site, args, kwargs))
            finally:
                self._lock.release()

    def _count(self, key: _Key) -> int:
        if len(self._seen) >= 4 * _MOST_PLANS:
            self._seen.clear()
        self._seen[hash(key)] += 1
        return self._seen[hash(key)]

    def _free_key(self, signature: bytes, numbers: int) -> _Key | None:
        """The key for a new open plan, if it is time for one.

        Each comes after twice as many new values as the last, since a plan may serve only one.
        """
        keys = list(_open_keys(signature, numbers))
        is_time = (count := self._count(keys[0])) > 1 and count.bit_count() == 1
        return next((each for each in keys if each not in self._plans), None) if is_time else None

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

    def _keep(self, key: _Key, key_bytes: int, recorded: Recorded | None) -> None:
        self._sizes[key] = key_bytes + (recorded.nbytes if recorded else 0)
        self._plans[key] = recorded
        excess = sum(self._sizes.values()) - _MOST_BYTES
        while len(self._plans) > 1 and (excess > 0 or len(self._plans) > _MOST_PLANS):
            oldest = next(iter(self._plans))
            excess -= self._sizes.pop(oldest)
            del self._plans[oldest]
        if self._choose:
            self._choose.cache_clear()


def _numbers_in(args: Args, kwargs: Kwargs) -> dict[int | str, Any]:
    """By position or name, the arguments whose bits end a signature."""
    given: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    return {k: x for k, x in given if type(x) in (int, float) or isinstance(x, np.generic)}


def _open_keys(signature: bytes, numbers: int) -> Iterator[_Key]:
    return zip(repeat(signature[: -8 * numbers]), range(_MOST_WAYS))


def _choose(plans: dict[_Key, Recorded | None], signature: bytes, *numbers: Any) -> Any:
    """The open plan that serves a call and what it derives from the numbers, or None."""
    for key in _open_keys(signature, len(numbers)):
        recorded = plans.get(key)
        if recorded and recorded.derive and (derived := recorded.derive(numbers)) is not None:
            return recorded, *derived
    return None
