"""Runs an Operator on real tensors, with torch's allocator, threads and current stream."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd import forward_ad

from registry.backends.interface import HOST
from registry.backends.native import native
from registry.core.errors import NoCompilerError, RegistryError
from registry.core.keys import Place
from registry.dispatch.op import dispatcher_of
from registry.formula.derivatives.batching import NotBatchable
from registry.formula.derivatives.derived import Step
from registry.tensor import exchange
from registry.torch.forms import Slot, to_numpy
from registry.torch.operators import Numbers, Operator, Target, Tensors, allocate

#: Past this many signatures, a table of launches starts anew.
MOST_SIGNATURES = 1024
_LARGE_BYTES = 4 * 2**20


def _openmp_team() -> bytes | None:
    """The entry points of torch's own OpenMP runtime, as a kr_team (registry/native/pool.h)."""
    if not torch.backends.openmp.is_available():
        return None
    library = ctypes.CDLL(torch._C.__file__)
    names = "GOMP_parallel", "omp_get_max_threads", "omp_get_thread_num"
    return struct.pack("3P", *(ctypes.cast(library[k], ctypes.c_void_p).value for k in names))


class _Torch(NamedTuple):
    """What C needs of torch. registry/native/torch_calls.c reads it by position."""

    #: Functions that each give the object beside them while no mode or transform is watching.
    guards: list[tuple[Callable[[], Any], Any]]
    is_grad_enabled: Any = torch.is_grad_enabled
    tensor: type = torch.Tensor
    parameter: type = torch.nn.Parameter
    table: Any = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    is_neg: Any = torch.Tensor.is_neg
    is_conj: Any = torch.Tensor.is_conj
    requires_grad: str = "requires_grad"
    empty_like: Any = torch.empty_like
    team: bytes | None = _openmp_team()


_TORCH = _Torch(
    [
        (torch._C._len_torch_dispatch_stack, 0),  # noqa: SLF001
        (torch._C._is_torch_function_mode_enabled, False),  # noqa: SLF001
        (torch._C._are_functorch_transforms_active, False),  # noqa: SLF001
        (torch._C._is_tracing, False),  # noqa: SLF001
        (partial(vars(torch.autograd.profiler).get, "_is_profiler_enabled"), False),
        (partial(vars(forward_ad).get, "_current_level"), -1),
    ]
)
#: From (whether numbers count by their values, args[, kwargs]) to all that a call depends on. It
#: gives None unless torch's dispatcher would only take the call to autograd and to the kernel.
signature = partial(native().torch_signature, _TORCH)


class _Plan(NamedTuple):
    """A launch for C, which reads it by position.

    Its *pool* is the call's values, then the new results, then the constants. A pattern is nested
    tuples, lists and dicts of positions in that.
    """

    #: For each result: a function that allocates it, or the position of a tensor that it is like.
    makers: tuple[Any, ...]
    #: The positions of the large results on the CPU.
    large: tuple[int, ...]
    constants: tuple[Any, ...]
    #: Each is a Runner, and the patterns of its arguments and keywords.
    calls: tuple[tuple[Any, Any, Any], ...]
    written: tuple[int, ...]
    returned: Any
    #: Does the work of any call that is not warm yet. It takes the pool, and None or the same with
    #: a NumPy view of each tensor that C could read.
    in_python: Callable[[tuple[Any, ...], Any], None]
    #: On the CPU, a list of one item, where C keeps its NumPy views between calls.
    spare_views: list[Any] | None
    torch: _Torch = _TORCH


class Result(NamedTuple):
    """Stands for one of a launch's results, as a Slot does for an argument."""

    index_: int


#: A call's tensors, its numbers and its results.
_Call = tuple[Tensors, Numbers, Tensors]


def _type_of(tensor: Any) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


