"""A formula follows the outer values that it reads. Work that runs later keeps them."""

import array
import dataclasses
import enum
import functools
import os
import pickle
import sys
import tracemalloc
import types
from collections import OrderedDict, defaultdict, namedtuple

import numpy as np
import pytest
from support.arrays import assert_same
from support.calls import warmed
from support.cuda import on_device

import registry
from registry import ops
from registry.dispatch.op import dispatcher_of

X = np.float32([[1, 2, 3], [4, 5, 6]])


def standardizing():
    mean, variance = np.zeros(3, "f4"), np.ones(3, "f4")

    def change():
        mean[:], variance[:] = mean + 2, variance * 16

    return lambda x: (x - mean) / np.sqrt(variance), change


def through(read, make=lambda: np.float32([2, 3, 4])):
    """A formula that multiplies by what `read` gets from some state, and a change to the state."""

    def case():
        state = make()

        def change():
            state[0] += 1

        return lambda x: x * read(state), change

    return case


def with_attribute(make):
    def case():
        holder = make()

        def change():
            holder.scale += 1

        return lambda x: x * holder.scale, change

    return case


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 2.0


class Layer:
    def __init__(self):
        self.weight, self.calls, self.rng = np.float32([1, 2, 3]), 0, np.random.default_rng(0)

    @property
    def norm(self):
        return self.weight.sum()

    def forward(self, x):
        return x / self.norm

    __call__ = forward

    def change(self):
        self.weight *= 2


def a_method():
    return (layer := Layer()).forward, layer.change


def a_callable_object():
    return (layer := Layer()), layer.change


def a_module():
    module = types.ModuleType("settings")
    module.scale = 2.0
    return module


def a_partial():
    table = np.float32([1, 4, 9])
    return functools.partial(lambda w, x: x * np.sqrt(w), table), lambda: table.fill(table[0] * 4)


def a_helpers_default():
    table = np.float32([1, 4, 9])

    def root(w=table):
        return np.sqrt(w)

    return lambda x: x * root(), lambda: table.fill(table[0] * 4)


def another_op():
    scale = 2.0
    inner = registry.transform(lambda x: x * scale, name="inner")

    def change():
        nonlocal scale
        scale += 1

    return lambda x: inner(x) + 1, change


def a_ufunc():
    function = np.negative

    def change():
        nonlocal function
        function = np.square if function is np.negative else np.negative

    return lambda x: function(x), change


def a_class_attribute():
    class Config:
        scale = 2.0

    config = Config()
    return lambda x: x * config.scale + Config.scale, lambda: setattr(
        Config, "scale", config.scale + 1
    )


def a_late_attribute():
    config = types.SimpleNamespace()

    def change():
        config.scale = getattr(config, "scale", 1.0) + 1

    return lambda x: x * getattr(config, "scale", 1.0), change


def an_alias():
    whole = np.float32([1, 2, 3, 4])
    head = whole[:3]
    return lambda x: x * head - whole[1:] ** 2, lambda: np.add(whole, 1, out=whole)


def a_quantity():
    table = pytest.importorskip("pint").Quantity(np.float32([1, 2, 3]), "km")
    return lambda x: x * table.m_as("m"), lambda: table.magnitude.fill(5)


def a_data_array():
    table = pytest.importorskip("xarray").DataArray(np.float32([1, 2, 3]))
    return lambda x: x * (table * 2).to_numpy(), lambda: table.values.fill(5)


def a_series():
    table = pytest.importorskip("pandas").Series(np.float32([1, 2, 3]), list("abc"))
    return lambda x: x * table["b"], lambda: setattr(table, "index", table.index[[1, 0, 2]])


def a_torch_module():
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(1, 3)
    return lambda x: x + layer.bias.detach().numpy() * 2, lambda: torch.nn.init.ones_(layer.bias)


def a_spline():
    spline = pytest.importorskip("scipy.interpolate").CubicSpline([0, 1, 2], [1, 3, 2])
    return lambda x: x * spline([0, 0.5, 1]), lambda: spline.c.fill(1)


def a_tensor():
    return through(lambda t: t.numpy() ** 2, lambda: pytest.importorskip("torch").ones(3))()


