"""Seeded random array formulas, and their comparison with float64 NumPy in value and gradient."""

import math

import numpy as np
import scipy.special

import registry

_SIZES = [1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 16, 17, 33, 64, 70]
_MOST_ELEMENTS = 20_000


def _pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def _slice(rng, size):
    start, stop = sorted(map(int, rng.integers(0, size + 1, 2)))
    step = _pick(rng, 1, 1, 1, 2, 3, 7)
    return _pick(
        rng, slice(None), slice(start, stop + 1, step), slice(stop, None, -step), slice(1, None)
    )


def _shape_like(rng, shape):
    """Another shape of as many elements."""
    rest, sizes = math.prod(shape), []
    for _ in range(rng.integers(3)):
        sizes.append(_pick(rng, *(k for k in range(1, min(rest, 70) + 1) if rest % k == 0)))
        rest //= sizes[-1]
    return tuple(map(int, rng.permutation([*sizes, rest])))


def _step(rng, values):
    """The text of an expression in some of the earlier values."""
    a, b = (
        f"v{k}"
        for k in (_pick(rng, len(values) - 1, rng.integers(len(values))), rng.integers(len(values)))
    )
    shape = np.shape(values[int(a[1:])])
    if not shape:
        return f"{a} * {b}"
    axis = int(rng.integers(-len(shape), len(shape)))
    axes = _pick(rng, axis, -1, None, tuple(k for k in range(len(shape)) if rng.random() < 0.5))
    how, size = f"axis={axes}, keepdims={rng.random() < 0.7}", shape[axis]
    key = tuple(_slice(rng, each) for each in shape)
    widths = rng.integers(0, _pick(rng, 2, 3, 9), (len(shape), 2)) * (
        rng.random((len(shape), 1)) < 0.6
    )
    indices = rng.integers(-size, size, _pick(rng, (3,), (2, 5), (20,))).tolist()
    before = ":, " * (axis % len(shape))
    mode = _pick(rng, "constant", "edge", "reflect", "wrap", "symmetric")
    noise = f"0 * v0.sum() + np.cos(np.arange({a}.size)).reshape({a}.shape)"
    return _pick(
        rng,
        *(f"{a} {operator} {b}" for operator in "+-*+-*"),
        f"{a} / (1 + {b} * {b})",
        f"np.where({a} > 0.25, {b}, -{a})",
        f"np.tanh({a})",
        f"np.exp(-{a} * {a})",
        *(f"np.{name}({a}, {how})" for name in ("sum", "mean", "max", "min", "var", "nanmean")),
        f"{a} - {a}.mean({axes}, keepdims=True)",
        f"{a} / np.sqrt(({a} * {a}).sum({axis}, keepdims=True) + 1)",
        f"np.prod(1 + np.tanh({a}) / 64, {how})",
        f"scipy.special.softmax({a}, {axis})",
        f"scipy.special.logsumexp({a}, {axis})",
        f"{a}[{key}]",
        f"{a}[{before}{rng.integers(size)}, None]",
        f"{a}[{before}1:] * {a}[{before}:-1]",
        f"assigned({a}, {key}, np.sin({a}[{key}]))",
        f"assigned(np.zeros({a}.shape), {key}, {a}[{key}] * 2)",
        f"{a}.reshape{_shape_like(rng, shape)}",
        f"{a}.reshape{_shape_like(rng, shape)}.T.reshape({a}.shape)",
        f"{a}.transpose({rng.permutation(len(shape)).tolist()})",
        f"np.flip({a}, {axes})",
        f"np.roll({a}, {rng.integers(-9, 9)}, {_pick(rng, axis, None)})",
        f"np.pad({a}, {widths.tolist()}, {mode!r})",
        f"np.concatenate([{a} * 2, {b}], {axis})",
        f"np.concatenate([{a}, -{a}[{before}::2]], {axis})",
        f"np.stack([{a}, {a} * {a}], {axis})",
        f"np.repeat({a}, {rng.integers(1, 4)}, {axis})",
        f"np.tile({a}, {_pick(rng, 2, (2, 1), (1, 3))})",
        f"np.diff({a}, axis={axis}, prepend=1.0)",
        f"np.lib.stride_tricks.sliding_window_view({a}, {rng.integers(1, 4)}, {axis}).sum(-1)",
        f"{a}[{before}{indices}]",
        f"np.take_along_axis({a}, np.argmax({noise}, {axis}, keepdims=True), {axis})",
        f"{a} @ np.swapaxes({a}, -1, -2)",
        f"np.einsum('...i,...i->...', {a}, {b})",
    )  # fmt: skip


def assigned(x, key, piece):
    y = x.copy()
    y[key] = piece
    return y


