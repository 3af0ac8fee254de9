"""An array formula is a full op: it can be looked up, bound, shipped, checked and composed."""

import pickle
import tracemalloc

import numpy as np
import pytest
from support.arrays import assert_close, assert_same, sample, widened
from support.interpreter import interpreted

import registry
from registry import ops
from registry.backends import loader


def centred(x, weight, eps=1e-6):
    return weight * (x - x.mean(-1, keepdims=True)) / (x.shape[-1] ** 0.5 + eps)


OP = registry.transform(centred, dtypes=["float32"])
X, WEIGHT = sample((6, 40)), sample(40, seed=1)
EXPECTED = centred(widened(X), widened(WEIGHT))


def test_lookup_bind_out_and_pickling():
    kernel, x, out = registry.lookup(OP), X.copy(), np.empty((40, 6), "f4").T
    assert kernel.symbol in kernel.source
    call = kernel.bind(x, WEIGHT, out=out)
    x *= 2
    assert call() is out
    assert_close(out, 2 * EXPECTED, scale=4)
    for each in (OP, kernel):
        assert_close(pickle.loads(pickle.dumps(each))(X, WEIGHT), EXPECTED, scale=4)
    with pytest.raises(ValueError, match="shape"):
        OP(X, WEIGHT, out=np.empty(6, "f4"))


def test_a_formula_that_no_sample_suits_is_still_an_op():
    op = registry.transform(lambda x: (x.reshape(7, 11).sum(0), x.max()))
    x = sample(77)
    assert_close(registry.lookup(op)(x)[0], widened(x).reshape(7, 11).sum(0), scale=8)
    assert_same(op.grad(x, np.ones(11, "f4"), np.float32(0)), np.ones(77, "f4"))


def test_a_new_size_compiles_nothing(monkeypatch):
    OP(X, WEIGHT), OP.grad(X, WEIGHT, X)
    loaded = len(loader._loaded)
    for shape in [(9, 3), (5, 1000), (2, 200_000), (3, 4, 5)]:
        x, weight = sample(shape), sample(shape[-1])
        assert_close(OP(x, weight), centred(widened(x), widened(weight)), scale=16)
        OP.grad(x, weight, x)
    assert len(loader._loaded) == loaded


def test_a_parameter_at_its_default_may_be_left_out_of_the_gradient():
    dx, dweight, deps = OP.grad(X, WEIGHT, 1e-6, X)
    assert deps.shape == ()
    for _ in range(3):
        for got, expected in zip(OP.grad(X, WEIGHT, X), (dx, dweight), strict=True):
            assert_close(got, expected, scale=16)
    scaled = registry.transform(lambda x, k=3.0: k * x)
    assert_same(scaled.grad(X, X), 3 * X)


def test_an_option_may_make_a_formula_elementwise_or_not():
    op = registry.transform(lambda x, *, total=False: x - x.sum() if total else x + 1)
    for total in [False, True] * 4:
        assert_close(op(X, total=total), op.__wrapped__(widened(X), total=total), scale=200)


def test_outer_arrays_are_followed_and_formulas_nest():
    table = sample(5)
    op = registry.transform(lambda x, k: ops.rms_norm(OP(x, table[k]), table[k]))
    k = np.arange(40) % 5
    for _ in range(4):
        table += 1
        expected = ops.rms_norm.__wrapped__(centred(widened(X), table[k]), table[k])
        assert_close(op(X, k), expected, scale=16)


