"""With `mutates`, in-place statements write to the caller's arrays, as they do in NumPy."""

import pickle
import subprocess
import sys
import tracemalloc
from typing import NamedTuple

import numpy as np
import pytest
from support.arrays import assert_close, assert_same, sample, widened
from support.errors import refused
from support.processes import without_compiler

import registry


def adamw(p, m, v, g, *, step=1, lr=0.1, beta1=0.9, beta2=0.99, eps=1e-3, decay=0.1):
    p *= 1 - lr * decay
    m += (g - m) * (1 - beta1)
    v *= beta2
    v += (1 - beta2) * g * g
    g *= 0  # not named in `mutates`
    p -= lr / (1 - beta1**step) * m / (np.sqrt(v / (1 - beta2**step)) + eps)


def clipped_step(p, count, g):
    count += 1
    norm = np.sqrt((g * g).sum())
    p[1:] -= g[:-1] / np.maximum(norm, 1) / count
    return norm, p


def momentum(p, m, g, *, lr=0.5):
    m *= 0.5
    m += g
    p -= lr * m


ADAMW = registry.transform(adamw, mutates=("v", "p", "m"))
CLIPPED = registry.transform(clipped_step, mutates=["p", "count"])
MOMENTUM = registry.transform(mutates=("p", "m"), dtypes=["float32"])(momentum)


def on(place, arrays):
    return [x.copy("K") if place == "cpu" else registry.asarray(x, place) for x in arrays]


def read(x):
    return x if isinstance(x, np.ndarray) else x.numpy()


def test_an_optimizer_step_follows_numpy_on_cold_and_warm_calls(place):
    for size in (1, 37, 70_001):
        start = [sample(size), np.zeros(size, "f4"), np.zeros(size, "f4")]
        own, exact = on(place, start), list(map(widened, start))
        for step in range(1, 5):
            g = sample(size, seed=step)
            [placed] = on(place, [g])
            assert ADAMW(*own, placed, step=step) is None
            assert_same(read(placed), g)
            adamw(*exact, widened(g), step=step)
        for got, expected in zip(own, exact, strict=True):
            assert_close(read(got), expected, scale=8)


def test_an_array_formula_mutates_and_returns(place):
    start = [sample((9, 20)), np.zeros((), "f4")]
    own, exact = on(place, start), list(map(widened, start))
    for step in range(5):
        g = sample((9, 20), seed=step)
        norm, p = CLIPPED(*own, *on(place, [g]))
        assert p is own[0]
        assert_close(read(norm), clipped_step(*exact, widened(g))[0], scale=8)
    assert read(own[1]) == 5
    assert_close(read(own[0]), exact[0], scale=8)


def test_a_mutated_array_may_be_smaller_than_another():
    def counted(p, count):
        count += 1
        p /= count

    op, p, count = registry.transform(counted, mutates=("p", "count")), np.ones(5), np.zeros(())
    for _ in range(4):
        op(p, count)
    assert count == 4
    assert_close(p, np.full(5, 1 / 24))
    with pytest.raises(ValueError, match="broadcast"):
        MOMENTUM(np.ones(1, "f4"), np.ones(1, "f4"), np.ones(4, "f4"))


def test_strided_arrays_are_written_where_they_lie():
    whole, g = sample((2, 12, 10)), sample(5)
    exact = widened(whole)
    for _ in range(3):
        MOMENTUM(whole[0, ::-1, ::2], m=whole[1, :5, :].T[:1].repeat(12, 0), g=g)
        momentum(exact[0, ::-1, ::2], exact[1, :5, :].T[:1].repeat(12, 0), g)
        MOMENTUM(whole[0, :, 1::2], whole[1, :, ::2], g)
        momentum(exact[0, :, 1::2], exact[1, :, ::2], g)
    assert_close(whole, exact, scale=8)


def test_bad_arguments_are_refused_by_name_with_nothing_written():
    p, m, g, fixed = (np.ones(8, "f4") for _ in range(4))
    fixed.flags.writeable = False
    for _ in range(3):
        MOMENTUM(p.copy(), m.copy(), g)
        CLIPPED(p.copy(), np.zeros((), "f4"), g)
    for op, args, message in [
        (MOMENTUM, (p, fixed, g), "m is read-only"),
        (MOMENTUM, (p, [1.0] * 8, g), "m, which must be an array, not list"),
        (MOMENTUM, (p, 1.0, g), "m, which must be an array, not float"),
        (MOMENTUM, (p, m.astype(">f4"), g), "m is written in place, so must be in native"),
        (MOMENTUM, (p, m, p.view()), "p is written in place, and shares memory with g"),
        (MOMENTUM, (p, p, g), "shares memory with m"),
        (MOMENTUM, (p, m, m[::-1]), "shares memory with g"),
        (CLIPPED, (p, np.zeros((), "f4"), p), "shares memory with g"),
    ]:
        with pytest.raises(registry.RegistryError, match=message):
            op(*args)
    assert (np.stack([p, m]) == 1).all()
    with pytest.raises(TypeError, match=r"names of arrays \(p, m, g\), not 'lr'"):
        registry.transform(momentum, mutates="lr")
    with pytest.raises(TypeError, match="no gradient"):
        MOMENTUM.grad  # noqa: B018
    with pytest.raises(ValueError, match="never change"):
        registry.Graph().call(MOMENTUM, p, m, g)


def test_derived_scalars_follow_each_number():
    def fill(p, *, a, n):
        p[...] = np.copysign(2.0**n, -a)
        return p

    op, p = registry.transform(fill, mutates="p"), np.zeros(3)
    for a, n in [(0.0, 1), (0.0, 1), (-0.0, 1), (-0.0, 2), (float("0"), 2), (0.0, 2), (0.0, 1)]:
        assert op(p, a=a, n=n)[0] == np.copysign(2.0**n, -a)
    for _ in range(2):
        refused(OverflowError, "out of range", op, p, a=0.0, n=5000)


