"""An array formula of Dask arrays runs on each chunk, where the formula keeps the chunks apart."""

import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from registry.core.dtypes import Shape, phantom_array
from registry.core.errors import ArgumentError, RegistryError
from registry.formula.independence import Batch, arithmetic_of, batch_along
from registry.formula.recorder.array_trace import ArrayTrace


def apply(
    name: str,
    operands: dict[str, Any],
    function: Callable[..., Any],
    trace_for: Callable[[Sequence[Any]], ArrayTrace],
    dims: Mapping[str, Sequence[Any]],
) -> Any:
    """Map a formula over Dask's chunks. `function` and `trace_for` take the array operands.

    `dims` has the names of the axes of any that came from xarray.
    """
    dask, module = sys.modules["dask"], sys.modules["dask.array"]
    arrays = {
        k: each if isinstance(each, module.Array) else module.from_array(each, chunks=-1)
        for k, each in enumerate(operands.values())
        if hasattr(each, "shape")
    }
    if any(size != size for each in arrays.values() for size in each.shape):
        raise ArgumentError(f"{name} needs its arrays' sizes; call .compute_chunk_sizes() first")

    def traced(shapes: dict[int, Shape]) -> ArrayTrace:
        return trace_for([phantom_array(shapes[k], arrays[k].dtype) for k in arrays])

    whole = traced({k: each.shape for k, each in arrays.items()})
    batches: list[Batch] = []
    refusals = []
    for k in arrays:
        for axis in range(arrays[k].ndim):
            if arrays[k].numblocks[axis] == 1 or any(b.inputs.get(k) == axis for b in batches):
                continue
            own = list(operands)[k]
            how = f"chunk({{{dims[own][axis]!r}" if own in dims else f"rechunk({{{axis}"
            refusals.append(
                ArgumentError(
                    f"{name} needs all of axis {axis} of {own} at once, and Dask has it in "
                    f"{arrays[k].numblocks[axis]} chunks; rechunk it with {own}.{how}: -1}})"
                )
            )
            if (batch := batch_along(whole, k, axis, len(operands))) is None:
                raise refusals[-1]
            chunks = arrays[k].chunks[axis]
            arrays |= {j: arrays[j].rechunk({at: chunks}) for j, at in batch.inputs.items()}
            batches.append(batch)
    cuts = [arrays[k].chunks[axis] for each in batches for k, axis in [*each.inputs.items()][:1]]

    def block_shapes(sizes: Sequence[int]) -> tuple[dict[int, Shape], list[Shape]]:
        inputs = {k: list(each.shape) for k, each in arrays.items()}
        results = [list(shape) for shape, _ in whole.types]
        for batch, size in zip(batches, sizes, strict=True):
            for k, axis in batch.inputs.items():
                inputs[k][axis] = size
            for shape, axis in zip(results, batch.results, strict=True):
                shape[axis] = size
        return {k: tuple(each) for k, each in inputs.items()}, list(map(tuple, results))

    for sizes in itertools.product(*map(set, cuts)) if batches else ():
        inputs, results = block_shapes(sizes)
        try:
            part = traced(inputs)
        except RegistryError:
            raise refusals[0] from None
        if [shape for shape, _ in part.types] != results or arithmetic_of(part) != arithmetic_of(
            whole
        ):
            raise refusals[0]

    blocks, count = {k: each.to_delayed() for k, each in arrays.items()}, len(whole.results)

    def joined(at: tuple[int, ...]) -> list[Any]:
        """The results for the chunks whose first positions, one for each batch, are these."""
        if len(at) < len(batches):
            parts = zip(*(joined((*at, k)) for k in range(len(cuts[len(at)]))), strict=True)
            return list(map(module.concatenate, map(list, parts), batches[len(at)].results))
        where = {k: [0] * each.ndim for k, each in arrays.items()}
        for batch, position in zip(batches, at, strict=True):
            for k, axis in batch.inputs.items():
                where[k][axis] = position
        made = dask.delayed(function)(*(blocks[k][tuple(where[k])] for k in arrays))
        shapes = block_shapes([own[k] for own, k in zip(cuts, at, strict=True)])[1]
        return [
            module.from_delayed(made[k] if count > 1 else made, shapes[k], whole.dtypes[k])
            for k in range(count)
        ]

    return tuple(joined(())) if whole.returns_tuple else joined(())[0]