class Launch:
    """An Operator's call on tensors of given types and strides, with all that is known ahead."""

    def __init__(self, operator: Operator, tensors: Tensors, numbers: Numbers) -> None:
        self.operator, self._given = operator, list(map(_type_of, tensors))
        try:
            self._made = list(map(_type_of, allocate(operator, tensors, numbers)))
            #: Whether it serves any other values of the numbers too.
            self.takes_any_numbers = not numbers or operator.takes_any_numbers(tensors, numbers)
            self._targets = self._with_outputs(tensors, numbers)
        except RegistryError as error:
            raise operator.explained(error) from error.__cause__
        self._is_on_host = all(x.is_cpu for x in tensors)
        self._is_mixed = not self._is_on_host and any(x.is_cpu for x in tensors)
        self._substitute: Any = None

    @property
    def results(self) -> list[Result]:
        return list(map(Result, range(len(self._made))))

    def _with_outputs(self, tensors: Tensors, numbers: Numbers) -> list[Target]:
        """The calls to make, each with the results that it fills as its `out`."""
        operator, results = self.operator, self.results
        target, smaller = operator.target(numbers), []
        if operator.parent and operator.is_elementwise(tensors, numbers):
            whole = operator.whole_shape(tensors, numbers)
            smaller = [k for k, (shape, *_) in enumerate(self._made) if shape != whole]
        if any(self._made[k][2].is_complex for k in smaller):  # an elementwise kernel sums reals
            target, smaller = operator.then("shaped").target(numbers), []
        if not smaller:
            out = (*results, *(Slot(True, k) for k in operator.written))
            is_sequence = len(out) != 1 or operator.returns_sequence(tensors, numbers)
            return [target.with_out(out if is_sequence else out[0])]
        # An elementwise kernel fills one shape, and can add up one smaller result as it goes.
        outs = [... if k in smaller else each for k, each in enumerate(results)]
        dropped = [...] * len(outs)
        return [
            operator.then("sum", (), [k])
            .target(numbers)
            .with_out((*(outs if k == smaller[0] else dropped), results[k]))
            for k in smaller
        ]

    def function(
        self, tensors: Sequence[int], numbers: Sequence[int], count: int, returned: Any
    ) -> Callable[..., Any]:
        """A native function of `count` values, among which its arguments have these positions.

        It gives what `returned` has in its place: nested tuples of Results, Slots and None.
        """
        constants: list[Any] = []
        end = count + len(self._made)

        def placed(pattern: Any) -> Any:
            if type(pattern) is Slot:
                return (tensors if pattern.is_tensor else numbers)[pattern.index_]
            if type(pattern) is Result:
                return count + pattern.index_
            if type(pattern) is dict:
                return {name: placed(each) for name, each in pattern.items()}
            if type(pattern) in (list, tuple):
                return type(pattern)(map(placed, pattern))
            constants.append(pattern)
            return end + len(constants) - 1

        def parted(pool: tuple[Any, ...]) -> _Call:
            return [pool[k] for k in tensors], [pool[k] for k in numbers], pool[count:end]

        def in_python(pool: tuple[Any, ...], views: Any) -> None:
            is_read = views and not any(map(torch.is_tensor, views))
            self._compute(parted(pool), parted(views) if is_read else None)

        place = Place.cpu if self._is_on_host else Place.cuda
        calls = tuple(
            (dispatcher_of(op).runner(place), placed(args), placed(kwargs))
            for op, args, kwargs in ([] if self._is_mixed else self._targets)
        )
        makers = tuple(
            tensors[self._given.index(own)]
            if own in self._given and 0 not in own[0]
            else partial(torch.empty_strided, *own[:2], dtype=own[2], device=own[3])
            for own in self._made
        )
        written, picks = tuple(tensors[k] for k in self.operator.written), placed(returned)
        spare = [None] if self._is_on_host else None
        large = tuple(
            count + k
            for k, (shape, _, dtype, _) in enumerate(self._made)
            if self._is_on_host and shape.numel() * dtype.itemsize >= _LARGE_BYTES
        )
        plan = _Plan(makers, large, tuple(constants), calls, written, picks, in_python, spare)
        return partial(native().torch_launch, plan)

    def _compute(self, call: _Call, on_views: _Call | None) -> None:
        """Fill the results by way of the runners' Python, which also warms them."""
        tensors, numbers, results = call
        arrays = [each.data for each in tensors]  # which never require a gradient
        for each in () if on_views else tensors:  # C must learn to read a Parameter too
            exchange.admit(each, np.empty(0, to_numpy(each.dtype)), HOST)
        try:
            if self._substitute:
                self._substitute(arrays, numbers, results)
            else:
                self._call(*on_views or (arrays, numbers, results))
        except (NoCompilerError, NotBatchable):
            if self._substitute or not (found := _substitute(self.operator, tensors, numbers)):
                raise
            found(arrays, numbers, results)
            self._substitute = found
        except RegistryError as error:
            raise self.operator.explained(error) from error.__cause__
        torch.autograd.graph.increment_version([tensors[k] for k in self.operator.written])

    def _call(self, arrays: Tensors, numbers: Numbers, results: Tensors) -> None:
        if self._is_mixed:  # torch lets a lone number on the CPU stand beside a GPU's tensors
            arrays = [
                np.array(x.item(), to_numpy(x.dtype))[()] if x.is_cpu and not x.ndim else x
                for x in arrays
            ]

        def taken(own: Any) -> Any:
            if type(own) is Result:
                return results[own.index_]
            return arrays[own.index_] if type(own) is Slot else own

        for target in self._targets:
            args, kwargs = target.arguments(arrays, numbers)
            out = target.kwargs["out"]
            kwargs["out"] = tuple(map(taken, out)) if type(out) is tuple else taken(out)
            dispatcher_of(target.op).call(*args, **kwargs)


def _substitute(operator: Operator, tensors: Tensors, numbers: Numbers) -> Any:
    """Another way to the results, by kernels that a pack is likelier to have. None if none."""
    parent, step = operator.parent, (operator.steps or [Step("pure")])[-1]
    if parent and step.kind == "vmap":
        return partial(_item_by_item, parent, step)
    if not (parent and step.kind == "vjp"):
        return None
    given = tensors[: parent.count]
    floats = tuple(
        k for k, each in enumerate(given) if each.is_floating_point() or each.is_complex()
    )
    results = tuple(range(len(parent.types(given, numbers))))
    wider = step._replace(arrays=floats)
    wider = wider._replace(results=results) if wider == step else wider
    return wider != step and partial(_among_more, parent, step, wider)


def run(operator: Operator, tensors: Tensors, numbers: Numbers) -> list[Any]:
    """The results of a call that autograd is not to see."""
    values, known = (*tensors, *numbers), operator.launches
    key: Any = tuple(map(_type_of, tensors))
    if not (function := known.get(key) or known.get((key, *numbers))):
        launch, positions = Launch(operator, tensors, numbers), range(len(values))
        own = positions[: len(tensors)], positions[len(tensors) :]
        function = launch.function(*own, len(values), launch.results)
        if len(known) >= MOST_SIGNATURES:
            known.clear()
        known[key if launch.takes_any_numbers else (key, *numbers)] = function
    results: list[Any] = function(*values)
    return results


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