def a_named_tuple():
    pair = namedtuple("Pair", "table other")(np.ones(3, "f4"), None)
    return lambda x: x * -pair.table, lambda: pair.table.fill(pair.table[0] + 1)


CASES = {
    "standardizing": standardizing,
    "itself": through(lambda w: w),
    "a view": through(lambda w: w[None, :].T.reshape(1, 3)),
    "an element": through(lambda w: w[0]),
    "a float": through(lambda w: float(w[0])),
    "a sum": through(lambda w: w.sum()),
    "a function": through(np.linalg.norm),
    "a copy": through(lambda w: w[[0, 1, 2]]),
    "a conversion": through(lambda w: w.astype("f8")),
    "a branch": through(lambda w: 2 if w[0] % 2 else 3),
    "a buffer": through(lambda w: np.frombuffer(w, "f4") + 1),
    "rank 0": through(lambda w: w[0, ...]),
    "a list": through(lambda w: w, lambda: [2, 3, 4]),
    "a dict": through(lambda d: d[0], lambda: {0: 2.0}),
    "an ordered dict": through(lambda d: d.get(0), lambda: OrderedDict({0: 2.0})),
    "a default dict": through(lambda d: d[0] + 1, lambda: defaultdict(float)),
    "arrays in a list": through(lambda w: np.sqrt(w[0]), lambda: [np.ones(3, "f4")]),
    "an array.array": through(lambda w: w[0], lambda: array.array("d", [2])),
    "a namespace": with_attribute(lambda: types.SimpleNamespace(scale=2.0)),
    "slots": with_attribute(Slotted),
    "a module": with_attribute(a_module),
    **{
        each.__name__: each
        for each in (
            *(a_method, a_callable_object, a_partial, a_helpers_default, another_op, a_ufunc),
            *(a_class_attribute, a_late_attribute, an_alias, a_tensor, a_named_tuple),
            *(a_quantity, a_data_array, a_series, a_torch_module, a_spline),
        )
    },
}


def in_a_plan(op, shape=(None, 3)):
    graph = registry.Graph()
    graph.output("y", graph.call(op, graph.call("abs", graph.input("x", shape))))
    return registry.compile(graph)


@pytest.mark.parametrize("case", CASES)
def test_a_call_follows_a_change_and_a_plan_does_not(case):
    function, change = CASES[case]()
    op = registry.transform(function)
    first, plan = function(X), in_a_plan(op)
    assert_same(op(X), first)
    assert_same(op(X), first)
    change()
    assert not np.array_equal(function(X), first)
    assert_same(op(X), function(X))
    assert_same(plan.run({"x": X})["y"], first)  # its first run, so it is traced only now
    assert_same(pickle.loads(pickle.dumps(dispatcher_of(op).frozen()))(X), function(X))


def test_every_way_of_calling_follows(place):
    function, change = standardizing()
    op, there = registry.transform(function), registry.asarray(X, place)
    kernel, gradient = registry.lookup(op, place), registry.lookup(op.grad, place)
    bound, bound_gradient = kernel.bind(there), gradient.bind(there, there)
    result = bound()
    for step in range(3):
        assert bound() is result
        for got in result, kernel(there), op(there):
            assert_same(got.numpy(), function(X))
        for got in bound_gradient(), gradient(there, there), op.grad(there, there):
            assert_same(got.numpy(), X / 4**step)
        change()


def test_an_op_that_was_defined_again_still_follows_its_arrays():
    function, change = standardizing()
    op = registry.transform(function)
    op(X), registry.transform(standardizing()[0]), change()
    assert_same(op(X), function(X))


def test_a_plan_keeps_its_values_for_every_shape_and_use():
    function, change = standardizing()
    op, images = registry.transform(function, name="kept"), np.ones((1, 1, 2, 3), "f4")
    weight, graph = registry.asarray(np.ones((1, 1, 1, 1), "f4")), registry.Graph()
    x = graph.input("x", (None, 1, 2, 3))
    graph.output("slope", graph.call(op.grad, x, x))
    for k, activation in enumerate([op, functools.partial(op), "kept"]):
        graph.output(f"y{k}", graph.call("conv2d", x, weight, activation=activation))
    plan, bound = registry.compile(graph), registry.lookup("conv2d")
    bound = bound.bind(images, np.ones((1, 1, 1, 1), "f4"), activation=op)
    for batch in 1, 2:
        x = images.repeat(batch, 0)
        for got in plan.run({"x": x}).values():
            assert_same(got, x)
        assert_same(bound(), images)
        change()
        ops.add(weight, 1, out=weight)


