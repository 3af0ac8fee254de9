"""Arrays that mean more than their numbers are honoured or refused, at every way in."""

import array
from functools import partial

import numpy as np
import pytest
from support.arrays import assert_same, sample
from support.cuda import put
from support.errors import refused
from support.example import boxnorm
from support.foreign import ForeignArray, ForeignStream

import registry
from registry import TensorList, ops
from registry.core.meaning import refuse_meaning

pytestmark = pytest.mark.filterwarnings("ignore::PendingDeprecationWarning", "ignore::UserWarning")

X = np.float32([1, 2])


@registry.transform
def weighted(x, y, *, weight=2.0):
    return x * y + weight


def library(name):
    return pytest.importorskip(name)


def with_override(protocol, *bases):
    """A class that nobody has seen, which overrides one protocol and has a unit."""

    def numbers(self, dtype=None, copy=None):
        return X

    def override(self, *args, **kwargs):
        self.unit = "m"

    kind = type("Metres", bases, {protocol: override} | ({} if bases else {"__array__": numbers}))
    made = X.copy().view(kind) if bases else kind()
    made.unit = "m"
    return made


def exporting(value):
    type(value).__dlpack__, type(value).__dlpack_device__ = X.__dlpack__, X.__dlpack_device__
    return value


def tensor():
    return library("torch").tensor(X)


