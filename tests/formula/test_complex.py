"""complex64 and complex128, against NumPy."""

import numpy as np
import pytest
from support.arrays import assert_same, sample, scattered
from support.ufuncs import every_exact_ufunc

import registry
from registry import RegistryError, ops

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

GROUPS = {
    "arithmetic": """add subtract multiply divide negative conjugate reciprocal square absolute sign
        equal not_equal less greater_equal isnan isinf isfinite rint logical_and""".split(),
    "exponential": "exp log sqrt log10 log2 exp2 sinh cosh tanh".split(),
    "circular": "sin cos tan power".split(),
    "inverse": "arcsin arccos arctan arcsinh arccosh arctanh".split(),
}
DTYPES = ["complex64", "complex128"]


def complexes(shape, dtype="complex64", seed=0):
    return (sample(shape, "f8", seed) + 1j * sample(shape, "f8", seed + 100)).astype(dtype)


def joined(real, imaginary, dtype):
    made = np.empty(np.broadcast(real, imaginary).shape, dtype)
    made.real, made.imag = real, imaginary
    return made.ravel()


def edges(dtype, extremes):
    """The axes, the cuts and their ends, infinities and NaN, with both signs."""
    info = np.finfo(dtype)
    sizes = [0, 0.5, 1, 2, np.inf, *[info.max, info.smallest_subnormal, 1e-20, 1e20] * extremes]
    parts = np.array([np.nan, *sizes, *(-float(each) for each in sizes)])
    return joined(parts[:, None], parts, dtype)


def assert_like(got, expected, name, places=8):
    """Each part is near, or the same infinity or NaN. Zeros in a finite result have its signs."""
    assert got.dtype == expected.dtype, name
    if got.dtype.kind == "b":
        return np.testing.assert_array_equal(got, expected, name)
    info, is_finite = np.finfo(got.dtype), np.isfinite(expected)
    size = np.fmax(*(np.where(np.isfinite(k), abs(k), 0) for k in (expected.real, expected.imag)))
    for own, other in (got.real, expected.real), (got.imag, expected.imag):
        is_near = abs(own - other) <= places * (info.eps * size + info.smallest_subnormal)
        # C leaves open the sign of an infinity that stands beside a NaN.
        is_same = (own == other) | (np.isnan(expected) & (own == -other) & np.isinf(own))
        is_right = is_near | is_same | (np.isnan(own) & np.isnan(other))
        is_right &= ~(
            is_finite & (own == 0) & (other == 0) & (np.signbit(own) != np.signbit(other))
        )
        assert is_right.all(), (
            name,
            np.flatnonzero(~is_right)[:5],
            got[~is_right][:5],
            expected[~is_right][:5],
        )


def operands(name, dtype):
    z = edges(dtype, extremes=getattr(np, name).nin == 1 and name not in ("exp2", "square"))
    z = z[np.isfinite(z)] if name == "power" else z
    z, w = (grid.ravel() for grid in np.meshgrid(z, z)) if getattr(np, name).nin == 2 else (z, z)
    return np.append(z, complexes(500, dtype)), np.append(w, complexes(500, dtype, 1) / 3)


def assert_ufuncs(find, group, dtype):
    ufuncs = [getattr(np, name) for name in GROUPS[group]]
    kernel = find(registry.transform(every_exact_ufunc(ufuncs)), dtype)
    for k, ufunc in enumerate(ufuncs):
        args = operands(name := ufunc.__name__, dtype)
        assert_like(kernel(*args)[k], ufunc(*args[: ufunc.nin]), name, 64 if name == "power" else 8)