class Report(NamedTuple):
    before: np.ndarray
    parts: dict


def test_results_come_in_the_formulas_own_containers():
    def step(p, g):
        before = p.copy()
        p -= g
        return Report(before, {"p": p, "note": None, "twice": [2 * g]})

    op, p, g = registry.transform(step, mutates="p"), np.zeros(5, "f4"), np.ones(5, "f4")
    for count, call in enumerate([*[lambda: op(p, g)] * 3, registry.lookup(op).bind(p, g)]):
        made = call()
        assert (type(made), made.parts["note"], type(made.parts["twice"])) == (Report, None, list)
        assert made.parts["p"] is p
        assert_same(made.before, g * -count + 0)
        assert_same(made.parts["twice"][0], 2 * g)


def test_an_outer_array_that_the_formula_reads_is_not_written():
    outer = np.ones(8, "f4")

    def elementwise(p):
        p *= 2
        p += outer

    def shaped(p):
        p *= 2
        p += outer[::-1] / p.sum()

    for op in (registry.transform(each, mutates="p") for each in (elementwise, shaped)):
        for _ in range(4):
            op(np.ones(8, "f4"))
        refused(ValueError, "p is written in place, and shares memory with an outer", op, outer)
    assert (outer == 1).all()


def by_rows(p, g):
    p -= g / np.sqrt((p * p).sum(-1, keepdims=True))


def by_the_whole(p, g):
    p -= g * np.sqrt((p * p).sum())


def by_other_rows(p, g):
    p += g * p.max(0)[:, None]


def by_neighbours(p, g):
    p += np.roll(p, 1, -1) * g


def read_again(p, g):
    before = p * g
    p += 1
    return before / p.max() + p.min()


@pytest.mark.slow(but=["cpu-by_rows", "cpu-by_other_rows"])
@pytest.mark.parametrize("step", [by_rows, by_the_whole, by_other_rows, by_neighbours, read_again])
def test_an_array_formula_reads_each_element_before_it_is_written(place, step):
    op = registry.transform(step, mutates="p")
    for size, order in (3, "C"), (16, "C"), (37, "F"), (150, "C"):
        start, g = (np.array(sample((size, size), seed=k), order=order) for k in range(2))
        for _ in range(3):
            own, exact = on(place, [start, g]), widened(start)
            returned, expected = op(*own), step(exact, widened(g))
            assert_close(read(own[0]), exact, scale=2 * size)
            if expected is not None:
                assert_close(read(returned), expected, scale=8)


def test_an_array_formula_copies_nothing_that_it_can_write_over():
    op, p, g = registry.transform(by_rows, mutates="p"), *np.ones((2, 1000, 1001), "f4")
    for _ in range(3):
        op(p, g)
    tracemalloc.start()
    op(p, g)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < p.nbytes / 10


PACKED = """
import registry

@registry.transform(mutates="p", dtypes=["float32"])
def descend(p, g, *, lr=0.5):
    p -= (1 - lr) * g

@registry.transform(mutates="p", dtypes=["float32"])
def centre(p):
    p -= (mean := p.mean(-1, keepdims=True))
    return {"mean": mean}
"""


@pytest.mark.slow
def test_it_ships_in_a_pack(prebuilt, tmp_path):
    (tmp_path / "steps.py").write_text(PACKED)
    command = [sys.executable, "-m", "registry", "build", "steps", "--isas", "baseline"]
    subprocess.run(command, cwd=tmp_path, check=True)
    code = """from steps import centre, descend
p = np.float32([[1, 2, 6], [0, 0, 3]])
print(descend(p, p * 0 + 4, lr=0.75), centre(p)["mean"].tolist(), p.tolist())"""
    expected = "None [[2.0], [0.0]] [[-2.0, -1.0, 3.0], [-1.0, -1.0, 2.0]]\n"
    assert without_compiler(code, tmp_path, REGISTRY_ISA="baseline") == expected


def test_lookup_bind_out_and_pickling():
    local = registry.transform(lambda p, g: np.subtract(p, g, out=p) * 2, mutates="p")
    p, g, out = np.zeros(20, "f4"), np.ones(20, "f4"), np.empty(20, "f4")
    bound = registry.lookup(local).bind(p, g, out=out)
    for call in (
        bound,
        bound,
        lambda: registry.lookup(local)(p, g=g, out=out),
        lambda: pickle.loads(pickle.dumps(local))(p, g, out=out),
    ):
        before = p.copy()
        assert call() is out
        assert_same(p, before - 1)
        assert_same(out, 2 * p)


def test_inside_a_formula_it_writes_to_that_formulas_arrays():
    def twice(p, m, g):
        MOMENTUM(p, m, g)
        MOMENTUM(p, m, g)
        return m

    p, m, g = np.zeros(9, "f4"), np.zeros(9, "f4"), np.ones(9, "f4")
    assert_same(registry.transform(twice, mutates="p")(p, m, g), 1.5 * g)
    assert_same(p, -1.25 * g)
    assert not m.any()


def test_torch_hears_of_each_write():
    torch = pytest.importorskip("torch")
    p, m, g = torch.zeros(8), torch.zeros(8), torch.ones(8)
    for count in range(1, 5):
        MOMENTUM(p, m, g)
        assert (p._version, m._version, g._version) == (count, count, 0)
    assert m[0] == 1.875


@pytest.mark.slow
def test_the_checker_covers_it():
    assert registry.check(MOMENTUM)
