"""op.grad, against float64 central differences of the plain function."""

import numpy as np
import pytest
import scipy.special
from support.arrays import assert_same, sample, scattered, summed_to
from support.errors import refused
from support.targets import assert_near

import registry
from registry import ops
from registry.dispatch.op import definition_of
from registry.formula.derivatives import derivative
from registry.formula.rules import slopes
from registry.formula.rules.ufunc_rules import RULES

#: Each is smooth on (0.1, 0.9), apart from the odd step.
UNARY = """
    negative positive absolute fabs sign square reciprocal sqrt cbrt exp exp2 expm1 log log2 log10
    log1p sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arctanh deg2rad floor rint sinc
""".split()
BINARY = """
    add subtract multiply divide power float_power hypot arctan2 copysign minimum maximum fmin fmax
    logaddexp logaddexp2 fmod remainder floor_divide heaviside
""".split()
OTHERS = [
    lambda x: np.arccosh(x + 1),
    scipy.special.erf,
    scipy.special.expit,
    lambda x: x**3 + x**-0.5 + x**-2 + 2**x + x**2.5,
    lambda x: np.clip(x, 0.3, 0.7) + np.modf(3 * x)[0] + np.polyval([1, 2, 3], x),
    lambda x: np.select([x < 0.3, x < 0.6], [x * x, np.sin(x)], x),
]


@registry.transform
def swish_add(x, y, *, beta=1.0):
    t = beta * x + y
    return t / (1 + np.exp(-t))


def differences(function, arrays, dout, **scalars):
    shape = np.broadcast_shapes(*(each.shape for each in arrays))
    full = [np.broadcast_to(each.astype("f8"), shape) for each in arrays]
    found = []
    for k, array in enumerate(arrays):
        above, below = (
            function(*full[:k], full[k] + step, *full[k + 1 :], **scalars) for step in (1e-6, -1e-6)
        )
        found.append(summed_to((above - below) / 2e-6 * dout, array.shape))
    return found


def test_each_functions_derivative():
    """One kernel serves them all: a dout that is zero but for one result picks that one."""
    functions = [lambda x, y, f=f: f(x) for f in (*(getattr(np, n) for n in UNARY), *OTHERS)]
    functions += [getattr(np, name) for name in BINARY]
    x, y = np.random.default_rng(0).uniform(0.1, 0.9, (2, 50))
    for start in range(0, len(functions), 12):
        own = functions[start : start + 12]
        op = together(own)
        for k, function in enumerate(own):
            douts = [np.full(50, float(j == k)) for j in range(len(own))]
            got, exact = op.grad(x, y, *douts), differences(function, [x, y], 1)
            np.testing.assert_allclose(got, exact, rtol=1e-7, atol=1e-8, err_msg=str(start + k))


def together(functions):
    return registry.transform(lambda x, y: tuple(each(x, y) for each in functions))


def test_every_primitive_has_a_rule():
    known = {*slopes.RULES, *derivative._STEPS, *derivative._CHOICES}
    for name in RULES:
        ufunc = getattr(np, name, None) or getattr(scipy.special, name)
        if any(each.startswith("d" * ufunc.nin + "-") for each in ufunc.types):
            op = registry.transform(lambda x, y: ufunc(*(x, y)[: ufunc.nin]))  # noqa: B023
            nodes = definition_of(op).formula.trace((np.dtype("f8"),) * 2).program.nodes
            of_floats = [k for k in nodes if any(nodes[arg].type == "f64" for arg in k.args)]
            assert {node.op for node in of_floats if node.type == "f64"} <= known


@pytest.mark.parametrize("name", ["gelu", "mish", "hard_swish", "leaky_relu", "relu6"])
def test_built_ins_have_gradients(name):
    op, x, dout = getattr(ops, name), sample(200, "f8"), sample(200, "f8", 1)
    [exact] = differences(op.__wrapped__, [x], dout)
    np.testing.assert_allclose(op.grad(x, dout), exact, rtol=1e-6, atol=1e-8)


SHAPES = [((5, 37), (5, 37)), ((5, 37), (37,)), ((5, 1), (1, 37)), ((), (3, 4)), ((1, 9), (9,))]


def test_gradients_are_summed_over_broadcast_axes(find):
    for shapes in SHAPES:
        arrays = [sample(shape, seed=k) for k, shape in enumerate(shapes)]
        dout = sample(np.broadcast_shapes(*shapes), seed=2)
        exact = differences(swish_add.__wrapped__, arrays, dout, beta=0.5)
        for _ in "cold", "warm":
            got = find(swish_add.grad)(*arrays, dout, beta=0.5)
            for one, wanted in zip(got, exact, strict=True):
                assert_near(one, wanted, shapes)


def test_each_gradient_has_its_arrays_dtype():
    x, y, dout = sample((4, 9), "float16"), sample(9, "float32"), sample((4, 9))
    exact = differences(swish_add.__wrapped__, [x, y], dout)
    dx, dy = swish_add.grad(x, y, dout, beta=1)
    assert (dx.dtype, dy.dtype) == (x.dtype, y.dtype)
    np.testing.assert_allclose(dx, exact[0], rtol=1e-3, atol=1e-5)
    assert_near(dy, exact[1])
    dx, nothing = ops.multiply.grad(y, np.arange(9, dtype="u1"), 1.0)
    assert nothing is None
    assert_same(dx, np.arange(9, dtype="f4"))
    assert_same(ops.multiply.grad(y, 3, y)[0], 3 * y)


