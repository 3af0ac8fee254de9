"""Ops, kernels and plans in other processes: pickle, multiprocessing, Dask and xarray."""

import pickle
import threading

import numpy as np
import pytest
from support.arrays import assert_same, sample
from support.errors import refused
from support.example import LOOP, boxnorm
from support.processes import run

import registry
from registry import ops


@registry.transform
def blend(x, y, *, weight=0.5):
    return weight * x + (1 - weight) * y


def test_what_can_be_imported_travels_by_name():
    for each in ops.relu, ops.conv2d, blend, blend.grad, boxnorm().rms_norm, registry.lookup(blend):
        assert pickle.loads(pickle.dumps(each)) is each


def test_a_replaced_op_travels_with_the_constants_that_it_kept():
    scale = 2
    old = registry.transform(lambda x: scale * x, name="travelling")
    new = registry.transform(lambda x: scale + x, name="travelling")
    scale = 5
    assert [pickle.loads(pickle.dumps(op))(np.float32([3]))[0] for op in (old, new)] == [6, 8]
    assert registry.lookup("travelling") is registry.lookup(new)


def test_what_cannot_travel_is_named():
    lock = threading.Lock()
    op = registry.transform(lambda x: x + lock.locked(), name="locking")
    refused(TypeError, "locking reads something that cannot be pickled", pickle.dumps, op)


@pytest.mark.slow
def test_things_made_in_main_run_elsewhere_on_that_machines_isa(tmp_path):
    (tmp_path / "k.c.j2").write_text(LOOP % "args->y[0] = args->x[0] + 1;")
    sender = """
        import onnx.parser, pickle, registry.onnx
        offset = np.float32([1, 2])
        inner = registry.transform(lambda x: x * x)

        @registry.transform
        def outer(x):
            return inner(x) + offset

        @registry.template(cpu="k.c.j2", inputs={"x": ["n"]}, outputs={"y": [1]})
        def first(x):
            return x[:1] + 1

        graph = registry.Graph()
        graph.output("y", graph.call(first, graph.call(outer, graph.input("x", (2,)))))
        model = onnx.parser.parse_model(
            '<ir_version: 8, opset_import: ["": 17]> g (float[2] x) => (float[2] y) '
            '{ y = LeakyRelu<alpha=0.5>(x) }'
        )
        plans = [registry.compile(each) for each in (graph, registry.onnx.load(model))]
        with open("sent", "wb") as file:
            pickle.dump((outer, outer.grad, first, registry.lookup(outer), plans), file)
    """
    receiver = """
        import pickle
        outer, grad, first, kernel, plans = pickle.load(open("sent", "rb"))
        x = np.float32([3, -4])
        print(outer(x), grad(x, 1.0), first(x), kernel(x), kernel.key.isa)
        print(*(plan.run({"x": x})["y"] for plan in plans), plans[1].steps[0].symbol)
    """
    run(sender, tmp_path)
    (tmp_path / "k.c.j2").unlink()
    assert run(receiver, tmp_path, REGISTRY_ISA="baseline").splitlines() == [
        "[10. 18.] [ 6. -8.] [4.] [10. 18.] baseline",
        "[11.] [ 3. -2.] kr_leaky_relu__cpu_f32_plain_baseline",
    ]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing(method):
    code = f"""
        import multiprocessing
        cube = registry.transform(lambda x: x * x * x)
        cube(np.ones(10**6))
        with multiprocessing.get_context("{method}").Pool(2) as pool:
            print([int(each.sum()) for each in pool.map(cube, [np.full(10**6, 2.0)] * 2)])
    """
    assert run(code) == "[8000000, 8000000]\n"


