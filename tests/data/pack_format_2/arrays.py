"""The array formulas of a stored pack. Neither they nor the pack may change."""

import math

import numpy as np

import registry

LEVELS = np.float32([0.5, 1, 2, 4])


@registry.transform(dtypes=["float32"])
def norm(x, weight, eps=0.25):
    centred = x - x.mean(-1, keepdims=True)
    return weight * centred / np.sqrt((centred**2).sum(-1, keepdims=True) / x.shape[-1] + eps)


@registry.transform(dtypes=["float32"], variants=[{"logits": (6, 9), "labels": np.zeros(6, "i8")}])
def loss(logits, labels):
    powers = np.exp(logits / math.sqrt(logits.shape[1]))
    return -np.log(powers[np.arange(len(labels)), labels] / powers.sum(1)) * LEVELS[labels % 4]


@registry.transform(dtypes=["float32"], variants=[{"u": (12, 20)}])
def edges(u):
    p = np.pad(u, 1)
    v = np.zeros_like(u)
    v[:, ::2] = (p[2:, 1:-1] - p[:-2, 1:-1])[:, ::2]
    return v * np.float32(u.shape[1]) + u[::-1]


@registry.transform(dtypes=["float32"], variants=[{"x": (40, 24), "w": (24, 16)}])
def gated(x, w):
    a, b = np.split(x @ w, 2, -1)
    return a * np.tanh(b)