@pytest.mark.slow(but=[f"{isa}-complex64" for isa in ("avx2", "avx512")])
@pytest.mark.parametrize("dtype", DTYPES)
def test_arithmetic(find, dtype):
    assert_ufuncs(find, "arithmetic", dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("group", [*GROUPS][1:])
def test_functions(group, dtype):
    """They are made of real functions, which test_math.py tries on every ISA."""
    assert_ufuncs(lambda op, _: op, group, dtype)


def on(place, op, *args, **named):
    """An op's results on host arrays that are first moved to a place."""
    placed = [registry.asarray(k, place) if isinstance(k, np.ndarray) else k for k in args]
    made = op(*placed, **named)
    return [np.asarray(each.to("cpu")) for each in (made if type(made) is tuple else [made])]


def assert_as_numpy(place, formula, *args, **named):
    op, expected = registry.transform(formula), formula(*args, **named)
    for _ in "cold", "recorded", "warm":
        pairs = zip(on(place, op, *args, **named), expected, strict=True)
        for k, (got, own) in enumerate(pairs):
            assert got.shape == own.shape, k
            assert_like(got.ravel(), own.ravel(), k, 64)


def test_constants_and_numbers_are_weakly_typed(place):
    def formula(t, pole, *, gain=1 - 2j):
        wave = gain * np.exp(2j * t) / (t - pole)
        return wave, np.angle(wave), wave.real * gain.imag, wave**2, wave**-3, wave**0.5

    assert_as_numpy(place, formula, sample(70), 0.5 + 1j)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_casts_parts_and_choices(place, dtype):
    def formula(z, x, k):
        y = z * k
        y.imag = x
        part = y.real
        part += 1
        chosen = np.where(x > 0, z, 3).astype("complex128")
        return y, chosen, x.astype(dtype), z.astype(bool), x.imag, np.round(z, 1), z.conj() + x

    assert_as_numpy(place, formula, complexes(50, dtype), sample(50), np.dtype(dtype).type(2 - 1j))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_any_strides_and_broadcasts(dtype):
    rng = np.random.default_rng(0)
    for _ in range(60):
        shape = rng.choice([1, 2, 3, 9, 40], 3)
        z, w = complexes(shape, dtype), complexes(np.where(rng.random(3) < 0.4, 1, shape), dtype, 1)
        out = scattered(np.zeros_like(z), rng)[0]
        assert_same(ops.subtract(scattered(z, rng)[0], scattered(w, rng)[0], out=out), z - w)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_built_ins(place, dtype):
    z = complexes((9, 11), dtype)
    assert_like(on(place, ops.abs, z)[0], abs(z), "abs")
    assert_like(on(place, ops.exp, z)[0], np.exp(z), "exp")
    assert_same(on(place, ops.transpose, z)[0], z.T)
    assert_same(
        on(place, ops.pad, z, ((1, 2), (0, 3)), value=2)[0],
        np.pad(z, ((1, 2), (0, 3)), constant_values=2),
    )


def products(z, w):
    return np.vdot(z, w), np.vecdot(z, w), np.vecmat(z[:, 0], w), z.var(1), np.linalg.norm(z)


def movements(z, w):
    rotated = (z.view(z.real.dtype)[:, 2:] * 2).view(z.dtype)
    chosen = z[np.array([0, 3, 3]), np.array([1, 2, -1])]
    table = np.interp(z.real, [-1, 0, 1], [1j, 2, 3 - 1j], left=5j).astype(z.dtype)
    return rotated, chosen, table, np.pad(z, 1, constant_values=1 + 2j), np.stack([z, w], -1).T


@pytest.mark.slow
@pytest.mark.parametrize(("formula", "dtype"), [(products, "c8"), (movements, "c16")])
def test_array_formulas(place, formula, dtype):
    assert_as_numpy(place, formula, complexes((5, 19), dtype), complexes((5, 19), dtype, 1))


def test_a_view_as_parts_is_written_through():
    def formula(z):
        y = z.copy()
        y.view("f4")[::3] = 7
        return y

    assert_same(registry.transform(formula)(complexes(9)), formula(complexes(9)))
    with pytest.raises(RegistryError, match="even last axis"):
        registry.transform(lambda x: x.view("c8"))(sample(9))


@pytest.mark.slow(but=["each"])
@pytest.mark.parametrize("shape", [(3, 7), (7,)], ids=["each", "broadcast"])
def test_gradients_of_complex_arrays_are_torchs(shape):
    torch = pytest.importorskip("torch")

    def formula(z, w, x):
        return z / w.conj() * x + abs(z)

    args = complexes((3, 7), "c16"), complexes(shape, "c16", 1), sample(7, "f8")
    args[0][0, 0], dout = 0, complexes((3, 7), "c16", 2)
    tensors = [torch.tensor(each, requires_grad=True) for each in args]
    expected = torch.autograd.grad(formula(*tensors), tensors, torch.tensor(dout))
    op = registry.transform(formula)
    for _ in "cold", "recorded", "warm":
        for got, own in zip(op.grad(*args, dout), expected, strict=True):
            np.testing.assert_allclose(got, own.resolve_conj(), rtol=1e-12, strict=True)
    with pytest.raises(RegistryError, match="dout is complex"):
        ops.abs.grad(dout, dout)


@pytest.mark.slow
def test_an_op_in_torch_has_both_derivatives_and_takes_batches():
    torch = pytest.importorskip("torch")
    from registry.torch import custom_op

    op = custom_op(registry.transform(lambda z, w: z * w.conj(), name="cross_spectrum"))
    z, w = (torch.tensor(complexes(k, "c16"), requires_grad=True) for k in ((2, 3), 3))
    assert torch.autograd.gradcheck(op, (z, w), check_forward_ad=True, fast_mode=True)
    total = custom_op(registry.transform(lambda z: z.sum() * 1j, name="turned_total"))
    torch.testing.assert_close(torch.vmap(total)(z), z.sum(1) * 1j)


@pytest.mark.slow
def test_gradients_through_complex_values_are_torchs():
    torch = pytest.importorskip("torch")

    def formula(xp, x, y):
        z = x + 1j * y
        w = xp.sqrt(z + 3) * xp.exp(1j * x) / (z - 2j) + xp.log(z) * xp.tanh(z) + z**2.5
        return abs(w + xp.arcsin(z / 9) + xp.cos(z)) + xp.angle(z) + (z**3).imag

    x, y = np.array([0.3, -1.2, 2.0, 0.0, 0.7]), np.array([0.4, 0.9, -0.1, 1.1, 0.0])
    tensors = [torch.tensor(each, requires_grad=True) for each in (x, y)]
    formula(torch, *tensors).sum().backward()
    op = registry.transform(lambda x, y: formula(np, x, y))
    for got, own in zip(op.grad(x, y, np.ones(5)), tensors, strict=True):
        np.testing.assert_allclose(got, own.grad, rtol=1e-12)


def test_a_lazy_conjugate_of_torch_is_resolved():
    torch = pytest.importorskip("torch")
    z = torch.from_numpy(complexes(5))
    for each in z, z, z, z.conj():
        assert_same(ops.transpose(each), each.resolve_conj().numpy())


@pytest.mark.parametrize(
    "formula",
    [
        lambda z: np.maximum(z, 0),
        lambda z: z % 2,
        lambda z: np.clip(z, 0, 1),
        lambda z: z.max(),
        lambda z: z.prod(),
        lambda z: np.interp(z, [0, 1], [2, 3]),
        lambda z: np.digitize(z, [0, 1]),
        lambda z: np.isposinf(z),
    ],
)
def test_what_has_no_complex_rule_is_refused(formula):
    with pytest.raises(RegistryError, match="complex"):
        registry.transform(formula)(complexes(4))
