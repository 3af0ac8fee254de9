"""The ops of a pack in format 1. Neither they nor the pack may ever be changed or rebuilt."""

import numpy as np

import registry


@registry.transform(dtypes=["float32"])
def gated(x, y, *, beta=1.0):
    return y * np.tanh(beta * x)


@registry.template(
    cpu="scaled.c.j2", inputs={"x": (..., "n")}, outputs={"y": (..., "n")}, dtypes=["float32"]
)
def scaled(x, *, by=2.0):
    return by * x