def torch_subclass():
    class Metres(library("torch").Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            return super().__torch_function__(*args, **kwargs)

    return tensor().as_subclass(Metres)


def metres():
    return library("pint").Quantity(X, "m")


def masked():
    return np.ma.array(X, mask=[True, False])


def undeclared_masks():
    return library("dask.array").from_array(X).map_blocks(np.ma.masked_less, 2, meta=X[:0])


MEANINGFUL = {
    "pint": metres,
    "masked": masked,
    "sparse": lambda: library("scipy.sparse").csr_array(X[None]),
    "missing": lambda: library("pandas").array([1, None], "Float32"),
    "missing in a Series": lambda: library("pandas").Series([1, None], dtype="Int32"),
    "missing in a frame": lambda: library("pandas").DataFrame({"a": [1, None]}, dtype="Int32"),
    "categories": lambda: library("pandas").Series(X, dtype="category"),
    "units in xarray": lambda: library("xarray").DataArray(metres()),
    "masks in Dask": lambda: library("dask.array").from_array(masked(), asarray=False),
    "in a list": lambda: [1.0, np.ma.masked],
    "deep in a list": lambda: [[X], (metres(),)],
    "with DLPack": lambda: exporting(with_override("__array_ufunc__")),
    "torch subclass": torch_subclass,
    "fake": lambda: library("torch._subclasses").FakeTensorMode().from_tensor(tensor()),
    "torch sparse": lambda: tensor().to_sparse(),
    "meta": lambda: tensor().to("meta"),
    "nested": lambda: library("torch").nested.nested_tensor([tensor(), tensor()]),
    "quantized": lambda: (torch := library("torch")).quantize_per_tensor(
        tensor(), 1, 0, torch.qint8
    ),
}
for name in "__array_ufunc__", "__array_function__", "__array_wrap__", "__array_finalize__":
    MEANINGFUL[f"{name} of a subclass"] = partial(with_override, name, np.ndarray)
    MEANINGFUL[f"{name} of a wrapper"] = partial(with_override, name)


def sum_plan(second=None, shape=(2,)):
    graph = registry.Graph()
    y = graph.input("y", shape) if second is None else second
    graph.output("z", graph.call(ops.add, graph.input("x", shape), y))
    return registry.compile(graph)


WAYS_IN = [
    ops.negative,
    lambda x: ops.add(X, y=x),
    lambda x: weighted(X, x),
    lambda x: weighted.grad(X, X, x),
    lambda x: registry.lookup("add")(X, x),
    lambda x: registry.lookup("add").bind(x, X)(),
    lambda x: ops.prelu(X, x),
    ops.sum,
    lambda x: ops.concat([X, x], 0),
    lambda x: ops.bb_flip(np.ones(4, "f4"), horizontal=x),
    lambda x: boxnorm().rms_norm(x, X),
    lambda x: registry.asarray(x).numpy(),
    lambda x: TensorList([x]),
    lambda x: sum_plan().run({"x": X, "y": x}),
    sum_plan,
    lambda x: refuse_meaning(x, "scale"),
]


@pytest.mark.parametrize("kind", MEANINGFUL)
def test_a_meaning_is_refused_at_every_way_in(kind):
    value = MEANINGFUL[kind]()
    ops.negative(X), ops.add(X, X), weighted(X, X), weighted.grad(X, X, X)  # warm paths too
    for way in WAYS_IN:
        refused(TypeError, "unwrap it: pass", way, value)
    with pytest.raises(registry.RegistryError):
        ops.negative(X, out=value)


def test_the_message_says_how_to_unwrap():
    km = library("pint").Quantity(X, "km")
    refused(TypeError, r"of type Quantity.*pass x\.m_as\(unit\)", ops.add, metres(), km)
    assert ops.add(metres().m_as("m"), km.m_as("m")).tolist() == [1001, 2002]


def test_a_scalar_with_a_meaning_is_refused():
    class Percent(float):
        __array_ufunc__ = None

    for value in np.ma.array(3.0, mask=True), with_override("__array_ufunc__", np.ndarray)[0, ...]:
        refused(TypeError, "unwrap it", weighted, X, X, weight=value)
        refused(TypeError, "unwrap it", ops.leaky_relu, X, value)
    refused(TypeError, "unwrap it", weighted, X, Percent(3))
    refused(TypeError, "unwrap it", boxnorm().rms_norm, X[None], X, eps=Percent(3))


def test_tensors_inside_torchs_transforms_are_refused():
    torch = library("torch")
    for transform in torch.func.vmap, torch.func.functionalize:
        refused(TypeError, "no memory of its own", transform(ops.negative), torch.ones(2, 2))
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        refused(TypeError, "tangent", ops.negative, forward_ad.make_dual(tensor(), tensor()))
        assert_same(ops.negative(tensor()), -X)


def test_a_sharded_tensor_is_refused():
    torch, sharding = library("torch"), library("torch.distributed.tensor")
    distributed = torch.distributed
    fake = library("torch.testing._internal.distributed.fake_pg")
    distributed.init_process_group("fake", store=fake.FakeStore(), rank=0, world_size=2)
    try:
        mesh = sharding.DeviceMesh("cpu", [0, 1])
        sharded = sharding.DTensor.from_local(tensor(), mesh, [sharding.Shard(0)])
        refused(TypeError, r"x\.full_tensor\(\)", ops.negative, sharded)
    finally:
        distributed.destroy_process_group()


class Trivial(np.ndarray):
    def __array_finalize__(self, source):
        pass


BARE = {
    "subclass": lambda: X.view(Trivial),
    "recarray": lambda: X.view(np.recarray),
    "array": lambda: array.array("f", X),
    "Series": lambda: library("pandas").Series(X, list("ab")),
    "Index": lambda: library("pandas").Index(X),
    "nullable": lambda: library("pandas").array(X, "Float32"),
    "Parameter": lambda: library("torch").nn.Parameter(tensor(), requires_grad=False),
    "tensor subclass": lambda: tensor().as_subclass(type("Own", (library("torch").Tensor,), {})),
}


@pytest.mark.parametrize("kind", [*BARE, "memmap"])
def test_what_is_only_its_numbers_gives_a_plain_result(kind, tmp_path):
    X.tofile(tmp_path / "x")
    value = BARE[kind]() if kind in BARE else np.memmap(tmp_path / "x", "f4")
    for got, expected in [
        (weighted(value, value), X * X + 2),
        (weighted.grad(value, value, value)[0], X * X),
        (ops.concat([value, X], 0), np.tile(X, 2)),
        (registry.asarray(value).numpy(), X),
        (sum_plan(value).run({"x": value})["z"], X + X),
    ]:
        assert type(got) is np.ndarray
        assert_same(got, expected)


def test_a_gpu_array_may_override_numpy(cuda):
    class LikeCuPy(ForeignArray):
        def __array_ufunc__(self, *args, **kwargs):
            return NotImplemented

    assert_same(ops.negative(LikeCuPy(X, ForeignStream())).numpy(), -X)
    refused(TypeError, "unwrap it", ops.add, put(X), [1.0, np.ma.masked])


def test_a_matrix_is_refused_only_where_its_operators_matter():
    x = sample((3, 3))
    matrix = np.matrix(x)
    weighted(x, x)
    for call in weighted, registry.lookup(weighted), partial(weighted.grad, dout=x):
        refused(TypeError, "operators of matrix", call, matrix, matrix)
    refused(TypeError, "operators of matrix", weighted, x[:2], matrix[:2])
    refused(TypeError, "operators are not those of an array", refuse_meaning, matrix, "m")
    assert_same(weighted(matrix, 0.5), x * 0.5 + 2)
    assert_same(ops.multiply(matrix, matrix), x * x)


def test_series_must_have_equal_indexes():
    pd = library("pandas")
    ab, ba = pd.Series(X, list("ab")), pd.Series(X, list("ba"))
    for call in [
        ops.add,
        lambda x, y: weighted(y=y, x=x),
        lambda x, y: weighted.grad(x, X, y)[0] + x * y - X * X,
        registry.lookup("add"),
        lambda x, y: registry.lookup("add").bind(x, y)(),
        ops.elementwise_add,
        ops.matmul,
        lambda x, y: sum_plan().run({"x": x, "y": y})["z"],
        lambda x, y: sum_plan(y).run({"x": x})["z"],
    ]:
        assert_same(np.asarray(call(ab, ab.copy())), call(X, X))
        refused(ValueError, "different labels", call, ab, ba)
    refused(ValueError, "different labels", ops.add, ab, ab[:1])
    closed = registry.transform(lambda x: x * ab)
    for _ in "cold", "warm":
        assert_same(closed(X), X * X)
        assert_same(closed(ab), X * X)
        refused(ValueError, "different labels", closed, ba)
        refused(ValueError, "different labels", closed.grad, ba, X)
    refused(ValueError, "different labels", registry.transform(lambda x: x * ab + ba), X)
    assert_same(ops.concat([ab, ba], 0), np.concatenate([ab, ba]))


def test_frames_pair_the_axes_that_pandas_pairs():
    pd = library("pandas")
    frame = pd.DataFrame(np.float32([[1, 2], [3, 5]]), list("rs"), list("ab"))
    assert_same(ops.add(frame, frame.loc["r"]), (frame + frame.loc["r"]).to_numpy())
    assert_same(ops.matmul(frame, frame.T), (frame @ frame.T).to_numpy())
    assert_same(ops.matmul(frame, frame.loc["r"]), (frame @ frame.loc["r"]).to_numpy())
    for other in frame["a"], frame.T, frame[["b", "a"]]:
        refused(ValueError, "different labels", ops.add, frame, other)
    refused(ValueError, "a and b have different", ops.matmul, frame, frame)
    refused(ValueError, "b and bias have", ops.matmul, frame, frame.T, frame.loc["r"])
    refused(ValueError, "different labels", boxnorm().rms_norm, frame, frame.loc["r"][::-1])


def test_ops_that_read_xarray_whole_check_its_dimensions():
    x = library("xarray").DataArray(np.float32([[1, 2], [3, 5]]), {"a": [0, 1]}, ("a", "b"))
    assert_same(ops.sum(x, 0), x.to_numpy().sum(0))
    assert_same(weighted.grad(x, x[0], x)[0], (x * x[0]).to_numpy())
    assert_same(ops.elementwise_add(x, x[:, 0], 0), (x + x[:, 0]).to_numpy())
    for other in x.T, x[:, 0], x[::-1]:
        refused(ValueError, "different labels", weighted.grad, x, other, x)
        refused(ValueError, "different labels", registry.lookup("add"), x, other)
    refused(ValueError, "different labels", ops.elementwise_add, x, x.T)


def test_nothing_loses_its_meaning_beside_a_lazy_array():
    xr, da, pd = library("xarray"), library("dask.array"), library("pandas")
    three = registry.transform(lambda a, b, c: a + b + c)
    for lazy in xr.DataArray(X), da.from_array(X), xr.Dataset({"x": ("n", X)}):
        for value in masked(), metres(), [masked()], xr.Dataset({"x": ("n", metres())}):
            refused(TypeError, "unwrap it", ops.add, lazy, value)
        refused(ValueError, "labels", three, lazy, pd.Series(X), pd.Series(X, [1, 0]))
    refused(TypeError, "masked", ops.negative(undeclared_masks()).compute)
    refused(TypeError, "masked", ops.sum, undeclared_masks())
    refused(TypeError, "masked", registry.asarray, xr.DataArray(undeclared_masks()))


@pytest.mark.parametrize("join", ["inner", "outer", "left", "right", "exact"])
def test_xarray_joins_as_its_arithmetic_does(join):
    xr = library("xarray")
    x, y = xr.DataArray(X, {"t": [0, 1]}), xr.DataArray(X * 3, {"t": [1, 2]})
    first = xr.Dataset({"both": x, "first": x})
    pairs = [(first, xr.Dataset({"both": x * 5, "second": x}))]
    apart = [(x, y), (first, y), (first, xr.Dataset({"both": y, "second": y}))]
    with xr.set_options(arithmetic_join=join):
        for a, b in pairs if join == "exact" else pairs + apart:
            xr.testing.assert_identical(ops.subtract(a, b), a - b)
        for a, b in apart if join == "exact" else []:
            refused(ValueError, "cannot line the arrays up", ops.subtract, a, b)


def test_xarray_drops_attributes_that_conflict():
    xr = library("xarray")
    x, y = (xr.DataArray(X, attrs={"units": units, "site": "a"}) for units in ("m", "km"))
    assert ops.add(x, y).attrs == {"site": "a"}
    with xr.set_options(keep_attrs=False):
        assert ops.add(x, y).attrs == {}


def test_defaults_and_outer_arrays_follow_the_rule():
    pd = library("pandas")
    ab, hidden = pd.Series(X, list("ab")), masked()
    shifted = registry.transform(lambda x, by=ab: x + by)
    assert_same(shifted(ab), X + X)
    refused(ValueError, "different labels", shifted, ab[::-1])
    closing = registry.transform(lambda x: x + ab)
    assert_same(closing(ab), X + X)
    refused(ValueError, "different labels", closing, ab[::-1])
    for formula in (lambda x: x + hidden), (lambda x, y=hidden: x + y):
        refused(TypeError, "unwrap it", lambda own: registry.transform(own)(X), formula)
