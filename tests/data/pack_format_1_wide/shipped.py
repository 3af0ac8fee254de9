"""The ops of a second pack in format 1. Neither they nor the pack may ever be changed or rebuilt.

Commit bf1e35f built it: registry build shipped --places cpu cuda --isas baseline --cuda-archs 80
"""

import numpy as np

import registry
from registry import ops

MEAN, VARIANCE = np.float32([1, 2, 3]), np.float32([4, 9, 16])


@registry.transform(dtypes=["float32"], variants=[{"x": "uint8"}])
def blend(x, y, *, weight=0.5, negate=False):
    mixed = (1 - weight) * x + weight * ops.relu(y)
    return -mixed if negate else mixed


@registry.transform(dtypes=["float32"])
def standardized(x):
    return (x - MEAN) / np.sqrt(VARIANCE)


@registry.transform(dtypes=["float32"])
def softplus(x):
    return np.logaddexp(x, 0)


@registry.transform(dtypes=["float32"])
def logistic(x, a, *, rate=1.0, eps=1e-3):
    return np.maximum(1 / (1 + a * np.exp(-rate * x)), eps) + a % 2


@registry.transform(dtypes=["float16"])
def above(x, *, limit=0.1):
    return np.where(x > limit, x, limit * x)


@registry.template(
    cpu="picked.c.j2",
    cuda="picked.cu.j2",
    inputs={"x": ["n"], "indices": ["m"]},
    outputs={"y": ["m"]},
    dtypes=["float32", "float16"],
    fixed_dtypes={"indices": "int64"},
)
def picked(x, indices, *, by=2.0):
    return by * x[indices % len(x)]
