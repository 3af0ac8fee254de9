"""Random cases and epilogues for the tests of convolutions."""

import numpy as np

from support.arrays import sample, widened
from support.targets import LAYOUTS, assert_near, pick

ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
}


def cases(target, dtype, count):
    """Fewer where each costs more, or where the code is float32's again."""
    count //= (1 if dtype == "float32" else 4) * (3 if target.name in ("cuda", "wide") else 1)
    return map(np.random.default_rng, range(count))


def check_epilogue(target, op, args, kwargs, sums, rng, bias_shape=(-1, 1, 1), layout=None):
    """Adds a random bias, residual and clamp, and checks the op with them."""
    dtype, channels = args[0].dtype, sums.shape[-len(bias_shape)]
    bias = sample(channels, dtype, 2) if rng.random() < 0.7 else None
    residual = sample(sums.shape, dtype, 3) if rng.random() < 0.4 else None
    activation = pick(rng, list(ACTIVATIONS))
    exact = sums + (0 if bias is None else widened(bias).reshape(bias_shape))
    exact = ACTIVATIONS[activation](exact + (0 if residual is None else widened(residual)))
    layout = layout or pick(rng, LAYOUTS)
    placed = [target.put(args[0], layout), target.put(args[1]), target.put(bias)]
    others = target.put(residual, layout if rng.random() < 0.7 else pick(rng, LAYOUTS))
    given = {**kwargs, "residual": others, "activation": activation}
    got = target.check(op, placed, given, exact, rng)
    assert_near(got, exact, f"{placed} {given}")
