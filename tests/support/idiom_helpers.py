"""Helpers in a module of their own, which comes by NumPy's functions in each usual way."""

import math

from numpy import asarray, errstate, zeros  # isort: skip

import numpy

TABLE = numpy.array([10.0, 20.0, 30.0])
convert = numpy.asanyarray


def safe_log(x, floor=-50.0):
    x = asarray(x, dtype=float)
    y = zeros(x.shape)
    with errstate(divide="ignore"):
        y[x > 0] = numpy.log(x[x > 0])
    y[~(x > 0)] = floor
    return y


class Curve:
    def __init__(self, x, gain):
        self.x, self.gain = convert(x), gain

    def __call__(self, offset):
        return math.sqrt(self.gain) * self.x + TABLE[(self.x > offset).astype(int)]


def clip_in_place(x):
    numpy.clip(x, -1, 1, out=x)


def checked(x):
    if numpy.any(x < 0):
        raise ValueError("negative input")
    return x
