"""One trace serves many shapes with the same kernels, and never a shape that it is wrong for."""

import functools
import itertools
import math
from contextlib import suppress

import numpy as np
import pytest
import scipy.special
from numpy.lib.stride_tricks import sliding_window_view
from support import random_programs
from support.arrays import assert_close, sample, widened

import registry
from registry.backends import loader
from registry.dispatch.op import definition_of
from registry.formula.formula import Formula
from registry.formula.shapes import sizes
from registry.formula.shapes.symbols import Symbols

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def group_norm(x, weight):
    y = x.reshape(len(x), 4, -1)
    y = (y - y.mean(-1, keepdims=True)) / np.sqrt(y.var(-1, keepdims=True) + 0.5)
    return y.reshape(x.shape) * weight[:, None]


def cross_entropy(logits, labels):
    return -scipy.special.log_softmax(logits, -1)[np.arange(len(labels)), labels].sum()


def rope(x, cos):
    half = x.shape[-1] // 2
    a, b = x[..., :half], x[..., half:]
    return np.concatenate([a * cos - b, b * cos + a], -1)


def causal(scores):
    count = scores.shape[-1]
    seen = np.arange(count)[:, None] >= np.arange(count)
    return scipy.special.softmax(np.where(seen, scores / math.sqrt(count), -np.inf), -1)


def blurred(u):
    p = np.pad(u, 1)
    across = p[:, 2:] + p[:, :-2] + 2 * p[:, 1:-1]
    return np.tanh(across[2:] - across[:-2])


def relaxed(u):
    v = u.copy()
    v[1:-1, 1:-1] = (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4
    return v


def pairs(x):
    return np.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape) + x


#: Each formula, and its arguments' shapes for two sizes. A list stands for labels.
CASES = {
    "norm": (
        lambda x, w: w * x / np.sqrt((x * x).sum(-1, keepdims=True) / x.shape[-1] + 0.5),
        lambda a, b: [(a, b), (b,)],
    ),
    "rope": (rope, lambda a, b: [(3, a, 2 * b), (a, b)]),
    "blurred": (blurred, lambda a, b: [(a, b)]),
    "group norm": (group_norm, lambda a, b: [(a + 1, 4 * b + 4, a + 1), (4 * b + 4,)]),
    "cross entropy": (cross_entropy, lambda a, b: [(a, b + 1), [a]]),
    "causal": (causal, lambda a, b: [(a, b + 1, b + 1)]),
    "relaxed": (relaxed, lambda a, b: [(a + 2, b + 2)]),
    "pairs": (pairs, lambda a, b: [(a, 2 * b)]),
    "columns": (lambda x: np.exp(x - x.sum(0)) + x.T.sum(1), lambda a, b: [(a, b)]),
    "edges": (lambda x: np.diff(np.pad(x, ((0, 0), (1, 1)), "edge")), lambda a, b: [(a, b + 1)]),
    "rolled": (lambda x: np.roll(x, 1, 0) * np.flip(x, 1), lambda a, b: [(a, b)]),
    "lookup": (lambda table, k: np.exp(table)[k] * 2, lambda a, b: [(b + 1, a), [a]]),
    "windows": (lambda x: sliding_window_view(x, 3, 1).mean(-1), lambda a, b: [(a, b + 3)]),
    "vector": (lambda x, w: np.tanh(x @ w), lambda a, b: [(a, b), (b,)]),
    "joined": (lambda x, y: np.hstack([x * 2, y]).sum(1), lambda a, b: [(a, b), (a, a)]),
    "flat": (lambda x: x.ravel()[::-1] * x.size, lambda a, b: [(a, b)]),
    "pinned": (lambda x: x.sum(-1) * np.float32(1 + x.shape[-1]), lambda a, b: [(a, b)]),
}


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def agrees(op, *args):
    """Compare a call with NumPy's, and give its first result."""
    function = op.__wrapped__
    got, usual = as_tuple(op(*args)), as_tuple(function(*map(np.copy, args)))
    exact = as_tuple(function(*(widened(each).copy() for each in args)))
    for own, like, expected in zip(got, usual, exact, strict=True):
        assert own.dtype == np.asarray(like).dtype
        assert_close(own, np.asarray(expected), scale=16 * np.abs(expected).max(initial=1))
    return got[0]


