"""`out=` in another library's memory: torch hears of each write, and old capsules are writable."""

import numpy as np
import pytest
from support.arrays import assert_same
from support.errors import refused
from support.example import boxnorm
from support.foreign import ForeignArray, ForeignStream, Unversioned

import registry
from registry import ops

X = np.float32([[1, 2, 3, 4]])


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@registry.transform
def two_results(x):
    return x + 1, x * 2


WRITERS = {
    "formula": lambda x, out: ops.negative(x, out=out),
    "in a tuple": lambda x, out: two_results(x, out=(None, out)),
    "gradient": lambda x, out: ops.exp.grad(x, x, out=out),
    "shape rule": lambda x, out: ops.prelu(x, 0.5, out=out),
    "template": lambda x, out: ops.bb_flip(x, out=out),
    "in a list": lambda x, out: ops.split(x, 1, 0, out=[out]),
    "Tensor": lambda x, out: ops.negative(x, out=registry.asarray(out)),
    "slice": lambda x, out: ops.negative(x[:, :2], out=registry.asarray(out)[:, 2:]),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("writer", WRITERS)
def test_autograd_refuses_a_saved_tensor_that_was_written(torch, writer, dtype):
    x = torch.tensor(X, dtype=getattr(torch, dtype))
    for _ in "cold", "warm":
        weight, saved = x.clone().requires_grad_(), x.clone()
        loss = (weight * saved).sum()
        WRITERS[writer](x, saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert x._version == 0


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_each_run_raises_the_version_and_nothing_else_does(torch, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("torch has no GPU")
    x, out = torch.tensor(X, device=device), torch.zeros(1, 4, device=device)
    call = registry.lookup("negative", device).bind(x, out=out)
    refused(ValueError, "shape", ops.negative, x[:, :3], out=out)
    assert out._version == 0
    for run in 1, 2:
        assert call() is out
        assert out._version == run
    for run in 3, 4:
        ops.negative(x, out=out)
        assert out._version == run
    assert_same(out.cpu().numpy(), -X)


def test_a_users_template_raises_the_version(torch):
    out = torch.zeros(1, 4)
    boxnorm().rms_norm(X, X[0], out=out)
    assert out._version == 1


def test_an_inference_tensor_has_no_version_to_raise(torch):
    with torch.inference_mode():
        out = torch.zeros(1, 4)
        assert_same(ops.negative(X, out=out).numpy(), -X)
    assert_same(ops.add(X, X, out=out).numpy(), X + X)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_torch_with_only_unversioned_capsules(torch, monkeypatch, dtype):
    export = torch.Tensor.__dlpack__
    monkeypatch.setattr(torch.Tensor, "__dlpack__", lambda self, stream=None: export(self))
    x = torch.tensor(X, dtype=getattr(torch, dtype))
    for wrap in (lambda each: each), registry.asarray:
        out = torch.zeros_like(x).repeat(1, 2)[:, ::2]
        ops.negative(x, out=wrap(out))
        assert (out.tolist(), out._version) == ((-X).tolist(), 1)


def test_an_unversioned_capsule_is_written_unless_its_array_is_immutable():
    class LikeJax(Unversioned):
        __add__ = __getitem__ = __setitem__ = None

    class LikeArrow(Unversioned):
        __getitem__ = None

    class KnowsVersions(Unversioned):
        def __dlpack__(self, **options):
            return self.array.__dlpack__()

    out = np.zeros_like(X)
    for kind in LikeJax, LikeArrow, KnowsVersions:
        assert_same(ops.negative(kind(X)), -X)
        refused(ValueError, "read-only", ops.negative, X, out=kind(out))
        refused(ValueError, "read-only", ops.negative, X, out=registry.asarray(kind(out)))
    assert not out.any()
    ops.negative(X, out=Unversioned(out))
    assert_same(out, -X)


def test_a_versioned_capsule_that_says_read_only_is_believed():
    class Mutable(Unversioned):
        __getitem__ = __setitem__ = None

        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options)

    refused(ValueError, "read-only", ops.negative, X, out=Mutable(np.broadcast_to(X, X.shape)))


def test_an_unversioned_capsule_on_a_gpu(cuda):
    stream = ForeignStream()
    out = ForeignArray(np.zeros_like(X), stream)
    ops.negative(registry.asarray(X, "cuda"), out=Unversioned(out))
    assert_same(registry.asarray(out).numpy(), -X)
