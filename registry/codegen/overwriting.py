"""Which inputs of an array formula its outputs may be written over, as in a call in place.

An input needs no copy if each of its elements is last read by the point that writes over it, or
by an earlier pass over the same row.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from registry.codegen.stages import Buffer, Call
from registry.codegen.sweeps import Sweep


def buffers_of(step: Any) -> list[Buffer | None]:
    """Those that a sweep, a call of an op or a fill reads or writes."""
    if isinstance(step, Sweep):
        return [each.buffer for each in step.operands]
    return [access.buffer for _, access in step.arrays] if isinstance(step, Call) else [step.buffer]


def overwrite(runs: Sequence[list[Any]], source: Buffer, target: Buffer) -> bool:
    """Whether `target` can lie on `source`. If so, the operand that writes over it is marked.

    Each run is a group of sweeps, or one step of another kind.
    """
    steps = [(run, at) for run in runs for at in range(len(run))]
    first = next((k for k, (run, at) in enumerate(steps) if target in buffers_of(run[at])), None)
    if first is None:
        return True
    if any(source in buffers_of(run[at]) for run, at in steps[first + 1 :]):
        return False
    run, at = steps[first]
    writer = run[at]
    if not isinstance(writer, Sweep):
        return source not in buffers_of(writer)
    written = buffers_of(writer).index(target)
    reads = [(own, k) for own in run for k, each in enumerate(buffers_of(own)) if each == source]
    if not all(_reads_in_step(own, k, writer, written) for own, k in reads):
        return False
    if source in buffers_of(writer):
        operands = list(writer.operands)
        operands[written] = operands[written]._replace(overwrites=True)
        run[at] = replace(writer, operands=tuple(operands))
    return True


def _reads_in_step(reader: Sweep, read: int, writer: Sweep, written: int) -> bool:
    """Whether an operand reads only what its own point will write, or in another sweep, its row."""
    if reader.operands[read].indices or written in writer.folds or writer.stage.scatters:
        return False
    if reader is not writer:
        return reader.footprint(read) == writer.footprint(written)
    return reader.operands[read].offset == writer.operands[written].offset and all(
        each.strides[read] == each.strides[written] for each in (*writer.outer, *writer.inner)
    )