def test_a_default_array_is_followed_and_kept():
    table = np.float32([1, 4, 9])
    op = registry.transform(lambda x, w=table: x * np.sqrt(w))
    plan, first = in_a_plan(op), op(X)
    table *= 4
    assert_same(op(X), 2 * first)
    assert_same(plan.run({"x": X})["y"], first)


def test_an_array_that_only_the_kernel_reads_is_never_copied_or_traced_for():
    traces, state = (
        [],
        {"big": np.ones(2**20, "f4"), "unused": np.ones(2**20), "small": np.ones(1, "f4")},
    )

    @registry.transform
    def op(x):
        traces.append(1)
        return x * state["big"][None] + np.sqrt(state["small"]) * state["unused"].ndim

    x = np.ones((1, 2**20), "f4")
    op(x[:, :1]), op(x, out=x)
    tracemalloc.start()
    for value in 2, 3:
        state["big"].fill(value), state["unused"].fill(value)
        op(x, out=x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (x.min(), x.max(), len(traces), peak < 2**16) == (16, 16, 1, True)


def test_what_a_formula_does_not_read_is_not_watched():
    op = registry.transform((layer := Layer()).forward)
    op(X)
    definition = dispatcher_of(op).current()
    layer.calls += layer.rng.integers(1, 5)
    assert dispatcher_of(op).current() is definition
    settled = registry.transform(lambda x: np.where(x > np.pi, ops.relu(x), 0))
    assert dispatcher_of(settled).closure is None


def test_state_that_cannot_be_watched_is_read_at_each_call():
    ours, theirs = np.random.default_rng(0), np.random.default_rng(0)
    op = registry.transform(lambda x: x + ours.random(3, "f4"))
    for _ in range(3):
        assert_same(op(X), X + theirs.random(3, "f4"))
    noisy = registry.transform(lambda x: x + np.random.rand(3))
    assert len({noisy(X).tobytes() for _ in range(3)}) == 3


def test_a_formula_that_changes_what_it_reads():
    state = {"table": np.zeros(3, "f4")}

    def counting(x):
        state["table"] += 1
        return x * (state["table"] + 0)

    op = registry.transform(counting)
    assert [op(X)[0, 0] for _ in range(3)] == [1, 2, 3]


def test_the_environment_and_a_local_import(monkeypatch):
    monkeypatch.setitem(sys.modules, "settings", module := a_module())
    module.table = np.ones(3, "f4")

    def formula(x):
        from settings import table

        return x * (table * np.float32(os.environ["SCALE"]))

    op = registry.transform(formula)
    for scale, value in ("2", 1), ("3", 1), ("3", 5):
        monkeypatch.setenv("SCALE", scale)
        module.table.fill(value)
        assert_same(op(X), formula(X))


def test_coefficients_are_followed(cuda):
    coefficients = np.float32([1, 2])
    op = registry.transform(lambda x: np.polyval(coefficients, x))
    for _ in range(2):
        assert_same(on_device(op)(X), np.polyval(coefficients, X))
        coefficients += 1


def test_an_outer_array_with_a_meaning_is_refused():
    masked = np.ma.masked_array([1.0, 2, 3], [0, 1, 0])
    with pytest.raises(TypeError, match=r"closes over.*filled"):
        registry.transform(lambda x: x * masked)(X)


def test_a_plan_can_hold_a_formula_that_reads_an_enum():
    class Level(enum.Enum):
        HIGH = 3.0

    raised = registry.transform(lambda x: x * Level.HIGH.value)
    graph = registry.Graph()
    graph.output("y", graph.call(raised, graph.input("x", X.shape)))
    assert_same(registry.compile(graph).run({"x": X})["y"], X * 3)


SCALE = 2.0


def test_a_warm_call_checks_a_global_without_running_python(monkeypatch):
    op = registry.transform(lambda x: x * SCALE)
    for scale in 2.0, 3.0, 2.0:
        monkeypatch.setitem(globals(), "SCALE", scale)
        assert_same(warmed(op, X), X * scale)
        assert_same(op.grad(X, X), X * scale)