def temporary_bytes(op, *args):
    outs = op(*args)
    registry.empty_cache()
    tracemalloc.start()
    op(*args, out=outs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


@pytest.mark.parametrize("dtype", ["f4", "bfloat16"])
def test_layer_norms_gradient_allocates_no_temporary_of_the_inputs_size(dtype):
    x, row = sample((1024, 1024), dtype), sample(1024, dtype)
    assert temporary_bytes(ops.layer_norm.grad, x, row, row, x) < x.nbytes / 4


def test_nor_does_that_of_a_probability_that_is_picked_from_each_row():
    def loss(x, labels):
        powers = np.exp(x - x.max(1, keepdims=True))
        return -np.log((powers / powers.sum(1, keepdims=True))[np.arange(len(x)), labels])

    x, labels, op = sample((512, 1024)), np.arange(512) * 7 % 1024, registry.transform(loss)
    assert temporary_bytes(op.grad, x, labels, np.ones(512, "f4")) < x.nbytes / 4
    exact = np.exp(widened(x)) / np.exp(widened(x)).sum(1, keepdims=True) - np.eye(1024)[labels]
    assert_close(op.grad(x, labels, np.ones(512, "f4"))[0], exact, scale=1)


def test_a_graph_runs_it_whole():
    graph = registry.Graph()
    x = graph.input("x", (2, 16, 6, 40))
    centring = registry.transform(lambda x: x - x.mean((0, 1)))
    graph.output("y", graph.call(ops.relu, graph.call(centring, graph.call(ops.add, x, 1.0))))
    x = sample((2, 16, 6, 40))
    expected = np.maximum(centring.__wrapped__(widened(x) + 1), 0)
    assert_close(registry.compile(graph).run({"x": x})["y"], expected, scale=16)


def test_a_graph_explains_it_and_runs_it_at_any_size():
    graph = registry.Graph()
    graph.output("y", graph.call(OP, graph.input("x", (None, 40)), WEIGHT))
    plan = registry.compile(graph)
    for rows in 6, 1, 3:
        assert_close(plan.run({"x": X[:rows]})["y"], EXPECTED[:rows], scale=4)
    assert OP.name in plan.explain()
    assert_close(pickle.loads(pickle.dumps(plan)).run({"x": X})["y"], EXPECTED, scale=4)


def test_a_local_formula_and_its_gradient_pickle_after_they_have_run():
    table = sample(7)
    op = registry.transform(lambda x, k: x[np.arange(len(k)), k] * table[k] / x.shape[1])
    x, k = sample((5, 7)), np.arange(5)
    y, (dx, _) = op(x, k), op.grad(x, k, x[:, 0])
    again, gradient = pickle.loads(pickle.dumps((op, op.grad)))
    assert_same(again(x[:3], k[:3]), y[:3])
    assert_same(gradient(x[:3], k[:3], x[:3, 0])[0], dx[:3])


def test_dask_runs_it_by_chunk_or_says_how_to_rechunk():
    dask = pytest.importorskip("dask.array")
    lazy = OP(dask.from_array(X, chunks=(4, -1)), WEIGHT)
    assert lazy.chunks == ((4, 2), (40,))
    assert_close(lazy.compute(), EXPECTED, scale=4)
    with pytest.raises(ValueError, match=r"x\.rechunk\(\{1: -1\}\)"):
        OP(dask.from_array(X, chunks=(4, 20)), WEIGHT)
    for formula in (lambda x: x / len(x), lambda x: x[::-1], lambda x: x - x[0], lambda x: x @ x.T):
        with pytest.raises(ValueError, match=r"x\.rechunk\(\{0: -1\}\)"):
            registry.transform(formula)(dask.from_array(X, chunks=(3, -1)))


def test_dask_cuts_labels_with_their_rows():
    dask = pytest.importorskip("dask.array")
    labels, lazy = np.arange(6) * 5, dask.from_array(X, chunks=(4, -1))
    picked = registry.transform(lambda x, k: (x[np.arange(len(k)), k], x.argmax(1)))
    got = [each.compute() for each in picked(lazy, labels)]
    assert_same(got[0], X[np.arange(6), labels])
    assert_same(got[1], X.argmax(1))
    for formula in (lambda x: x + np.arange(len(x))[:, None], lambda x: np.diff(x, axis=0)):
        with pytest.raises(ValueError, match=r"x\.rechunk\(\{0: -1\}\)"):
            registry.transform(formula)(lazy)


def checked(test):
    def formula(x):
        if not np.isfinite(x).all():
            raise ValueError("it is not finite")
        if test(x):
            raise ValueError("it fails the test")
        return x.sum(1)

    return formula


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, rate=0.5: x.sum(1) * (rate / len(x)),
        lambda x: x[:, len(x)],
        lambda x: np.roll(x, len(x), 1),
        checked(lambda x: x.mean() > 9),
        checked(lambda x: np.all(x > 9)),
        checked(lambda x: (x > 9).any() & (x < -9).any()),
    ],
)
def test_dask_refuses_numbers_and_checks_that_need_all_the_rows(formula):
    dask = pytest.importorskip("dask.array")
    with pytest.raises(ValueError, match=r"x\.rechunk\(\{0: -1\}\)"):
        registry.transform(formula)(dask.from_array(X, chunks=(3, -1)))


def test_dask_makes_a_check_of_each_element_by_chunk():
    dask = pytest.importorskip("dask.array")
    op = registry.transform(checked(lambda x: np.any(x > 99)))
    with interpreted():
        assert_close(op(dask.from_array(X, chunks=(3, -1))).compute(), X.sum(1), scale=64)
        with pytest.raises(ValueError, match="fails the test"):
            op(dask.from_array(X + 99, chunks=(3, -1))).compute()


