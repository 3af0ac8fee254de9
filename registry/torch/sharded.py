"""A call on DTensors. Each rank works on its own shards along the axes that the op treats as a
batch, and any other axis is gathered first. Autograd sees every step, and so sums the gradient of
a replicated tensor over the ranks.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch

from registry.core.errors import ArgumentError, RegistryError
from registry.formula.independence import Batch, arithmetic_of, batch_along
from registry.formula.recorder.array_trace import ArrayTrace
from registry.torch import autograd, in_place
from registry.torch.forms import Slot
from registry.torch.operators import Numbers, Operator, Tensors, Type
from registry.torch.snapshots import outside_capture


def involves(tensors: Tensors) -> bool:
    """Whether any tensor is a DTensor. Their module is slow to import, so the user must have."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and any(isinstance(each, module.DTensor) for each in tensors)


def call(operator: Operator, tensors: Tensors, numbers: Numbers) -> Sequence[Any]:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    mesh = next(each.device_mesh for each in tensors if isinstance(each, DTensor))
    for name, x in zip(operator.form.owners, tensors, strict=False):
        if x.device_mesh != mesh if isinstance(x, DTensor) else x.ndim or x.requires_grad:
            raise ArgumentError(
                f"{name} must be a DTensor on the same mesh as the other arrays of "
                f"{operator.snapshot.op.name}; see torch.distributed.tensor.distribute_tensor"
            )
    written = operator.written
    pure = operator.then("pure") if written else operator
    batches = list(_batches(pure, tensors, numbers, mesh, written))

    def placements(k: int, otherwise: Any) -> tuple[Any, ...]:
        return tuple(
            Shard(own.inputs[k]) if own and k in own.inputs else otherwise if own else Replicate()
            for own in batches
        )

    def local(k: int, x: Any) -> Any:
        moved = x.redistribute(mesh, placements(k, Replicate()))
        return moved.to_local(grad_placements=placements(k, Partial()))

    shards = [local(k, x) if isinstance(x, DTensor) else x for k, x in enumerate(tensors)]
    stays = all(
        getattr(tensors[k], "placements", ()) == placements(k, Replicate()) for k in written
    )
    if stays and not (written and in_place.is_differentiated(tensors)):
        made, written = autograd.call(operator, shards, numbers), []
        torch.autograd.graph.increment_version([tensors[k] for k in operator.written])
    else:
        made = autograd.call(pure, in_place.with_copies(shards, written), numbers)
    results = []
    for k, (shard, (shape, _)) in enumerate(zip(made, pure.types(tensors, numbers), strict=False)):
        own = [Shard(batch.results[k]) if batch else Replicate() for batch in batches]
        whole = torch.empty(shape, device="meta")
        layout = {"shape": whole.shape, "stride": whole.stride()}
        results.append(DTensor.from_local(shard.contiguous(), mesh, own, **layout))
    return in_place.write_back(results, tensors, written)


def _batches(
    operator: Operator, tensors: Tensors, numbers: Numbers, mesh: Any, first: list[int]
) -> Iterator[Batch | None]:
    """For each axis of the mesh, the first batch that is sharded along it and can stay so.

    Only whole shapes and placements decide, so all ranks agree.
    """
    whole = tuple(Type(tuple(map(int, x.shape)), x.dtype) for x in tensors)
    every = {whole}  # the types that some rank has
    for along in range(mesh.ndim):
        for k in [*first, *range(len(tensors))]:
            own = getattr(tensors[k], "placements", None)
            if not (own and own[along].is_shard() and whole[k].shape[own[along].dim] > 1):
                continue
            with suppress(RegistryError), outside_capture():
                if batch := _batch_along(operator, whole, numbers, k, own[along].dim):
                    pieces = {each for x in every for each in _cut(x, batch, mesh.size(along))}
                    if all(_is_alike(operator, whole, x, numbers, batch) for x in pieces):
                        every = pieces
                        yield batch
                        break
        else:
            yield None


def _trace(operator: Operator, types: Tensors, numbers: Numbers) -> ArrayTrace:
    target = operator.as_formula(numbers)
    return target.runner.shaped_trace_of(*target.on_phantoms(types, numbers))  # type: ignore[no-any-return]


def _batch_along(
    operator: Operator, types: Tensors, numbers: Numbers, tensor: int, axis: int
) -> Batch | None:
    """The batch that a tensor's axis belongs to, with its `inputs` by the tensors' positions."""
    _, args, kwargs = operator.as_formula(numbers)
    trace, count = _trace(operator, types, numbers), len(args) + len(kwargs)
    batch = batch_along(trace, args.index(Slot(True, tensor)), axis, count)
    return batch and batch._replace(inputs={args[k].index_: at for k, at in batch.inputs.items()})


def _cut(types: Tensors, batch: Batch, ranks: int) -> Iterator[tuple[Type, ...]]:
    """The types of each rank's shards. All but the last few have the same size."""
    [size] = {types[k].shape[axis] for k, axis in batch.inputs.items()}
    most = -(-size // ranks)
    for own in {min(max(size - rank * most, 0), most) for rank in range(ranks)}:
        yield tuple(
            Type(tuple(own if at == batch.inputs.get(k) else n for at, n in enumerate(shape)), kind)
            for k, (shape, kind) in enumerate(types)
        )


def _is_alike(
    operator: Operator, whole: Tensors, piece: Tensors, numbers: Numbers, batch: Batch
) -> bool:
    """Whether the formula does to a piece what it does to the whole, though it can see sizes."""
    [size] = {piece[k].shape[axis] for k, axis in batch.inputs.items()}
    first, second = (_trace(operator, each, numbers) for each in (whole, piece))
    fits = all(shape[k] == size for (shape, _), k in zip(second.types, batch.results, strict=True))
    return fits and arithmetic_of(first) == arithmetic_of(second)