def test_the_side_not_taken_and_an_overflow_do_no_harm():
    safe = registry.transform(lambda x: np.where(x > 0, np.sqrt(x), 0))
    assert_same(safe.grad(np.float32([-1, 0, 4]), 1.0), np.float32([0, 0, 0.25]))
    assert_same(swish_add.grad(np.float32([-200, 200]), 0.0, 1.0)[0], np.float32([0, 1]))
    assert_same(ops.relu.grad(np.float32([-1, 0, 1]), 2.0), np.float32([0, 0, 2]))
    assert_same(ops.maximum.grad(np.float32([1]), np.float32([1]), 1.0)[0], np.float32([0.5]))


def test_out_strides_overlap_and_empties():
    x, y, dout = sample((5, 1)), sample((1, 37)), sample((5, 37))
    expected, rng = swish_add.grad(x, y, dout), np.random.default_rng(0)
    got = swish_add.grad(x, scattered(y, rng)[0], scattered(dout, rng)[0], out=(x, None))
    assert got[0] is x
    np.testing.assert_allclose(
        np.r_[x[:, 0], got[1][0]], np.r_[expected[0][:, 0], expected[1][0]], 1e-5
    )
    dx, dy = swish_add.grad(np.ones((0, 3), "f4"), np.ones(3, "f4"), np.ones((0, 3), "f4"))
    assert dx.shape == (0, 3)
    assert_same(dy, np.zeros(3, "f4"))


@pytest.mark.parametrize("shapes", SHAPES)
def test_a_warm_call_fills_out(shapes):
    arrays = [sample(shape) for shape in (*shapes, np.broadcast_shapes(*shapes))]
    expected, out = swish_add.grad(*arrays), tuple(np.empty(shape, "f4") for shape in shapes)
    for got, own, wanted in zip(swish_add.grad(*arrays, out=out), out, expected, strict=True):
        assert got is own
        assert_same(got, wanted)
    refused(ValueError, "out.1. has shape", swish_add.grad, *arrays, out=(out[0], sample(2)))


def test_it_follows_constants_and_captured_arrays():
    scale, table = 2.0, np.float32([[1], [2]])
    op = registry.transform(lambda x: scale * table * x)
    grad, x = op.grad, np.ones(3, "f4")
    assert_same(grad(x, np.ones((2, 3), "f4")), 6 * x)
    scale = 3.0
    assert_same(grad(x, np.ones((2, 3), "f4")), 9 * x)


def test_it_is_an_op():
    assert registry.lookup(f"{swish_add.name}.grad") is registry.lookup(swish_add.grad)
    x, graph = sample((2, 8, 3, 3)), registry.Graph()
    given = graph.input("x", x.shape)
    graph.output("dy", graph.call(swish_add.grad, given, x[:1], given)[1])
    assert_same(registry.compile(graph).run({"x": x})["dy"], swish_add.grad(x, x[:1], x)[1])
    blocked = registry.asarray(x, layout="nChw8c")
    dx = ops.relu.grad(blocked, blocked)
    assert dx.layout == "nChw8c"
    assert_same(dx.numpy(), np.maximum(x, 0))


def test_wrong_arguments():
    x = sample(3)
    refused(ValueError, r"dout has shape \(2, 3\)", ops.exp.grad, x, sample((2, 3)))
    refused(TypeError, "dout", ops.exp.grad, x)
    refused(TypeError, "needs a float array", ops.relu.grad, np.arange(3), x)
    whole = registry.transform(lambda x: x, dtypes=["int32"])
    refused(TypeError, "has no gradient", getattr, whole, "grad")


@pytest.mark.parametrize(("wide", "narrow"), [("float64", "float32"), ("float64", "float16")])
def test_a_sum_may_be_narrower_than_its_kernel(wide, narrow, find):
    x = np.rint(sample((21, 37), wide))
    for shape in (37,), (21, 1):
        dy = find(ops.multiply.grad, wide)(x, np.ones(shape, narrow), x)[1]
        assert_same(dy, summed_to(x * x, shape).astype(narrow))


def test_an_array_may_have_to_be_a_mask_or_integers():
    x, packed = sample((3, 4)), np.arange(12, dtype="u1").reshape(3, 4) * 21
    padding = packed % 2 == 0
    masked = registry.transform(lambda x, padding: np.where(~padding, x * x, 0).sum(-1))
    dx, none = masked.grad(x, padding, np.ones(3, "f4"))
    assert none is None
    assert_same(dx, np.where(padding, 0, 2 * x))
    unpacked = registry.transform(lambda q, scale: ((q & 15) * scale, (q >> 4) * scale))
    _, dscale = unpacked.grad(packed, x[0], np.ones_like(x), np.zeros_like(x))
    assert_same(dscale, (packed & 15).sum(0, "f4"))
    with pytest.raises(LookupError, match="give it in `variants`"):
        registry.lookup(masked, dtype="float32")
    with pytest.raises(TypeError, match="`where` must hold bools"):
        registry.transform(lambda x, kept: x.sum(where=kept))(x, packed)


def test_an_empty_broadcast_has_empty_gradients():
    product, x = registry.transform(lambda a, b: a * b), np.ones((3, 0), "f4")
    da, db = product.grad(x, x[0], x)
    assert (da.shape, db.shape) == ((3, 0), (0,))
