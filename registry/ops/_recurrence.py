"""Every step of a recurrent layer in one kernel, which has the cell's formula inlined."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from registry.backends.cuda.grid import WARP, Grid
from registry.backends.interface import backend_for
from registry.codegen.approximation import approximated
from registry.codegen.recipe import Recipe
from registry.core.dtypes import Array, DType, NumPyType
from registry.core.errors import ArgumentError
from registry.core.keys import VECTOR_BYTES, Place
from registry.dispatch.declare import template_op
from registry.dispatch.templated import Job, Variant
from registry.dispatch.traits import Traits
from registry.formula import signatures
from registry.formula.formula import Formula
from registry.ops import _dense


class Phase(NamedTuple):
    """Products with some of the recurrent weights, and then the cell. Phases do not overlap."""

    #: Pairs of a gate and what its weights multiply, which is "hidden" or "state".
    products: tuple[tuple[int, str], ...]
    #: Which of the cell's two results it keeps.
    writes: tuple[str, ...]


class Cell(NamedTuple):
    """What one direction of a layer computes at each step."""

    #: From (hidden, state, products, fed, extras, *options) to the new hidden and state. There is
    #: a product and a fed value for each gate.
    function: Callable[..., tuple[Any, Any]]
    options: tuple[Any, ...]
    phases: tuple[Phase, ...]
    is_reversed: bool


class Recurrence(NamedTuple):
    """Dense arrays with the shapes that `recurrence` gives, and the direction to run."""

    fed: Array
    weights: Array
    extras: Array | None
    lengths: Array | None
    first_hidden: Array | None
    first_state: Array | None
    y: Array
    last_hidden: Array
    last_state: Array
    #: (3, batch, padded): the hidden values of even and of odd steps, and the state.
    work: Array
    steps: int
    batch: int
    size: int
    padded: int
    directions: int
    direction: int
    is_reversed: int


def lanes_for(place: Place, dtype: NumPyType) -> int:
    """How many hidden units the kernel takes at a time, and so how its weights are packed."""
    isa = backend_for(place).choose_isa()
    return VECTOR_BYTES[isa] // dtype.itemsize if isa else WARP


@lru_cache(maxsize=256)
def _variant(cell: Cell, gates: int, extras: int, dtype: NumPyType, place: Place) -> Variant:
    def step(hidden: Any, state: Any, *rest: Any) -> Any:
        parts = rest[:gates], rest[gates : 2 * gates], rest[2 * gates :]
        return cell.function(hidden, state, *parts, *cell.options)

    count = 2 + 2 * gates + extras
    step.__signature__ = signatures.of_arrays(count)  # type: ignore[attr-defined]
    program = Formula(step).trace((dtype,) * count).program
    program = approximated(program, ())[0] if place == Place.cpu else program
    parameters = ("gates", gates), ("extras", extras), ("phases", cell.phases)
    return Variant(Recipe("recurrence", Recurrence, parameters, program, grid=_grid))


def _grid(args: Recurrence) -> Grid:
    return Grid([args.batch])


_TRAITS = Traits(
    arrays=("fed", "weights", "extras", "lengths", "hidden", "state"),
    multiply_adds=lambda call: call.args["fed"].size * call.args["weights"].shape[2],
)


@template_op([DType.float32, DType.float64], lambda key: [], _TRAITS, part_of="recurrence")
def recurrence(
    job: Job,
    fed: Any,
    weights: Any,
    extras: Any = None,
    lengths: Any = None,
    hidden: Any = None,
    state: Any = None,
    *,
    cells: tuple[Cell, ...],
) -> Any:
    """Each step's hidden values as (steps, directions, batch, size), and the last hidden and state.

    `fed` is the input's share of the gates, as (steps, batch, directions, gates, padded), where
    `padded` is the size in whole blocks of lanes. `weights` is (directions, blocks, size, gates,
    lanes), and `extras` is (directions, any count, padded). `hidden` and `state` start as given,
    in the shape (directions, batch, size), or else as zeros. Past its own length, an int32 in
    `lengths`, an item gives zeros and keeps what it had.
    """
    named = {"fed": fed, "weights": weights, "extras": extras, "hidden": hidden, "state": state}
    named = {name: each for name, each in named.items() if each is not None}
    laid = zip(named, job.inputs(**named), strict=True)
    given = {name: _dense.contiguous(job, each.array) for name, each in laid}
    (steps, batch, directions, gates, padded), size = given["fed"].shape, given["weights"].shape[2]
    shape = (directions, batch, size)
    if any(given[name].shape != shape for name in given.keys() & {"hidden", "state"}):
        raise ArgumentError(f"its first states must have the shape {shape}")
    if lengths is not None:
        lengths = _dense.contiguous(job, job.site.array(lengths, "lengths"))
        if (lengths.shape, lengths.dtype) != ((batch,), np.int32):
            raise ArgumentError(f"it needs an int32 length for each of {batch} sequences")
    results = job.outputs([(steps, *shape), shape, shape])
    if not batch:
        return results
    arrays = (
        *(given["fed"], given["weights"], given.get("extras"), lengths),
        *(given.get("hidden"), given.get("state")),
        *(_dense.contiguous_output(job, each.array) for each in results),
        job.site.empty((3, batch, padded), job.dtype),
    )
    count = given["extras"].shape[1] if "extras" in given else 0
    for k, cell in enumerate(cells):
        args = Recurrence._make(
            (*arrays, steps, batch, size, padded, directions, k, cell.is_reversed)
        )
        job.launch(_variant(cell, gates, count, job.dtype, job.key.place), args)
    job.site.settle()
    return results
