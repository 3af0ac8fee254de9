"""`x[key]` and `x[key] = value` on tracers, and the views that share an array's memory."""

import operator
from functools import partial
from typing import Any

import numpy as np

from registry.core.dtypes import BOOL, Array
from registry.core.errors import TraceError
from registry.formula.recorder.host_calls import HostCall
from registry.formula.recorder.primitives import broadcast, positions, view
from registry.formula.recorder.recording import Recording
from registry.formula.recorder.values import Value
from registry.formula.rules import indexing, masks, scattering
from registry.formula.rules.functions import as_value
from registry.formula.shapes.index_maps import IndexMap
from registry.formula.structures import mapped
from registry.formula.tracing.aliases import Link
from registry.formula.tracing.size_tracers import SizeTracer, is_whole_size
from registry.formula.tracing.tracer_state import (
    first_of,
    has_shapes,
    is_traced_array,
    is_tracer,
    need_shapes,
    operand_of,
    refuse,
    transcript_of,
    variable_of,
)

_ALL = slice(None)


def linked(base: Any, read: Any, write: Any) -> Any:
    """A tracer that is a view of `base`. `read` and `write` are those of a Link."""
    return transcript_of(base).traced(read(operand_of(base)), Link(variable_of(base), read, write))


def as_written(tracer: Any, given: Any) -> Any:
    """Arguments that say where to read, with every number known but for the sizes."""

    def known(each: Any) -> Any:
        is_number = is_tracer(each) or (type(each) is SizeTracer and not is_whole_size(each))
        return transcript_of(tracer).known(each) if is_number else each

    return mapped(known, given)


def views(base: Any, how: Any, function: Any, args: Any, named: Any, at: Any = None) -> Any:
    """A tracer that shares the memory of `base`, for an IndexMap or for each of several.

    The maps are those of `function(base, *args, **named)`, and `at` says which one this is.
    """
    if not isinstance(how, IndexMap):
        return type(how)(views(base, own, function, args, named, k) for k, own in enumerate(how))
    call, record = (function.__name__, args, named, at), transcript_of(base).recorder
    read = record("view", lambda _, x, _call: view(x, how), partial(_viewed, function))
    write = record("assign", partial(_assigned, how), partial(_with, function))
    return linked(base, lambda x: read(x, call), lambda x, piece: write(x, call, piece))


def _assigned(how: IndexMap, recording: Recording, x: Value, _call: Any, piece: Any) -> Value:
    return indexing.assigned(recording, x, how, piece)


def _part(array: Array, *items: Any) -> Any:
    """`array[items]`, which is a view even if it is one element."""
    return array[(*items, *[...] * (not any(each is ... for each in items)))]


def _viewed(function: Any, array: Array, call: Any) -> Any:
    """The same view of a real array."""
    _, args, named, at = call
    made = function(np.asarray(array), *args, **named)
    return made if at is None else made[at]


def _with(function: Any, array: Array, call: Any, piece: Any) -> Array:
    _viewed(function, made := np.array(array), call)[...] = piece
    return made


def _is_mask(item: Any) -> bool:
    return is_traced_array(item) and first_of(item).dtype == BOOL


def _items(tracer: Any, key: Any) -> tuple[Any, ...]:
    """A subscript's items, with its numbers known, and a mask for the positions that it picks."""
    transcript = transcript_of(tracer)
    given = key if type(key) is tuple else (key,)
    items = [as_written(tracer, k) if type(k) is slice or _is_integer(k) else k for k in given]
    for at, item in enumerate(items):
        if is_traced_array(item) and (own := operand_of(item)).position_along == 0:
            rank = len(own.picked.shape)
            found = [operand_of(k) for k in items[at : at + rank] if is_traced_array(k)]
            wanted = [(own.picked.index, axis) for axis in range(rank)]
            is_whole = [(k.picked and k.picked.index, k.position_along) for k in found] == wanted
            if is_whole and not at and first_of(tracer).shape[:rank] == own.picked.shape:
                items[:rank] = [transcript.traced(own.picked)]
            break
    return tuple(items)


