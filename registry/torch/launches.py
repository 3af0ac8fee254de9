"""Runs an Operator on real tensors, with torch's allocator, threads and current stream."""

import ctypes
import struct
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import torch

from registry.backends.native import native
from registry.core.errors import NoCompilerError, RegistryError
from registry.formula.batching import NotBatchable
from registry.formula.derived import Step
from registry.torch.forms import Slot, to_numpy
from registry.torch.operators import Numbers, Operator, Target, Tensors, allocate

#: Past this many, an Operator's launches are prepared anew.
_MOST_LAUNCHES = 1024
#: Stands in `Operator.launches` for launches that are kept by the values of the numbers too.
_BY_NUMBERS = object()


def _openmp_team() -> bytes | None:
    """The entry points of torch's own OpenMP runtime, as a kr_team (registry/native/pool.h)."""
    if not torch.backends.openmp.is_available():
        return None
    library = ctypes.CDLL(torch._C.__file__)
    names = "GOMP_parallel", "omp_get_max_threads", "omp_get_thread_num"
    return struct.pack("3P", *(ctypes.cast(library[k], ctypes.c_void_p).value for k in names))


_call = partial(native().call_in_team, _openmp_team())


def launch_for(operator: Operator, tensors: Tensors, numbers: Numbers) -> "Launch":
    """The launch for tensors of these types, strides and devices."""
    key: Any = tuple([(x.shape, x.stride(), x.dtype, x.device) for x in tensors])
    launch = known = operator.launches.get(key)
    if launch is _BY_NUMBERS:
        launch = operator.launches.get((key, *numbers))
    if launch is None:
        try:
            launch = Launch(operator, tensors, numbers)
        except RegistryError as error:
            raise operator.explained(error) from error.__cause__
        if len(operator.launches) >= _MOST_LAUNCHES:
            operator.launches.clear()
        if known or (numbers and not launch.is_elementwise):
            operator.launches[key], key = _BY_NUMBERS, (key, *numbers)
        operator.launches[key] = launch
    found: Launch = launch
    return found


def _filler(target: Target, numbers: int) -> Callable[[Tensors, Numbers], Any]:
    """`target.arguments`, but quicker."""
    patterns = (*target.args, *target.kwargs.values())
    if len(patterns) < 2 or any(type(each) in (list, tuple) for each in patterns):
        return target.arguments
    start, count, names = len(patterns), len(target.args), tuple(target.kwargs)
    pick = itemgetter(
        *(
            start + numbers * each.is_tensor + each.index_ if type(each) is Slot else k
            for k, each in enumerate(patterns)
        )
    )

    def fill(tensors: Tensors, numbers: Numbers) -> Any:
        values = pick((*patterns, *numbers, *tensors))
        return values[:count], dict(zip(names, values[count:], strict=False)) if names else {}

    return fill