def test_a_transform_of_dask_arrays_is_lazy():
    da = pytest.importorskip("dask.array")
    x, y, reads = sample((6, 8)), sample(8, seed=1), []

    def counted(block):
        reads.append(block.shape)
        return block

    lazy = da.from_array(x, chunks=(2, 3)).map_blocks(counted, meta=x[:0, :0])
    result = blend(lazy, da.from_array(y, chunks=5), weight=0.25)
    assert (type(result), result.dtype, result.shape, reads) == (da.Array, x.dtype, x.shape, [])
    assert_same(result.compute(), blend(x, y, weight=0.25))
    assert_same(ops.add(lazy, 1).compute(), x + 1)
    assert_same(ops.add(x[:, :1].tolist(), y=lazy).compute(), x[:, :1].astype("f8") + x)
    both = registry.transform(lambda x: (x * 2, x > 0))(lazy)
    assert_same(both[1].compute(), x > 0)
    refused(ValueError, "out= and stream= cannot", blend, lazy, y, out=x)
    refused(ValueError, "cannot line the arrays up", blend, lazy, y[:7])
    refused(ValueError, "closes over an array", registry.transform(lambda x: x + y), lazy)


def test_xarray_keeps_its_labels_and_stays_lazy():
    xr, da = pytest.importorskip("xarray"), pytest.importorskip("dask.array")
    x = xr.DataArray(sample((4, 3)), {"time": [1, 2, 3, 4]}, ("time", "site"))
    y = xr.DataArray(sample(4, seed=1), {"time": [2, 3, 4, 5]}, "time")
    expected = 0.5 * x + 0.5 * y
    xr.testing.assert_identical(blend(x, y), expected)
    lazy = blend(x.chunk(2), y)
    assert isinstance(lazy.data, da.Array)
    xr.testing.assert_identical(lazy.compute(), expected)
    xr.testing.assert_identical(ops.multiply(xr.Dataset({"x": x}), 2), xr.Dataset({"x": x * 2}))
    applied = xr.apply_ufunc(ops.abs, x.chunk(2), dask="parallelized")
    xr.testing.assert_identical(applied.compute(), abs(x))


@pytest.mark.slow
def test_a_local_cluster():
    pytest.importorskip("distributed")
    code = """
        import dask.array as da
        from distributed import Client, LocalCluster

        @registry.transform
        def shifted(x, *, by=1.0):
            return x + by

        graph = registry.Graph()
        graph.output("y", graph.call(shifted, graph.input("x", (None,), "float64"), by=4.0))
        plan, x = registry.compile(graph), da.arange(8.0, chunks=2)
        step = 5.0
        stepped = registry.transform(lambda x: x + step, name="stepped")
        early = stepped(x)
        step = 6.0
        late = stepped(x)
        step = 0.0
        quiet = {"dashboard_address": None, "worker_dashboard_address": None}
        with LocalCluster(n_workers=2, host="127.0.0.1", **quiet) as cluster, Client(cluster):
            results = da.compute(
                shifted(x),
                da.map_blocks(shifted, x, by=2.0),
                da.map_blocks(registry.lookup(shifted, dtype="float64"), x, by=3.0),
                da.map_blocks(lambda block: plan.run({"x": block})["y"], x),
                early,
                late,
            )
        print("sums", *(each.sum() for each in results))
    """
    assert "sums 36.0 44.0 52.0 60.0 68.0 76.0\n" in run(code)


SCALE, TABLE = 2.0, np.float32([1])


@registry.transform
def amplified(x):
    return SCALE * x + np.sqrt(TABLE)


@pytest.mark.parametrize("labelled", [False, True])
def test_a_lazy_result_keeps_the_values_that_it_was_defined_with(labelled, monkeypatch):
    xr, da = pytest.importorskip("xarray"), pytest.importorskip("dask.array")
    wrap = xr.DataArray if labelled else lambda array: array
    x, table = np.float32([1, 2, 3, 4]), np.float32([1])
    monkeypatch.setitem(globals(), "TABLE", table)
    lazy, beside = wrap(da.from_array(x, chunks=2)), x.copy()
    results = [amplified(lazy)]
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    results.append(amplified(lazy))
    table[:] = 25
    results += [amplified(lazy), ops.add(lazy, wrap(beside))]
    table[:], beside[:] = 0, 0
    expected = [2 * x + 1, 3 * x + 1, 3 * x + 5, x + x]
    for got, wanted in zip(da.compute(*results), expected, strict=True):  # one graph for them all
        assert_same(np.asarray(got), wanted)
    assert_same(amplified(x), 3 * x)
