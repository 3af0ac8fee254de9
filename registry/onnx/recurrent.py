"""ONNX's LSTM, GRU and RNN.

The inputs' share of the gates is one product for all steps. Each direction is then one node, which
launches a product and an elementwise cell for each step.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from registry.core.dtypes import FLOATS, Array
from registry.core.errors import ArgumentError, UnsupportedError
from registry.dispatch import table
from registry.dispatch.declare import template_op
from registry.dispatch.op import dispatcher_of
from registry.dispatch.templated import Job
from registry.dispatch.traits import Traits
from registry.graph.ir import Value, constant
from registry.onnx import formulas
from registry.onnx.operators import Context, operator


class _Activation(NamedTuple):
    """One of the functions that a cell applies to its gates, after it limits them to `clip`."""

    name: str
    alpha: float
    beta: float
    clip: float | None

    def __call__(self, x: Any) -> Any:
        x = x if self.clip is None else np.clip(x, -self.clip, self.clip)
        return _ACTIVATIONS[self.name][0](x, self.alpha, self.beta)


#: Each with the defaults of the parameters that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[[Any, float, float], Any], tuple[float, ...]]] = {
    "affine": (lambda x, a, b: a * x + b, (1.0, 0.0)),
    "elu": (lambda x, a, b: np.where(x >= 0, x, a * np.expm1(x)), (1.0,)),
    "hardsigmoid": (lambda x, a, b: np.clip(a * x + b, 0, 1), (0.2, 0.5)),
    "leakyrelu": (lambda x, a, b: np.where(x >= 0, x, a * x), (0.01,)),
    "relu": (lambda x, a, b: np.maximum(x, 0), ()),
    "scaledtanh": (lambda x, a, b: a * np.tanh(b * x), (1.0, 1.0)),
    "sigmoid": (lambda x, a, b: 1 / (1 + np.exp(-x)), ()),
    "softplus": (lambda x, a, b: np.logaddexp(x, 0), ()),
    "softsign": (lambda x, a, b: x / (1 + abs(x)), ()),
    "tanh": (lambda x, a, b: np.tanh(x), ()),
    "thresholdedrelu": (lambda x, a, b: np.where(x > a, x, 0), (1.0,)),
}


class _Cell(NamedTuple):
    """What one direction of a layer computes at each step."""

    kind: str
    activations: tuple[_Activation, ...]
    #: An LSTM's `input_forget`, or a GRU's `linear_before_reset`.
    option: bool
    is_reversed: bool


def _lstm_cell(*operands: Any) -> Any:
    """Past the end of its sequence an item gives zeros, and keeps its state. So do the others."""
    is_live, hidden, state, i, o, f, update, into_i, into_o, into_f, cell = operands
    gate, squash, emit = cell.activations
    i = gate(i + into_i * state)
    new = (1 - i if cell.option else gate(f + into_f * state)) * state + i * squash(update)
    y = gate(o + into_o * new) * emit._replace(clip=None)(new)
    return np.where(is_live, y, 0), np.where(is_live, y, hidden), np.where(is_live, new, state)


def _gru_reset(hidden: Any, r: Any, cell: _Cell) -> Any:
    return cell.activations[0](r) * hidden


def _gru_cell(
    is_live: Any, hidden: Any, z: Any, r: Any, fed: Any, recurred: Any, cell: _Cell
) -> Any:
    gate, squash = cell.activations
    z = gate(z)
    y = (1 - z) * squash(fed + (gate(r) * recurred if cell.option else recurred)) + z * hidden
    return np.where(is_live, y, 0), np.where(is_live, y, hidden)


def _rnn_cell(is_live: Any, hidden: Any, total: Any, cell: _Cell) -> Any:
    y = cell.activations[0](total)
    return np.where(is_live, y, 0), np.where(is_live, y, hidden)


class _Steps:
    """Launches the steps of one direction, which update its states in place."""

    def __init__(
        self, job: Job, cell: _Cell, weights: Array, extra: Array, states: list[Array]
    ) -> None:
        self._job, self._cell, self._weights, self._extra, self._states = (
            job,
            cell,
            weights,
            extra,
            states,
        )
        batch, self._size = states[0].shape
        self._sums = job.site.empty((batch, weights.shape[1]), job.dtype)
        self._gates = [
            self._sums[:, k : k + self._size] for k in range(0, weights.shape[1], self._size)
        ]
        self._reset = job.site.empty(states[0].shape, job.dtype)

    def _emit(self, op: Any, args: tuple[Any, ...], out: Any) -> None:
        dispatcher_of(table.find(op)).runner(self._job.key.place).emit(
            self._job.site, args, {}, out
        )

    def _apply(self, function: Any, operands: tuple[Any, ...], out: Any) -> None:
        cell = self._cell._replace(is_reversed=False)
        self._emit(formulas.op_of(formulas.of_arrays(function, len(operands), cell)), operands, out)

    def add(self, fed: Array, is_live: Array, y: Array) -> None:
        """`fed` is the input's share of this step's gates."""
        hidden, out, gates = self._states[0], (y, *self._states), self._gates
        if self._cell.kind != "GRU":
            self._emit("matmul", (hidden, self._weights, None, fed), self._sums)
            cell, extra = (
                (_lstm_cell, self._extra) if self._cell.kind == "LSTM" else (_rnn_cell, ())
            )
            self._apply(cell, (is_live, *self._states, *gates, *extra), out)
            return
        two, rest = slice(2 * self._size), slice(2 * self._size, None)
        self._emit("matmul", (hidden, self._weights[:, two], None, fed[:, two]), self._sums[:, two])
        if not self._cell.option:
            self._apply(_gru_reset, (hidden, gates[1]), self._reset)
        source = hidden if self._cell.option else self._reset
        self._emit("matmul", (source, self._weights[:, rest], self._extra), gates[2])
        self._apply(_gru_cell, (is_live, hidden, *gates[:2], fed[:, rest], gates[2]), out)


_TRAITS = Traits(arrays=("fed", "live", "weights", "extra", "initial"), lists=("initial",))


@template_op(FLOATS, lambda key: [], _TRAITS, part_of="recurrence")
def _recurrence(
    job: Job, fed: Any, live: Any, weights: Any, extra: Any, initial: Any, cell: _Cell
) -> Any:
    """Every step's output, and then the last states.

    `fed` is (steps, batch, gates), and `live` is (steps, batch, 1). `extra` has an LSTM's
    peepholes, or the bias of a GRU's recurrent candidate.
    """
    named = {"fed": fed, "weights": weights, "extra": extra}
    given = job.inputs(**named, **{f"state {k}": each for k, each in enumerate(initial)})
    fed, weights, extra, *initial = (each.array for each in given)
    live, shape = job.site.array(live, "live"), (fed.shape[1], weights.shape[0])
    if any(each.shape != shape for each in initial) or weights.shape[1] != fed.shape[2]:
        raise ArgumentError(f"its states or weights do not fit a batch and hidden size of {shape}")
    results = job.outputs([(len(fed), *shape), *[shape] * len(initial)])
    y, *states = (each.array for each in results)
    for state, first in zip(states, initial, strict=True):
        job.site.copy(state, first)
    if y.size:
        steps = _Steps(job, cell, weights, extra, states)
        for step in range(len(fed))[:: -1 if cell.is_reversed else 1]:
            steps.add(fed[step], live[step], y[step])
    return results


def _activations(names: list[str], alphas: Any, betas: Any, clip: Any) -> list[_Activation]:
    """The functions, each with as many of the parameters as it takes."""
    made, given = [], (iter(alphas or ()), iter(betas or ()))
    for name in map(str.lower, names):
        if name not in _ACTIVATIONS:
            raise UnsupportedError(f"the activation {name!r} is not supported")
        alpha, beta, *_ = *map(next, given, _ACTIVATIONS[name][1]), 0.0, 0.0
        made.append(_Activation(name, alpha, beta, clip))
    return made


def _is_live(steps: Any, lengths: Any) -> Any:
    return steps < lengths


_GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
_DEFAULTS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}


def _direction(
    c: Context,
    cell: _Cell,
    x: Value,
    live: Value,
    w: Value,
    r: Value,
    b: Value,
    extra: Value,
    states: list[Value],
) -> Any:
    size, own, recurrent = r.shape[1], *c("split", b, 2)
    if cell.kind == "GRU":  # the reset gate may scale the candidate's recurrent bias
        recurrent, extra = c("split", recurrent, [2 * size, size])
        recurrent = c("pad", recurrent, [0, size])
    fed = c("matmul", x, c("transpose", w), c("add", own, recurrent))
    return c(_recurrence, fed, live, c("transpose", r), extra, states, cell)


def _layer(
    kind: str,
    c: Context,
    x: Value,
    w: Value,
    r: Value,
    b: Any = None,
    lengths: Any = None,
    hidden: Any = None,
    state: Any = None,
    peepholes: Any = None,
    *,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    activations: list[str] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Value]:
    ways = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    initial, option = (
        [hidden, state] if kind == "LSTM" else [hidden],
        input_forget or linear_before_reset,
    )
    if layout:
        x, *initial = (each and c("transpose", each, (1, 0, 2)) for each in (x, *initial))
    (steps, batch, _), size, count = x.shape, r.shape[-1], len(_DEFAULTS[kind])
    if r.shape != (len(ways), _GATES[kind] * size, hidden_size or size) or not size:
        raise ArgumentError(f"its recurrent weights have shape {r.shape}")
    functions = _activations(
        activations or _DEFAULTS[kind] * len(ways), activation_alpha, activation_beta, clip
    )
    if len(functions) < count * len(ways):
        raise ArgumentError(f"it has {len(functions)} activations, and needs {count * len(ways)}")

    def part(given: Value | None, way: int, *shape: int) -> Value:
        if given is None:
            return c.assembler.expand(constant(np.zeros((), x.dtype)), shape)
        return c.reshape(c.assembler.slice(given, (slice(way, way + 1),)), shape)

    if lengths:
        numbers = c.assembler.computed(np.arange, (steps,), (steps,), np.dtype(np.int64))
        live = c.formula(
            _is_live, c.reshape(numbers, (steps, 1, 1)), c.reshape(lengths, (batch, 1))
        )
    else:
        live = c.assembler.expand(constant(True), (steps, batch, 1))
    results = []
    for way, is_reversed in enumerate(ways):
        cell = _Cell(kind, tuple(functions[way * count :][:count]), bool(option), is_reversed)
        weights = (part(each, way, *each.shape[1:]) for each in (w, r))
        others = part(b, way, 2 * r.shape[1]), part(peepholes, way, 3, size)
        states = [part(each, way, batch, size) for each in initial]
        results.append(_direction(c, cell, x, live, *weights, *others, states))  # type: ignore[call-arg]
    y, *last = (
        c("concat", [c.reshape(k, (*k.shape[:-2], 1, batch, size)) for k in parts], -3)
        for parts in zip(*results, strict=True)
    )
    if layout:
        return [c("transpose", y, (2, 0, 1, 3)), *(c("transpose", k, (1, 0, 2)) for k in last)]
    return [y, *last]


_recurrent = partial(operator, direction=("forward", "reverse", "bidirectional"), layout=[0, 1])
_recurrent("LSTM", outputs=3, linear_before_reset=[])(partial(_layer, "LSTM"))
_recurrent("GRU", outputs=2, input_forget=[])(partial(_layer, "GRU"))
_recurrent("RNN", outputs=2, input_forget=[], linear_before_reset=[])(partial(_layer, "RNN"))