@pytest.mark.slow(but=["norm", "rope", "blurred"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("first", [(1, 1), (6, 20)], ids=["from ones", "from usual"])
def test_a_new_size_never_compiles(name, first):
    function, shapes = CASES[name]
    op, loaded = registry.transform(function, name=f"{name} {first}"), None
    for a, b in [first, *itertools.product([0, 1, 2, 3, 8], [0, 1, 2, 5, 8]), (130, 70)]:
        args = [
            np.arange(own[0]) % (b + 1) if type(own) is list else sample(own, seed=k)
            for k, own in enumerate(shapes(a, b))
        ]
        dout = sample(agrees(op, *args).shape, seed=5)
        gradient, x = as_tuple(op.grad(*args, dout))[0], widened(args[0])
        direction, others = sample(x.shape, "f8", 6), list(map(widened, args[1:]))
        above, below = (function(x + k * direction, *others) for k in (1e-6, -1e-6))
        slope = ((above - below) * dout).sum() / 2e-6
        assert abs((gradient * direction).sum() - slope) <= 1e-4 * (np.abs(gradient).sum() + 1)
        loaded = loaded or set(loader._loaded)
        assert set(loader._loaded) == loaded, (a, b)


def test_one_trace_serves_every_size_and_one_kernel_any_leading_axes(monkeypatch):
    op, traces, run = registry.transform(CASES["norm"][0]), [], Formula._record_shaped
    agrees(op, sample((3, 40)), sample(40))
    loaded = len(loader._loaded)
    monkeypatch.setattr(Formula, "_record_shaped", lambda *a: traces.append(a) or run(*a))
    for shape in [(1, 1), (0, 7), (7, 0), (40, 40), (2, 70_000)]:
        agrees(op, sample(shape), sample(shape[-1]))
    assert not traces
    for shape in [(9,), (2, 3, 9), (2, 1, 3, 9), (1, 2, 1, 2, 2, 9)]:
        agrees(op, sample(shape), sample(9))
    assert len(loader._loaded) == loaded


def with_python(x):
    rows, n = x.shape
    quotient, rest = divmod(n, 2)
    scale = {1: 5, 4: 7}.get(n, 1) + len(f"{rows}") + len([0] * n) + quotient + rest
    return x.sum(1) * scale + (3 if isinstance(n, int) and type(n) is int else 0)


def with_error_caught(x):
    try:
        return x.sum(0) * (6 // (len(x) - 2))
    except ZeroDivisionError:
        return x.sum(0)


def with_refusal_caught(x):
    for attempt in (lambda: x[7], lambda: x.reshape(-1, 6), lambda: x[0] + x[:, 0]):
        with suppress(IndexError, ValueError):
            return attempt().sum()
    return -x.sum()


@functools.cache
def ramp(length):
    return np.arange(length, dtype="f4")


def with_real_ranges(x):
    total = sum(x[:, k] for k in np.arange(x.shape[1])[::3])
    return total * np.arange(x.shape[1])[-1].item() + np.zeros(len(x))[1:].size


USES = [
    with_python,
    with_error_caught,
    with_refusal_caught,
    lambda x: x.max(0) if len(x) > 2 else x.min(0),
    lambda x: sum(x[:, k] * k for k in range(min(x.shape[1], 3))),
    lambda x: x * np.linspace(0, 1, x.shape[1]) + np.arange(0, 2 * x.shape[1], 2) / x.shape[1],
    lambda x: (x[:3, -2:].sum(), x[-1, x.shape[1] // 2], x.squeeze().sum(0), x[:, ::-2]),
    lambda x: x.reshape(np.prod(x.shape)) * 2 ** (len(x) - 3) + np.sqrt(x.shape[1]),
    lambda x: np.pad(x, ((0, -len(x) % 4), (2, 0)), "reflect"),
    lambda x: x[:, np.arange(x.shape[1]) % 2 == 0] + np.shape(x)[0] + np.size(x),
    lambda x: (*np.array_split(x, 3, 1), x.diagonal(1), np.roll(x, len(x) + 1, 1)),
    with_real_ranges,
    lambda x: x * ramp(x.shape[1]) + np.cos(np.arange(len(x)) / len(x)).astype("f4")[:, None],
    lambda x: x[np.arange(len(x))[::-1], np.arange(1, len(x) + 1) % x.shape[1]],
]


@pytest.mark.slow(but=["0", "1"])
@pytest.mark.parametrize("case", range(len(USES)), ids=str)
def test_python_may_do_as_it_likes_with_sizes(case):
    op = registry.transform(USES[case])
    for shape in [(2, 4), (5, 6), (1, 1), (3, 1), (11, 4), (1, 6), (5, 5), (5, 6)]:
        agrees(op, sample(shape))


def test_a_call_that_numpy_refuses_is_refused_after_one_that_it_takes():
    for function, good, bad in [
        (lambda x: x[4].sum(), 6, 4),
        (lambda x: x.reshape(3, -1).sum(), 6, 4),
        (lambda x: np.split(x, 2)[0].sum(), 6, 5),
        (lambda x: (x[1:] + x[:3]).sum(), 4, 6),
        (lambda x: x.squeeze(0).sum(), 1, 2),
        (lambda x: x.sum() / (1 // len(x) + 1), 1, 0),
    ]:
        formula = definition_of(registry.transform(function)).formula
        formula.trace_symbolic((np.dtype("f4"),), [(good,)])
        with pytest.raises(registry.RegistryError, match="lambda"):
            formula.trace_symbolic((np.dtype("f4"),), [(bad,)])


def test_sizes_act_as_ints_in_every_call_that_passes_their_guards():
    operations = (
        "{}+{} {}-{} {}*{} {}//({}+20) {}%({}*0+3) min({},{}) int({}=={}) ({}-{})//2".split()
    )
    for seed in range(300):
        rng, texts = np.random.default_rng(seed), ["a", "b", "c", "1", "2"]
        for _ in range(5):
            texts.append(f"({rng.choice(operations).format(*rng.choice(texts[:8], 2))})")
        function = eval(f"lambda a, b, c: ({', '.join(texts)})")
        symbols, first = Symbols(), tuple(rng.integers(0, 4, 3).tolist())
        results = sizes.evaluator(function(*symbols.shape_of(0, first)))
        assert symbols.validity.values_at([first]) is not None
        for shape in itertools.product(range(4), repeat=3):
            if (values := symbols.validity.values_at([shape])) is not None:
                assert results(values) == function(*shape), (texts, first, shape)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(300, 330, 10))
def test_random_programs_at_other_sizes(first):
    for seed in range(first, first + 10):
        random_programs.check_other_sizes(seed)
