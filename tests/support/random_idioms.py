"""Random functions of statements that alias, mask and write in place.

Run `python tests/support/random_idioms.py FIRST COUNT` to compare many with NumPy.
"""

import random
import sys
import warnings

import numpy as np

#: In each, A, B and C are variables, which all hold 4 x 4 arrays, and N is a number.
_ALIASES = """
    np.asarray(A); np.asanyarray(A); np.array(A); np.array(A, copy=None); np.atleast_2d(A); A.T
    A[::-1]; A[...]; A[:, ::-1]; A.copy(); +A; A.view(); A.real; np.asarray(A, np.float32)
    A.astype(float, copy=False); np.squeeze(A[None]); np.flip(A); np.ascontiguousarray(A + 0)
    np.float64(A); A.swapaxes(0, 1); np.nan_to_num(A, copy=False, posinf=9, neginf=-9); A.conj()
    np.broadcast_arrays(A, B)[0]; np.require(A); np.real_if_close(A); np.diff(A, 0); A.round()
    np.astype(A, A.dtype, copy=False); np.einsum("ij->ji", A); np.round(A); np.conj(A); A.clip(0)
"""
_VALUES = """
    A + B; A * N; abs(A); A - B.T; np.where(A > N, B, N); np.zeros_like(A); np.full(A.shape, N)
    np.clip(A, -1, N); A - A.max(0); np.cumsum(A, 1); np.maximum(A, B); (A > N) * 1; A[[1, 0, 3, 3]]
    np.piecewise(A, [A < N], [np.negative, 2]); np.select([A > 1, B > 1], [B, A], N); np.eye(4)
    np.array([[1.0, 2, 3, 4]] * 4); np.arange(16.0).reshape(4, 4); np.roll(A, 1, 0); np.sign(A)
    A if A[0, 0] > N else B; A + np.sum(B[B > N]); np.sort(A); A - np.median(B, 0); np.tril(A)
    np.stack([A[:, 1], B[0] * N, abs(A[:, 0]), C[:, 3]], -1); np.array([*A[1:], B[0]])
"""
_WRITES = """
    A += B; A *= N; A -= B.T; A[0] = N; A[1:] = B[:-1]; A[:, 1] += B[2]; A[B > N] = N; A[...] = B
    A[B < N] = C[B < N]; A[B > N] += 1; m = A > N\\nA[m] = -A[m] * B[m]; np.negative(A, out=B)
    np.add(A, B, out=C, where=A > N); np.copyto(A, B, where=C < N); A.fill(N); A[A != A] = N
    A[B[:, 0] > N] = C[0]; A[:, B[0] > N] = N; A[[2, 0]] = B[:2]; np.clip(A, 0, 2, out=B)
    t = A[1, 2]\\nt += 1\\nB[0, 0] = t; t = A[B > N]\\nA += 1\\nC[B > N] = 0 * t; A[1][2] = B[3, 0]
    np.putmask(A, B > N, C); np.fill_diagonal(A, N); A.flat[3:9] = N; A[0], A[1] = A[1], A[0]
    if (A > N).all():\\n    B += 1; i, j = np.nonzero(A > N)\\nB[i, j] = C[i, j]; A.sort()
"""


def _listed(text):
    return [each.strip() for line in text.strip().splitlines() for each in line.split(";")]


def source_of(seed):
    chance, names = random.Random(seed), ["x", "y"]

    def filled(choices):
        text = chance.choice(_listed(choices)).replace("\\n", "\n")
        for letter in "ABC":
            text = text.replace(letter, chance.choice(names))
        return text.replace("Non", "@").replace("N", str(chance.choice([0, 1, -1, 0.5])))

    lines = []
    for _ in range(chance.randrange(3, 9)):
        if (kind := chance.choice([_ALIASES, _VALUES, _WRITES, _WRITES])) is _WRITES:
            lines += filled(kind).splitlines()
        else:
            lines.append(f"v{len(names)} = {filled(kind)}")
            names.append(f"v{len(names)}")
    body = "\n    ".join([*lines, f"return {', '.join(names)}"]).replace("@", "Non")
    return f"def function(x, y):\n    {body}\n"


def check(seed):
    """Whether the function was traced. It must then agree with NumPy, or raise as NumPy does."""
    import registry
    from support.idioms import assert_agree
    from support.interpreter import interpreted

    exec(source := source_of(seed), scope := {"np": np, "__name__": f"random_idiom_{seed}"})
    rng = np.random.default_rng(seed)
    x, y = rng.integers(-4, 5, (2, 4, 4)) / 2
    x[rng.random((4, 4)) < 0.1], y = np.nan, y.astype(rng.choice(["f4", "f8"]))
    try:
        expected = scope["function"](x.copy(), y.copy())
    except (TypeError, ValueError, IndexError):
        expected = None
    try:
        with interpreted():
            got = registry.transform(scope["function"])(x, y)
    except registry.RegistryError:
        return expected is None
    assert expected is not None, source
    try:
        assert_agree(got, expected)
    except AssertionError as error:
        raise AssertionError(f"seed {seed}\n{source}") from error
    return True


if __name__ == "__main__":
    sys.path.insert(0, f"{sys.path[0]}/..")
    warnings.simplefilter("ignore")
    first, count = map(int, sys.argv[1:])
    print(sum(map(check, range(first, first + count))), "of", count, "were traced")
