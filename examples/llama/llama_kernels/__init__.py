"""The kernels of a Llama-style model, as NumPy formulas. examples/train.py trains with them.

The shapes in `variants` tell `registry build` how the arrays broadcast. Their sizes do not matter.
"""

import numpy as np

import registry


@registry.transform(variants=[{"x": (6, 10, 96), "weight": (96,)}])
def rms_norm(x, weight, *, eps=1e-6):
    """Each row over its root mean square, times `weight`."""
    return x * (1 / np.sqrt((x * x).mean(-1, keepdims=True) + eps)) * weight


@registry.transform(variants=[{"x": (6, 10, 4, 32), "cos": (10, 1, 16), "sin": (10, 1, 16)}])
def rope(x, cos, sin):
    """Rotary position embedding: each head's two halves, turned by the position's angles."""
    first, second = np.split(x, 2, axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


@registry.transform
def swiglu(gate, up):
    """`up`, gated by a SiLU."""
    return gate / (1 + np.exp(-gate)) * up


@registry.transform(variants=[{"logits": (10, 96), "labels": np.zeros(10, np.int64)}])
def cross_entropy(logits, labels):
    """The mean over the rows of minus the log of the label's probability."""
    shifted = logits - logits.max(-1, keepdims=True)
    return (np.log(np.exp(shifted).sum(-1)) - shifted[np.arange(len(labels)), labels]).mean()


@registry.transform(mutates=("p", "m", "v"))
def adamw(p, m, v, g, *, step: int, lr=1e-3, beta1=0.9, beta2=0.999, eps=1e-8, decay=0.01):
    """One step of AdamW, in place. `m` and `v` are running means of the gradient and its square."""
    m += (1 - beta1) * (g - m)
    v += (1 - beta2) * (g * g - v)
    p *= 1 - lr * decay
    p -= lr / (1 - beta1**step) * m / (np.sqrt(v) * (1 - beta2**step) ** -0.5 + eps)
