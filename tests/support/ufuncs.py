"""The ufuncs and types whose results a kernel must match to the bit."""

import numpy as np

TYPES = "f2 f4 f8 i1 u1 i2 u2 i4 u4 i8 u8 ?".split()
#: Ufuncs whose results are exact, so that they must match to the bit.
EXACT = """
    add subtract multiply divide floor_divide remainder fmod negative positive absolute fabs sign
    square reciprocal sqrt minimum maximum fmin fmax floor ceil trunc rint copysign signbit
    heaviside isnan isinf isfinite less less_equal greater greater_equal equal not_equal
    logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor invert
    left_shift right_shift conjugate divmod modf
""".split()


def every_exact_ufunc(ufuncs):
    def formula(x, y):
        results = [ufunc(*(x, y)[: ufunc.nin]) for ufunc in ufuncs]
        return tuple(
            part for each in results for part in (each if isinstance(each, tuple) else [each])
        )

    return formula


def defined(ufunc, x):
    try:
        ufunc(*[x] * ufunc.nin)
    except TypeError:
        return False
    return ufunc is not np.reciprocal or x.dtype.kind == "f"  # NumPy's integer 1/0 is undefined
