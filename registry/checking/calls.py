"""Calls an op on a case's arrays, placed as the case says, and fetches the results."""

from typing import Any

import numpy as np

from registry.checking.catalogue import Case
from registry.checking.expectation import as_list, mapped
from registry.checking.memory import Buffer, poison
from registry.core.dtypes import Array, NumPyType, Shape
from registry.core.errors import CheckError
from registry.core.keys import Key, Layout
from registry.dispatch.custom import allocate_scratch
from registry.dispatch.runner import Args, Kwargs, Runner
from registry.tensor.asarray import asarray
from registry.tensor.site import Site
from registry.tensor.tensor import Tensor

_POISONS = (0x7B, 0xEC)  # large and finite in every float type


def unwritten(case: Case, shape: Shape, dtype: NumPyType) -> Array:
    """What an output holds before the call."""
    return poison(shape, dtype, _POISONS[case.way == "start"])


def call(
    engine: Runner, case: Case, args: Args, kwargs: Kwargs, blanks: list[Any], many: bool
) -> list[Any] | None:
    """Run the op on placed arguments, and return its results, or None if the case does not apply.

    `blanks` has the first contents of each output, or None for a result that is no array.
    """
    if case.key.layout == Layout.plain:
        return _in_buffers(engine, case, (args, kwargs), blanks, many)
    return _in_layout(engine, case.key, args, kwargs)


def _in_buffers(
    engine: Runner, case: Case, given: Any, blanks: list[Any], many: bool
) -> list[Any] | None:
    inputs: list[Buffer] = []

    def placed(array: Array) -> Buffer:
        return Buffer(array, case.key.place, case.way == "strided", case.way != "start")

    def argument(array: Array) -> Any:
        inputs.append(placed(array))
        return inputs[-1].argument

    args, kwargs = mapped(argument, given)
    outputs = {k: placed(each) for k, each in enumerate(blanks) if each is not None}
    if case.way == "overlap":
        first = min(outputs)
        wanted = blanks[first].shape, blanks[first].dtype
        alike = [each for each in inputs if (each.values().shape, each.values().dtype) == wanted]
        if not alike:
            return None
        inputs.remove(shared := alike[case.turn % len(alike)])
        outputs[first] = shared
    outs = tuple(outputs[k].argument if k in outputs else None for k in range(len(blanks)))
    scratch: list[Buffer] = []

    def poisoned(site: Site, shape: Shape, dtype: NumPyType) -> Array:
        junk = poison(shape, dtype, 0xFF if case.way == "start" else _POISONS[0])  # 0xFF is NaN
        scratch.append(Buffer(junk, case.key.place, False, case.way != "start"))
        return site.output(scratch[-1].argument, "scratch")

    token = allocate_scratch.set(poisoned)
    try:
        engine.call(args, {**kwargs, "out": outs if many else outs[0]})
    finally:
        allocate_scratch.reset(token)
    if any(each.was_written(inside=False) for each in scratch):
        raise CheckError("memory beside a scratch array was written to")
    if any(each.was_written(inside=True) for each in inputs):
        raise CheckError("an input was written to")
    if any(each.was_written(inside=False) for each in outputs.values()):
        raise CheckError("memory beside an output was written to")
    return [outputs[k].values() if k in outputs else None for k in range(len(blanks))]


def _in_layout(engine: Runner, key: Key, args: Args, kwargs: Kwargs) -> list[Any] | None:
    def placed(x: Array) -> Tensor:
        return asarray(x, key.place, key.layout if x.ndim == 4 else None)

    if np.ndim(as_list(args[0])[0]) != 4:
        return None
    results = as_list(engine.call(*mapped(placed, (args, kwargs))))
    return [None if each is None else each.numpy() for each in results]
