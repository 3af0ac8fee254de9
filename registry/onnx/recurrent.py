"""ONNX's LSTM, GRU and RNN.

The inputs' share of the gates is one product for all steps, and one kernel then runs the steps.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from registry.core.errors import ArgumentError, UnsupportedError
from registry.graph.ir import Value
from registry.onnx.operators import Context, operator
from registry.ops._recurrence import Cell, Phase, lanes_for, recurrence
from registry.ops._special import expit

#: Each with the defaults of the parameters that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[[Any, float, float], Any], tuple[float, ...]]] = {
    "affine": (lambda x, a, b: a * x + b, (1.0, 0.0)),
    "elu": (lambda x, a, b: np.where(x >= 0, x, a * np.expm1(x)), (1.0,)),
    "hardsigmoid": (lambda x, a, b: np.clip(a * x + b, 0, 1), (0.2, 0.5)),
    "leakyrelu": (lambda x, a, b: np.where(x >= 0, x, a * x), (0.01,)),
    "relu": (lambda x, a, b: np.maximum(x, 0), ()),
    "scaledtanh": (lambda x, a, b: a * np.tanh(b * x), (1.0, 1.0)),
    "sigmoid": (lambda x, a, b: expit(x), ()),
    "softplus": (lambda x, a, b: np.logaddexp(x, 0), ()),
    "softsign": (lambda x, a, b: x / (1 + abs(x)), ()),
    "tanh": (lambda x, a, b: np.tanh(x), ()),
    "thresholdedrelu": (lambda x, a, b: np.where(x > a, x, 0), (1.0,)),
}


class _Activation(NamedTuple):
    """One of the functions that a cell applies to its gates, after it limits them to `clip`."""

    name: str
    alpha: float
    beta: float
    clip: float | None

    def __call__(self, x: Any) -> Any:
        x = x if self.clip is None else np.clip(x, -self.clip, self.clip)
        return _ACTIVATIONS[self.name][0](x, self.alpha, self.beta)


def _activations(names: list[str], alphas: Any, betas: Any, clip: Any) -> list[_Activation]:
    """The functions, each with as many of the parameters as it takes."""
    made, given = [], (iter(alphas or ()), iter(betas or ()))
    for name in map(str.lower, names):
        if name not in _ACTIVATIONS:
            raise UnsupportedError(f"the activation {name!r} is not supported")
        alpha, beta, *_ = *map(next, given, _ACTIVATIONS[name][1]), 0.0, 0.0
        made.append(_Activation(name, alpha, beta, clip))
    return made


def _lstm(hidden: Any, state: Any, products: Any, fed: Any, peepholes: Any, *options: Any) -> Any:
    gate, squash, emit, input_forget = options
    sums = [a + b for a, b in zip(products, fed, strict=True)]

    def gated(k: int, seen: Any) -> Any:
        return gate(sums[k] + peepholes[k] * seen if peepholes else sums[k])

    taken = gated(0, state)
    state = (1 - taken if input_forget else gated(2, state)) * state + taken * squash(sums[3])
    return gated(1, state) * emit._replace(clip=None)(state), state


def _gru(hidden: Any, state: Any, products: Any, fed: Any, bias: Any, *options: Any) -> Any:
    """One step of a GRU. Its state is the hidden values after the reset gate."""
    gate, squash, linear_before_reset = options
    update, reset = (gate(products[k] + fed[k]) for k in range(2))
    recurred = products[2] + bias[0] if bias else products[2]
    candidate = squash(fed[2] + (reset * recurred if linear_before_reset else recurred))
    return (1 - update) * candidate + update * hidden, reset * hidden


def _rnn(hidden: Any, state: Any, products: Any, fed: Any, extras: Any, *options: Any) -> Any:
    return options[0](products[0] + fed[0]), state


class _Kind(NamedTuple):
    cell: Callable[..., Any]
    gates: int
    activations: list[str]

    def phases(self, linear_before_reset: bool) -> tuple[Phase, ...]:
        if self.cell is _gru and not linear_before_reset:  # the candidate needs every unit's reset
            rest = Phase(((0, "hidden"), (2, "state")), ("hidden",))
            return Phase(((1, "hidden"),), ("state",)), rest
        writes = ("hidden", "state") if self.cell is _lstm else ("hidden",)
        return (Phase(tuple((k, "hidden") for k in range(self.gates)), writes),)


def _layer(
    kind: _Kind,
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
    if kind.cell is not _lstm and (state or peepholes):
        raise ArgumentError("only an LSTM has a cell state and peepholes")
    if layout:
        x, hidden, state = (each and c("transpose", each, (1, 0, 2)) for each in (x, hidden, state))
    (steps, batch, features), size, gates = x.shape, r.shape[-1], kind.gates
    rows = (len(ways), gates * size)
    if (w.shape, r.shape) != ((*rows, features), (*rows, hidden_size or size)) or not size:
        raise ArgumentError(f"weights of shapes {w.shape} and {r.shape} do not fit {x.shape}")
    names, count = activations or kind.activations * len(ways), len(kind.activations)
    functions = _activations(names, activation_alpha, activation_beta, clip)
    if len(functions) < count * len(ways):
        raise ArgumentError(f"it has {len(functions)} activations, and needs {count * len(ways)}")
    option, phases = (
        bool(input_forget or linear_before_reset),
        kind.phases(bool(linear_before_reset)),
    )
    cells = tuple(
        Cell(kind.cell, (*functions[k * count :][:count], option), phases, is_reversed)
        for k, is_reversed in enumerate(ways)
    )
    lanes = lanes_for(c.assembler.net.place, x.dtype)
    padded = size + -size % lanes

    def by_gate(given: Value, parts: int, *rest: int) -> Any:
        """As (directions, parts, padded, *rest)."""
        whole = c.reshape(given, (len(ways), parts, size, *rest))
        return c("pad", whole, [0, padded - size], axes=[2]) if padded > size else whole

    extras, width = peepholes and by_gate(peepholes, 3), len(ways) * gates * padded
    if b:
        own, recurrent = c("split", by_gate(b, 2 * gates), 2, 1)
        if kind.cell is _gru:  # the reset gate may scale the candidate's recurrent bias
            recurrent, extras = c("split", recurrent, [2, 1], 1)
            recurrent = c("pad", recurrent, [0, 1], axes=[1])
        b = c.reshape(c("add", own, recurrent), (width,))
    w = c("transpose", c.reshape(by_gate(w, gates, features), (width, features)))
    fed = c.reshape(c("matmul", x, w, b), (steps, batch, len(ways), gates, padded))
    r = c.reshape(by_gate(r, gates, size), (len(ways), gates, padded // lanes, lanes, size))
    r = c("transpose", r, (0, 2, 4, 1, 3))
    y, *last = c(recurrence, fed, r, extras, lengths, hidden, state, cells=cells)
    if layout:
        return [c("transpose", y, (2, 0, 1, 3)), *(c("transpose", k, (1, 0, 2)) for k in last)]
    return [y, *last]


_recurrent = partial(operator, direction=("forward", "reverse", "bidirectional"), layout=[0, 1])
_recurrent("LSTM", outputs=3, linear_before_reset=[])(
    partial(_layer, _Kind(_lstm, 4, ["Sigmoid", "Tanh", "Tanh"]))
)
_recurrent("GRU", outputs=2, input_forget=[])(partial(_layer, _Kind(_gru, 3, ["Sigmoid", "Tanh"])))
_recurrent("RNN", outputs=2, input_forget=[], linear_before_reset=[])(
    partial(_layer, _Kind(_rnn, 1, ["Tanh"]))
)
