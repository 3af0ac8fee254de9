"""Random functions of scalars, as source, whose every step is exact in a kernel as in Python."""

import math
import random

import numpy as np

import registry
from support.scalar_functions import reference

#: Each function takes these: two floats and two integers.
PARAMETERS = "x, y, m, n"
SPACE = {"math": math, "np": np, "TABLE": (3, -1, 4, 1, -5, 9, 2), "STEPS": np.arange(20) / 8}
_REALS, _INTEGERS = ("x", "y", "u", "v"), ("m", "n", "j", "k")


class _Writer:
    def __init__(self, seed):
        self.rng, self.loops = random.Random(seed), 0

    def pick(self, *forms, depth):
        """One of the forms, with R, I and B replaced by a real, an integer and a condition."""
        makers = {"R": self.real, "I": self.integer, "B": self.condition}
        words = self.rng.choice(forms).split(" ")
        return " ".join(makers[word](depth - 1) if word in makers else word for word in words)

    def real(self, depth):
        if depth <= 0 or self.rng.random() < 0.2:
            return self.rng.choice([*_REALS, *_REALS, "0.5", "-2.0", "3"])
        forms = """( R + R )|( R - R )|( R * R )|( R / 4 )|abs( R )|max( R , R )|min( R , 1, R )
            |( R if B else R )|( I * 0.25 )|STEPS[ I % 20 ]|float( R )|( R or R )|( - R )
            |math.sqrt(abs( R ))|np.floor( R )|( R , R , 1.5 )[ I % 3 ]"""
        return self.pick(*map(str.strip, forms.split("|")), depth=depth)

    def integer(self, depth):
        if depth <= 0 or self.rng.random() < 0.2:
            return self.rng.choice([*_INTEGERS, *_INTEGERS, "0", "1", "-3", "7"])
        forms = """( I + I )|( I - I )|( I % 50 * ( I % 9 ))|( I // 3 )|( I // 4 )|( I % 8 )
            |( I & I )
            |( I % (abs( I ) + 1))|( I // -(abs( I ) + 1))|( I >> 1 )|( I ^ I )|min( I , I )
            |( I if B else I )|TABLE[ I % 7 - 3 ]|( I and I )|int( B )|( ~ I )
            |round(max(-9, min(9, R )))|sum(t for t in range( I % 4 ) if B )"""
        return self.pick(*map(str.strip, forms.split("|")), depth=depth)

    def condition(self, depth):
        forms = ["( R < R )", "( R >= R )", "( I == I )", "( I > I )", "bool( I % 2 )"]
        forms += ["( B and B )", "( B or B )", "(not B )", "( I < I <= I )"] * (depth > 0)
        return self.pick(*forms, "( I in (1, 2, 5))", depth=depth)

    def block(self, depth, in_loop):
        lines = [
            line for _ in range(self.rng.randint(1, 3)) for line in self.statement(depth, in_loop)
        ]
        return [f"    {line}" for line in lines]

    def statement(self, depth, in_loop):
        rng, kind = self.rng, self.rng.randrange(10 if depth else 5)
        real, integer = rng.choice(_REALS), rng.choice(_INTEGERS)
        if kind < 2:
            return [f"{real} = max(-1e6, min(1e6, {self.real(2)}))" if kind else f"{real} += 0.5"]
        if kind < 4:
            return [
                f"{integer} = {self.integer(2)} % 1000 - 99"
                if kind == 2
                else "u, j, v, k = v, k, u, j"
            ]
        if kind == 4:
            ends = [self.result(), self.result(), *["break", "continue"] * 2 * in_loop]
            return [f"if {self.condition(1)}:", f"    {rng.choice(ends)}"]
        if kind < 7:
            lines = [f"if {self.condition(2)}:", *self.block(depth - 1, in_loop)]
            if rng.random() < 0.3:
                lines += [f"elif {self.condition(1)}:", *self.block(depth - 1, in_loop)]
        elif kind == 7:
            self.loops += 1
            count = f"count{self.loops}"
            lines = [
                f"{count} = {self.integer(1)} % 6",
                f"while {count} > 0 and {self.condition(1)} | ({count} > 2):",
            ]
            lines += [f"    {count} -= 1", *self.block(depth - 1, True)]
        else:
            over = ["range( I % 5 )", "range( I % 7 , 0, -2)", "range(1, 11, 1 + I % 4 )", "(2, n)"]
            lines = [f"for {integer} in {self.pick(*over, depth=2)}:", *self.block(depth - 1, True)]
        return lines + (["else:", *self.block(depth - 1, in_loop)] if rng.random() < 0.4 else [])

    def result(self):
        return f"return float({self.real(1)}) + u + x, int({self.integer(1)}) + j - n"


def source(seed, depth=2):
    writer = _Writer(seed)
    body = [*writer.block(depth, False), *writer.block(depth, False), f"    {writer.result()}"]
    return "\n".join([f"def program({PARAMETERS}):", "    u, v, j, k = 0.0, y, 0, m", *body])


def program(seed, depth=2):
    space = dict(SPACE)
    exec(source(seed, depth), space)
    return space["program"]


def arguments(seed, count=67, dtypes=("f8", "i8")):
    rng = np.random.default_rng(seed)
    reals, integers = rng.integers(-24, 25, (2, count)) / 8, rng.integers(-9, 30, (2, count))
    return *reals.astype(dtypes[0]), *integers.astype(dtypes[1])


def check(seed, find=lambda op: op, depth=2):
    """Compare a program's op, or the kernel that `find` gives for it, with Python's results."""
    function, arrays = program(seed, depth), arguments(seed)
    got = find(registry.vectorize(function))(*arrays)
    for own, exact in zip(got, reference(function, *arrays), strict=True):
        np.testing.assert_array_equal(own, exact, source(seed, depth), strict=True)