def _input(rng, shape, dtype):
    values = rng.standard_normal(shape).astype(dtype)
    order = rng.permutation(len(shape))
    transposed = np.ascontiguousarray(values.transpose(order)).transpose(np.argsort(order))
    return _pick(rng, values, values, transposed, np.repeat(values, 2, -1)[..., ::-2])


def program(seed):
    """A function, its source and its arguments."""
    rng, space = np.random.default_rng(seed), {"np": np, "scipy": scipy, "assigned": assigned}
    shape = tuple(int(rng.choice(_SIZES)) for _ in range(_pick(rng, 1, 2, 2, 2, 3)))
    other = tuple(_pick(rng, size, size, 1) for size in shape)[rng.integers(len(shape)) :]
    dtype = _pick(rng, "f4", "f4", "f8")
    args = [_input(rng, own, dtype) for own in (shape, other)]
    values, lines, length = [each.astype("f8") for each in args], [], rng.integers(2, 7)
    while len(lines) < length:
        text = _step(rng, values)
        try:
            value = eval(text, space | {f"v{k}": each for k, each in enumerate(values)})
        except (ValueError, IndexError, MemoryError):
            continue
        if 0 < value.size <= max(_MOST_ELEMENTS, args[0].size) and np.abs(value).max() < 1e4:
            lines.append(f"    v{len(values)} = {text}\n")
            values.append(value)
    lines.append("    assert v0.ndim\n")  # an elementwise formula would broadcast its results
    results = {len(values) - 1, int(rng.integers(2, len(values)))}
    source = (
        f"def formula(v0, v1):\n{''.join(lines)}    return {''.join(f'v{k}, ' for k in results)}\n"
    )
    exec(source, space)
    return space["formula"], source, args


def check(seed, run=lambda op, dtype: op):
    """Compare a program's results with NumPy's, and its gradient with differences of those."""
    function, source, args = program(seed)
    wide, op, dtype = (
        [each.astype("f8") for each in args],
        registry.transform(function),
        args[0].dtype,
    )
    note = f"seed {seed}, {[(x.shape, x.strides, x.dtype) for x in args]}\n{source}"
    try:
        got, rng = run(op, dtype)(*args), np.random.default_rng(seed)
        douts = [np.asarray(rng.standard_normal(each.shape), each.dtype) for each in got]
        gradients = run(op.grad, dtype)(*args, *douts)
    except Exception as error:
        error.add_note(note)
        raise
    tolerance = 2e-4 if dtype == "f4" else 1e-11
    for own, usual, exact in zip(got, function(*args), function(*wide), strict=True):
        assert (own.shape, own.dtype) == (usual.shape, usual.dtype), note
        assert np.abs(own - exact).max() <= tolerance * max(np.abs(exact).max(), 1), note

    def loss(k, moved):
        results = function(*(moved if at == k else each for at, each in enumerate(wide)))
        return sum((own * dout).sum() for own, dout in zip(results, douts, strict=True))

    for k, (gradient, x) in enumerate(zip(gradients, wide, strict=True)):
        assert (gradient.shape, gradient.dtype) == (x.shape, dtype), note
        direction = rng.standard_normal(x.shape)
        slope = (loss(k, x + 1e-7 * direction) - loss(k, x - 1e-7 * direction)) / 2e-7
        scale = np.linalg.norm(gradient) + np.sqrt(sum(each.size for each in douts))
        assert abs((gradient * direction).sum() - slope) <= max(5 * tolerance, 1e-5) * scale, note


def check_other_sizes(seed):
    """Call one op on a program's own shapes and then on others, for which NumPy may refuse it."""
    function, source, args = program(seed)
    op, rng, shapes = registry.transform(function), np.random.default_rng(seed), args[0].shape
    for turn in range(8):
        new = {n: _pick(rng, n, n, n + 1, n - 1, 2 * n, 1, 2) for n in shapes} if turn else {}
        own = [_input(rng, [new.get(n, n) for n in x.shape], x.dtype) for x in args]
        note = f"seed {seed}, {[x.shape for x in args]} and then {[x.shape for x in own]}\n{source}"
        try:
            exact = function(*(each.astype("f8") for each in own))
        except (ValueError, IndexError):
            exact = None
        try:
            got = op(*own)
        except Exception as error:
            if exact is None and isinstance(error, registry.RegistryError):
                continue
            error.add_note(note)
            raise
        # An index out of range is found only if the results need what it picks.
        assert exact is not None or "[[" in source or ", [" in source, note
        for result, expected in zip(got, exact or (), strict=exact is not None):
            assert result.shape == expected.shape, note
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
            tolerance = (2e-4 if args[0].dtype == "f4" else 1e-11) * scale
            np.testing.assert_allclose(result, expected, 0, tolerance, err_msg=note)
