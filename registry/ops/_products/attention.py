"""Attention as one kernel, which never holds a matrix of scores. Only graphs use it."""

from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from registry.backends.cuda.grid import Grid, pieces
from registry.codegen.recipe import Recipe
from registry.core.dtypes import FLOATS, Array, DType
from registry.core.keys import Key
from registry.dispatch import arguments
from registry.dispatch.declare import template_op
from registry.dispatch.definition import FormulaDefinition
from registry.dispatch.op import Transform
from registry.dispatch.templated import Job, Variant
from registry.dispatch.traits import ON_WHOLE_ARRAYS, Call, Role, Traits
from registry.formula.formula import Formula
from registry.ops import _dense
from registry.ops._products.matrices import Batch, Matrices, batch_axes, in_batch, tile_parameters

DTYPES = (DType.float32, DType.float64)


class Kind(IntEnum):
    """What an edit does to a score `s`. Its operands `x` and `y` broadcast against the scores."""

    MULTIPLY = 0  # s * x
    DIVIDE = 1  # s / x
    ADD = 2  # s + x
    TANH = 3
    #: Conditions for the next choice, which holds where all of them do.
    IF = 4  # x, a bool
    IF_LESS = 5  # x < y, two int64 of which one is the same for every query and one for every key
    #: Choices.
    KEEP = 6  # s where it holds, else x
    ADD_EITHER = 7  # s + x where it holds, else s + y


class Guard(IntEnum):
    """Which queries get weights of zero, where a softmax would give NaN."""

    NO_GUARD = 0
    ZERO_IF_MASKED = 1  # those whose every score is -inf
    ZERO_IF_NAN = 2  # all of them


class Edit(NamedTuple):
    kind: int = 0
    is_negated: int = False
    x: Matrices = Matrices()
    y: Matrices = Matrices()


class Edits(NamedTuple):
    e0: Edit = Edit()
    e1: Edit = Edit()
    e2: Edit = Edit()
    e3: Edit = Edit()
    e4: Edit = Edit()
    e5: Edit = Edit()
    e6: Edit = Edit()
    e7: Edit = Edit()
    e8: Edit = Edit()
    e9: Edit = Edit()
    e10: Edit = Edit()
    e11: Edit = Edit()


MOST_EDITS = len(Edits._fields)


class Attention(NamedTuple):
    q: Matrices
    k: Matrices
    v: Matrices
    y: Matrices
    batch: Batch
    queries: int
    keys: int
    depth: int
    columns: int
    guard: int
    edit_count: int
    edits: Edits


def _grid(args: Attention) -> Grid:
    tiles = pieces(args.queries, 64), pieces(args.columns, 128)
    tasks = args.batch.outer * args.batch.middle * args.batch.inner * tiles[0] * tiles[1]
    return Grid([tasks], [*tiles, tasks])


@cache
def kernels(key: Key) -> tuple[Variant, ...]:
    names = ("edit_kinds", tuple(Kind.__members__)), ("guards", tuple(Guard.__members__))
    if key.isa:
        recipe = Recipe("products/attention", Attention, (*names, *tile_parameters(key)))
    else:
        recipe = Recipe("products/attention", Attention, names, grid=_grid)
    return (Variant(recipe, ("attention",)),) * (key.dtype in DTYPES)


def _multiply_adds(call: Call) -> int:
    (keys, depth), y = call.args["k"].shape[-2:], call.outputs[0]
    return int(y.size // y.shape[-1] * keys * (depth + y.shape[-1]))


_TRAITS = Traits(
    arrays=("q", "k", "v", "operands"),
    lists=("operands",),
    multiply_adds=_multiply_adds,
    reads_strides=("q", "k", "v", "operands"),
    writes_strides=True,
)


@template_op(DTYPES, kernels, _TRAITS, part_of="attention")
def attention(
    job: Job,
    q: Any,
    k: Any,
    v: Any,
    operands: Sequence[Any],
    edits: Sequence[tuple[int, bool, int]],
    guard: int,
) -> Any:
    """softmax(edited(q @ k.mT)) @ v, for at least one key. All arrays' batches broadcast.

    An edit is its Kind, whether it is negated, and how many of the operands it takes.
    """
    arrays = [each.array for each in job.inputs(q=q, k=k, v=v)]
    job.key = replace(job.key, op="matmul")  # whose build has the kernel
    (queries, depth), (keys, columns) = arrays[0].shape[-2:], arrays[2].shape[-2:]
    arrays += [job.site.laid(each, "operands").array for each in operands]
    batch = arguments.broadcast([("a batch", each.shape[:-2]) for each in arrays])
    y = (result := job.output((*batch, queries, columns))).array
    if len(batch) > len(Batch._fields):
        y = _dense.contiguous_output(job, y)

    def matrices(array: Array) -> Matrices:
        return Matrices.of(in_batch(job, array, batch))

    given = map(matrices, arrays[3:])
    made = [
        Edit(int(kind), is_negated, *[next(given) for _ in range(count)])
        for kind, is_negated, count in edits
    ]
    sizes = batch_axes(batch), queries, keys, depth, columns, int(guard), len(made), Edits(*made)
    job.launch(kernels(job.key)[0], Attention._make((*map(matrices, (*arrays[:3], y)), *sizes)))
    return result


def _softmax_or_zeros(x: Any) -> Any:
    top = np.max(x, -1, keepdims=True, initial=-np.inf)
    terms = np.exp(x - np.where(top == -np.inf, 0, top))
    total = np.sum(terms, -1, keepdims=True)
    return terms * (1 / np.where(total == 0, 1, total))


#: A softmax along the last axis, in which a row of nothing but -inf gets zeros, and not NaN.
softmax_or_zeros: Transform[Any] = Transform(
    FormulaDefinition(
        "softmax_or_zeros",
        FLOATS,
        Formula(_softmax_or_zeros),
        traits=ON_WHOLE_ARRAYS._replace(role=Role.SOFTMAX_OR_ZEROS),
    )
)