def _is_integer(item: Any) -> bool:
    """Whether it is a tracer for one number that the host can find."""
    if not is_traced_array(item):
        return is_tracer(item) or type(item) is SizeTracer
    own = operand_of(item)
    return bool(own.host) and own.dtype != BOOL and not own.shape


def _basic_map(tracer: Any, items: tuple[Any, ...]) -> IndexMap | None:
    if any(map(is_tracer, items)):
        return None
    if not all(map(indexing.is_basic, items)):
        return None
    sized = transcript_of(tracer).known(items, keeps_sizes=True)
    return indexing.basic_map(masks.shape_of(first_of(tracer)), sized)


def _is_everything(tracer: Any, key: Any) -> bool:
    """Whether an elementwise formula's subscript is `...`."""
    transcript_of(tracer).recording.keeps_shapes = True
    return key is ... and not has_shapes(tracer)


def subscripted(tracer: Any, key: Any) -> Any:
    """`tracer[key]`."""
    if _is_everything(tracer, key):
        return tracer
    if not _is_mask(key):
        need_shapes(tracer)
    items = _items(tracer, key)
    if any(map(_is_mask, items)):
        part, mask, lead = _under_mask(tracer, items)
        if lead:
            refuse(tracer, "reading by a mask on any axes but the first", "use np.where")
        return _picked(part, mask)
    how = _basic_map(tracer, items)
    is_element = how and not how.shape and not any(each is ... for each in items)
    if how and not is_element and not variable_of(tracer).is_flat:
        return views(tracer, how, _part, items, {})
    return transcript_of(tracer).call_as(
        operator.getitem, "subscript", indexing.subscripted, tracer, items
    )


def _under_mask(tracer: Any, items: tuple[Any, ...]) -> tuple[Any, Any, int]:
    """The view that a subscript's mask applies to, the mask, and how many axes come before it."""
    at = next(k for k, each in enumerate(items) if _is_mask(each))
    mask, others = items[at], (*items[:at], *items[at + 1 :])
    own, picks = first_of(tracer), first_of(mask)
    if (own.picked and own.picked.index) != (picks.picked and picks.picked.index):
        refuse(tracer, "a mask from another selection than the array's", "use np.where")
    if not has_shapes(tracer):
        if own.spans != picks.spans:
            need_shapes(tracer)
        return tracer, mask, 0
    if not all(map(indexing.is_basic, others)) or (others and own.picked):
        refuse(tracer, "a mask beside another array in one subscript", "use np.where")
    rank = len(picks.shape)
    part = tracer[(*items[:at], *[_ALL] * rank, *items[at + 1 :])] if others else tracer
    after = sum(each is None or type(each) is slice for each in items[at + 1 :])
    lead = sum(each is None or type(each) is slice for each in items[:at])
    if any(each is ... for each in items[:at]):
        lead = len(first_of(part).shape) - rank - after
    if (found := first_of(part).shape[lead : lead + rank]) != picks.shape:
        raise IndexError(f"a mask of shape {picks.shape} does not match axes of sizes {found}")
    return part, mask, lead


def whole_of(given: Any) -> Any:
    """A picked tracer's elements, with those that its mask left out."""
    if not is_traced_array(given) or first_of(given).picked is None:
        return given
    return transcript_of(given).traced(transcript_of(given).unmarked(operand_of(given)))


def _combined(mask: Any) -> Value:
    """A mask over whole arrays, for one that may itself have been picked."""
    own: Value = operand_of(mask)
    if own.picked is None:
        return own
    both: Value = transcript_of(mask).record(
        "mask of a mask", lambda _, a, b: a & masks.aligned(b, a), whole_of(mask), own.picked
    )
    return both


def _picked(part: Any, mask: Any) -> Any:
    made = transcript_of(part).unmarked(operand_of(part))
    made.picked = _combined(mask)
    if transcript_of(part).is_on_host((part, mask)):
        made.host = HostCall(operator.getitem, (operand_of(part), operand_of(mask)), {})
    return transcript_of(part).traced(made)


