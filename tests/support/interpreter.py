"""Runs traces with NumPy in the place of kernels, so that a test of tracing compiles nothing."""

import contextlib
from unittest import mock

import numpy as np
import scipy.special

from registry.codegen.channels import by_channels
from registry.codegen.unrolling import unrolled
from registry.core.dtypes import NAMES, numpy_type
from registry.dispatch.array_engine import shapes_of
from registry.dispatch.engine import Engine
from registry.formula.recorder.operands import NeedsShapes
from registry.formula.recorder.primitives import identity
from registry.formula.shapes.sizes import evaluator
from registry.formula.tracing import refusals

_FUNCTIONS = {
    "select": np.where,
    "at_least": np.maximum,
    "at_most": np.minimum,
    "number_power": np.power,
    "quotient": lambda a, b: (a - np.fmod(a, b)) // b,
    "not": np.invert,
    "rank": lambda x, k: np.take_along_axis(np.sort(x), np.clip(k, 0, x.shape[-1] - 1), -1),
    "fma": lambda a, b, c: np.longdouble(a) * b + c,
    "cancel": lambda a, b, c: np.longdouble(a) * b + c,
    "complex": lambda a, b: np.stack(np.broadcast_arrays(a, b), -1).view(f"c{2 * a.itemsize}")[
        ..., 0
    ],
    **{name: getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor")},
}


def _places(how, indices):
    """For each axis of a source: where each element of a view reads it."""
    points, lookups = np.indices(how.shape, sparse=True), dict(zip(how.lookups, indices))  # noqa: B905
    places = [
        lookups[k] if k in lookups else first + sum(map(np.multiply, row, points))
        for k, (first, row) in enumerate(zip(how.offsets, how.steps, strict=True))
    ]
    return tuple(np.broadcast_to(each, how.shape) for each in places)


def _scan(how, x, factors=None):
    def lines(array):
        return np.moveaxis(array, how.axis, 0)[:: -1 if how.reverse else 1]

    y = lines(made := x.copy())
    if how.kind != "linear":
        y[...] = _function(how.kind).accumulate(y, 0, y.dtype)
    for k in range(1, len(y) * (how.kind == "linear")):
        y[k] += lines(factors)[k] * y[k - 1]
    return made


def _candidate(position, x):
    bits = (x + np.float32(0)).view("i4").astype("i8")
    order = np.where(x != x, 2**31 - 1, np.where(bits < 0, bits ^ (2**31 - 1), bits))
    return order * 2**32 + (2**32 - 1 - position.astype("i8"))


def _function(name):
    return _FUNCTIONS.get(name) or getattr(np, name, None) or getattr(scipy.special, name)


def _applied(op, how, dtype, args):
    x = args[0]
    if op == "view":
        return np.broadcast_to(x[_places(how, args[1:])], how.shape)
    if op == "scatter":
        places = _places(how[0], args[1:])
        np.add.at(made := np.zeros(how[1], dtype), places, x if places else x.sum())
        return made
    if op == "paste":
        region = tuple(slice(k.start, k.start + k.length * k.step, k.step) for k in how)
        (made := x.copy())[region] = args[1]
        return made
    if op == "reduce":
        start = identity(how.kind, dtype)
        return _function(how.kind).reduce(x, how.axes, dtype, keepdims=True, initial=start)
    if op == "candidate":
        return _candidate(*args)
    if op == "search":
        return np.searchsorted(*args, "right" if how.right else "left")
    if op == "scan":
        return _scan(how, *args)
    if op.startswith("as_"):
        return x.astype(numpy_type(NAMES[op[3:]]))
    if op in ("convert", "narrow", "reshape", "reinterpret"):
        return x.reshape(how) if op == "reshape" else x.view(dtype) if op == "reinterpret" else x
    return _function(op)(*args)


def _evaluated(nodes, results, leaf):
    needed, found = set(results), {}
    for index in reversed(range(len(nodes))):
        if index in needed:
            needed.update(nodes[index].args)
    for index in sorted(needed):
        op, code, args, value = nodes[index]
        dtype = numpy_type(NAMES[code])
        with np.errstate(all="ignore"):
            if args:
                made = _applied(op, value, dtype, [found[each] for each in args])
            elif op in ("input", "scalar"):
                made = leaf(op, value)
            else:
                made = np.arange(value) if op == "iota" else value[0] if op == "size" else value
            found[index] = np.asarray(made).astype(dtype)
    return [found[each] for each in results]


def _elementwise(engine, values):
    trace = engine._plan(values)[1]
    program, arrays = trace.program, [*values, *trace.captured]
    leaves = {port.name: arrays[k] for port, k in zip(program.inputs, trace.sources, strict=True)}
    leaves |= {a.name: b.host(values) for a, b in zip(program.scalars, trace.scalars, strict=True)}
    shape = engine._broadcast(arrays, trace)
    results = _evaluated(program.nodes, program.results, lambda _, name: leaves[name])
    pairs = zip(results, program.outputs, strict=True)
    return trace, [np.broadcast_to(y, shape).astype(port.dtype) for y, port in pairs]


def _shaped(engine, values):
    trace = engine._array_engine.trace(engine._kinds(values), values)[0]
    arrays, sizes = [*values, *trace.captured], trace.shapes_in(shapes_of(values))
    own = by_channels(unrolled(trace.at(sizes)))[0]
    nodes = evaluator(own.nodes)(own.symbols.values)

    def leaf(op, value):
        return arrays[value[0]] if op == "input" else trace.scalars[value].host(values)

    refusals.report(_evaluated(nodes, own.flags, leaf), trace.failures)
    results = _evaluated(nodes, own.results, leaf)
    return trace, [y.astype(dtype) for y, dtype in zip(results, trace.dtypes, strict=True)]


def _call_at(engine, _site, args, kwargs):
    values = engine._matched(args, kwargs)
    try:
        trace, results = _elementwise(engine, values)
    except NeedsShapes:
        trace, results = _shaped(engine, values)
    return tuple(results) if trace.returns_tuple else results[0]


@contextlib.contextmanager
def interpreted():
    """Inside it, calls of formulas on NumPy arrays are interpreted."""
    with mock.patch.object(Engine, "call_at", _call_at):
        yield