@pytest.mark.parametrize("rows", [1, 6])
@pytest.mark.parametrize(
    ("formula", "dims", "labelled"),
    [
        (lambda x: x - x.mean(0), ("row", "feature"), {"row", "feature"}),
        (lambda x: x.max(1), ("row",), {"row"}),
        (lambda x: x.std(1, keepdims=True), ("row", "feature"), {"row"}),
        (lambda x: x.T[::-1], ("feature", "row"), {"row"}),
        (lambda x: np.diff(x), ("row", "feature"), {"row"}),
        (lambda x: np.pad(x, 1)[1:-1, 2:], ("row", "feature"), {"row"}),
        (lambda x: x @ np.ones((40, 9), "f4"), ("row", "dim_1"), {"row"}),
        (lambda x: x.sum(), (), set()),
    ],
)
def test_xarray_keeps_the_labels_of_axes_that_keep_their_positions(formula, dims, labelled, rows):
    xarray = pytest.importorskip("xarray")
    x = xarray.DataArray(X[:rows], {"row": [*"abcdef"][:rows], "feature": np.arange(40)})
    with interpreted():
        y = registry.transform(formula)(x)
    assert (y.dims, set(y.coords)) == (dims, labelled)
    assert all(y[name].equals(x[name]) for name in labelled)
    assert_close(y.values, np.asarray(formula(widened(X[:rows]))), scale=256)


def test_xarray_runs_by_chunk_and_refuses_axes_that_meet_under_two_names():
    xarray = pytest.importorskip("xarray")
    x, weight = xarray.DataArray(X, dims=("row", "feature")), xarray.DataArray(WEIGHT, dims="other")
    lazy = OP(x.chunk({"row": 4}), weight.rename(other="feature"))
    assert (lazy.dims, lazy.chunks) == (x.dims, ((4, 2), (40,)))
    assert_close(lazy.values, EXPECTED, scale=4)
    with pytest.raises(ValueError, match=r"x\.chunk\(\{'feature': -1\}\)"):
        OP(x.chunk({"feature": 20}), WEIGHT)
    with pytest.raises(ValueError, match="'other' with 'feature'"):
        OP(x, weight)
    with pytest.raises(ValueError, match="equal labels"):
        OP(x.assign_coords(feature=range(40)), xarray.DataArray(WEIGHT, {"feature": range(1, 41)}))


def test_xarray_may_name_the_axes():
    xarray = pytest.importorskip("xarray")
    x = xarray.DataArray(X.T, dims=("feature", "row"), coords={"row": [*"abcdef"]})
    named = {"input_core_dims": [["feature"], []], "output_core_dims": [["feature"]]}
    for own in x, x.chunk({"row": 4}):
        y = xarray.apply_ufunc(OP, own, WEIGHT, dask="allowed", **named)
        assert (y.dims, y.chunks is None) == (("row", "feature"), own is x)
        assert_close(y.sel(row="e").values, EXPECTED[4], scale=4)


def test_torch_differentiates_it():
    torch = pytest.importorskip("torch")
    from registry.torch import custom_op

    x = torch.tensor([1.0, 2, 3], requires_grad=True)
    custom_op(registry.transform(lambda x: (x * (x * x).sum()).sum()))(x).backward()
    assert x.grad.tolist() == [26, 38, 50]


@pytest.mark.slow
def test_the_checker_takes_it():
    picked = registry.transform(
        lambda x, k: np.diff(x, axis=1)[np.arange(len(k)), k % 2],
        dtypes=["float32"],
        variants=[{"x": (6, 9), "k": np.zeros(6, "i8")}],
    )
    assert registry.check(picked)


@pytest.mark.parametrize("mask", ["bool", np.zeros((10, 96), bool)], ids=["dtype", "example"])
def test_a_variant_serves_a_formula_that_refuses_a_float_mask(mask):
    def total(x, padding):
        return np.where(~padding, x, 0).sum(-1)

    op, padding = registry.transform(total, variants=[{"padding": mask}]), X > 0
    assert_close(registry.lookup(op, dtype="f4")(X, padding), total(widened(X), padding), scale=64)
    dx, _ = registry.lookup(op.grad, dtype="f4")(X, padding, np.ones(len(X), "f4"))
    assert_same(dx, (~padding).astype("f4"))


def test_a_result_wider_than_the_ops_dtypes_has_a_gradient_to_build():
    op = registry.transform(lambda x: x.sum(-1, dtype="f8"), dtypes=["float32"])
    assert_same(registry.lookup(op.grad, dtype="f4")(X, np.ones(len(X), "f4")), np.ones_like(X))