def nonzero(tracer: Any) -> tuple[Any, ...]:
    """`np.nonzero`, as the picked positions along each axis."""
    need_shapes(tracer)
    transcript, shape = transcript_of(tracer), first_of(tracer).shape
    if first_of(tracer).picked is not None:
        raise transcript.noted(TraceError(f"np.nonzero of x[mask] {masks.DEPENDS_ON_THE_DATA}"))
    if not shape:
        raise ValueError("np.nonzero needs an array of rank 1 or more")
    mask, made = operand_of(tracer.astype(bool)), []
    for axis in range(len(shape)):
        made.append(own := transcript.record("positions", _positions, shape, axis))
        own.picked, own.position_along = mask, axis
    return tuple(map(transcript.traced, made))


def _positions(recording: Recording, shape: Any, axis: int) -> Value:
    return broadcast(positions(recording, shape, [axis]).converted(np.dtype("int64")), shape)


def assign(tracer: Any, key: Any, value: Any) -> None:
    """`tracer[key] = value`."""
    transcript, variable = transcript_of(tracer), variable_of(tracer)
    if _is_everything(tracer, key):
        variable.write(transcript.record("fill", _filled, tracer, value))
        return
    if not _is_mask(key):
        need_shapes(tracer)
    items = _items(tracer, key)
    if any(map(_is_mask, items)):
        _assign_by_mask(*_under_mask(tracer, items), value)
    elif how := _basic_map(tracer, items):
        if first_of(tracer).picked is None and is_traced_array(value) and first_of(value).picked:
            raise transcript.noted(TraceError(f"this use of x[mask] {masks.DEPENDS_ON_THE_DATA}"))
        write = transcript.recorder("assign", partial(_assigned, how), partial(_with, _part))
        variable.write(write(tracer, (_part.__name__, items, {}, None), value))
    else:
        variable.write(transcript.record("assign", scattering.assigned, tracer, items, value))


def _filled(recording: Recording, x: Value, given: Any) -> Value:
    piece = recording.lift(recording.operand(given), x.dtype)
    recording.require_same_shapes(x.spans, x.spans | piece.spans)
    return piece


def _assign_by_mask(part: Any, mask: Any, lead: int, value: Any) -> None:
    transcript, picks = transcript_of(part), _combined(mask)
    source = first_of(value).picked if is_traced_array(value) else None
    if source is not None and (lead or source.index != picks.index):
        refuse(part, "assigning what one mask picked by another", "use one mask, or np.where")
    made = transcript.record(
        "assign by mask", _blended, whole_of(part), picks, lead, whole_of(value), source is not None
    )
    made.picked = first_of(part).picked
    if transcript.is_on_host(given := (part, mask, value)):
        made.host = HostCall(_with_mask, (lead, *transcript.untraced(given)), {})
    variable_of(part).write(made)


def _with_mask(lead: int, array: Array, mask: Array, value: Any) -> Array:
    key: Any = *[_ALL] * lead, mask
    (made := np.array(array))[key] = value
    return made


def _blended(recording: Recording, x: Any, mask: Any, lead: int, given: Any, picked: bool) -> Any:
    """x with the given value where the mask holds."""
    piece: Any = recording.lift(recording.operand(given), x.dtype)
    if recording.given is None:
        if picked or piece.shape:
            recording.require_same_shapes(x.spans, piece.spans)
        return np.where(mask, piece, x)
    after = len(x.shape) - lead - len(mask.shape)
    if picked:
        rank, own = len(mask.shape), piece.shape[len(mask.shape) :]
        if len(own) != after:
            raise ValueError(f"rows of shape {own} cannot be assigned to {x.shape[rank:]}")
    elif any(size != 1 for size in piece.shape[: max(len(piece.shape) - after, 0)]):
        if lead:
            raise TraceError("assigning an array by a mask on a later axis cannot be traced")
        piece = scattering.spread(piece, mask, after)
    else:
        piece = np.reshape(piece, piece.shape[max(len(piece.shape) - after, 0) :])
    mask = as_value(recording, mask)
    piece = broadcast(piece, x.shape)
    return np.where(np.reshape(mask, mask.shape + (1,) * after), piece, x)