class Launch:
    """All that can be settled before a call, given its tensors' types and strides."""

    def __init__(self, operator: Operator, tensors: Tensors, numbers: Numbers) -> None:
        results = allocate(operator, tensors, numbers)
        self._operator, self._written = operator, operator.written
        self.is_elementwise = operator.is_elementwise(tensors, numbers)
        #: What autograd.py has learned about calls like this one.
        self.notes: dict[Any, Any] = {}
        self._makers = [
            partial(torch.empty_strided, x.shape, x.stride(), dtype=x.dtype, device=x.device)
            for x in results
        ]
        target = operator.target(numbers)
        self._op, self._fill = target.op, _filler(target, len(numbers))
        self._is_sequence = len(results) != 1 or operator.returns_sequence(tensors, numbers)
        is_mixed = not all(x.is_cpu for x in tensors)
        self._scalars = [k for k, x in enumerate(tensors) if is_mixed and x.is_cpu and not x.ndim]
        self._compute = self._call_op
        if self.is_elementwise and operator.parent:
            self._plan_sums(tensors, numbers, results)

    def _plan_sums(self, tensors: Tensors, numbers: Numbers, results: Tensors) -> None:
        """An elementwise kernel fills one shape. It adds up a smaller result as it goes."""
        whole = self._operator.whole_shape(tensors, numbers)
        self._rank = len(whole)
        self._sums = [
            (k, self._operator.then("sum", (), [k]).target(numbers).op)
            for k, each in enumerate(results)
            if (1,) * (self._rank - each.ndim) + tuple(each.shape) != whole
        ]
        if self._sums or any(each.ndim != self._rank for each in results):
            self._compute = self._call_summing

    def run(self, tensors: Tensors, numbers: Numbers) -> list[Any]:
        results = [make() for make in self._makers]
        arrays = [each.data for each in tensors]  # which never require a gradient
        for k in self._scalars:  # torch lets one on the CPU stand beside a GPU's tensors
            arrays[k] = np.array(arrays[k].item(), to_numpy(arrays[k].dtype))[()]
        try:
            self._compute(arrays, numbers, results)
        except (NoCompilerError, NotBatchable):
            if not (substitute := self._substitute(tensors, numbers)):
                raise
            substitute(arrays, numbers, results)
            self._compute = substitute
        except RegistryError as error:
            raise self._operator.explained(error) from error.__cause__
        if self._written:
            torch.autograd.graph.increment_version([tensors[k] for k in self._written])
        return results

    def _call_op(self, arrays: Tensors, numbers: Numbers, results: Tensors) -> None:
        args, kwargs = self._fill(arrays, numbers)
        if self._written:
            kwargs["out"] = self._operator.out_for(results)
        else:
            kwargs["out"] = tuple(results) if self._is_sequence else results[0]
        _call(self._op, args, kwargs)

    def _call_summing(self, arrays: Tensors, numbers: Numbers, results: Tensors) -> None:
        args, kwargs = self._fill(arrays, numbers)
        views = [x if x.ndim == self._rank else x[(None,) * (self._rank - x.ndim)] for x in results]
        outs = views.copy()
        for k, _ in self._sums:
            outs[k] = ...
        if not self._sums:
            _call(self._op, args, kwargs | {"out": tuple(outs)})
        for k, op in self._sums:
            _call(op, args, kwargs | {"out": (*outs, views[k])})
            outs = [...] * len(outs)

    def _substitute(self, tensors: Tensors, numbers: Numbers) -> Any:
        """Another way to the results, by kernels that a pack is likelier to have. None if none."""
        parent, step = self._operator.parent, (self._operator.steps or [Step("pure")])[-1]
        if parent and step.kind == "vmap":
            return partial(_item_by_item, parent, step)
        if not (parent and step.kind == "vjp"):
            return None
        given = tensors[: parent.count]
        floats = tuple(k for k, each in enumerate(given) if each.is_floating_point())
        results = tuple(range(len(parent.types(given, numbers))))
        wider = step._replace(arrays=floats)
        wider = wider._replace(results=results) if wider == step else wider
        return wider != step and partial(_among_more, parent, step, wider)


def run(operator: Operator, tensors: Tensors, numbers: Numbers) -> list[Any]:
    return launch_for(operator, tensors, numbers).run(tensors, numbers)


def _item_by_item(
    parent: Operator, step: Step, tensors: Tensors, numbers: Numbers, results: Tensors
) -> None:
    for position in range(len(results[0])):
        items = [x[position] if k in step.arrays else x for k, x in enumerate(tensors)]
        for result, own in zip(results, run(parent, items, numbers), strict=True):
            result[position] = own


def _among_more(
    parent: Operator, step: Step, wider: Step, tensors: Tensors, numbers: Numbers, results: Tensors
) -> None:
    """Take some gradients from a kernel that gives more of them, or takes more douts."""
    given, douts = tensors[: parent.count], tensors[parent.count :]
    if wider.results != step.results:
        known = dict(zip(step.results, douts, strict=True))
        douts = [
            known[k] if k in known else douts[0].new_zeros(shape, dtype=dtype)
            for k, (shape, dtype) in enumerate(parent.types(given, numbers))
        ]
    made = run(parent.then(*wider), [*given, *douts], numbers)
    for result, k in zip(results, step.arrays, strict=True):
        result.copy_(made[wider.arrays.index(k)])
