"""torch's tensors are read in C, through DLPack's exchange table, by the usual rules."""

import operator
import sys

import numpy as np
import pytest
from support.arrays import assert_same
from support.calls import python_calls, warmed
from support.errors import refused

import registry
from registry import ops


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not hasattr(module.Tensor, "__dlpack_c_exchange_api__"):
        pytest.skip("this torch has no DLPack exchange table")
    warmed(ops.add, module.ones(4), module.ones(4))
    return module


@pytest.mark.parametrize("dtype", list(registry.DType))
def test_each_dtype_is_read_with_its_offset_and_strides(torch, dtype):
    whole = (torch.arange(60) % 7).reshape(3, 4, 5).to(getattr(torch, dtype))
    parts = [whole[1:, :, 3].T, whole[0, :, 1::2]]
    result = warmed(ops.concat, parts)
    assert result.dtype.name == dtype
    assert_same(result.astype("c16"), torch.cat(parts).to(torch.complex128).numpy())


def test_out_is_returned_with_its_version_raised(torch):
    x, out = torch.arange(4.0), torch.empty(4)
    for op, expected in (ops.relu, x), (ops.softmax, x.softmax(0)):
        for _ in range(3):
            version, calls = out._version, python_calls(lambda: op(x, out=out))[1]  # noqa: B023
            assert out._version == version + 1
        assert calls < 5
        assert op(x, out=out) is out
        torch.testing.assert_close(out, expected)


def test_outputs_of_mixed_kinds_come_back_as_they_were_given(torch):
    x, outs = torch.arange(4.0), [torch.empty(2).numpy(), torch.empty(2)]
    for _ in range(4):
        assert all(map(operator.is_, ops.split(x, 2, out=outs), outs))
        first, second = ops.add.grad(x[:2], x[:2], x[2:], out=(None, outs[1]))
        assert (first.tolist(), second is outs[1]) == ([2, 3], True)


def test_tensors_that_mean_more_are_still_refused(torch):
    x = torch.ones(4)
    refused(TypeError, "detach", ops.add, x, x.clone().requires_grad_())
    refused(TypeError, "to_dense", ops.add, x, x.to_sparse())
    refused(TypeError, "to_dense", ops.add, x, x.to_mkldnn())
    refused(TypeError, "no memory", ops.add, x, x.to("meta"))
    refused(TypeError, "no memory", ops.add, x, torch._efficientzerotensor(4))
    refused(TypeError, "no memory", torch.func.vmap(lambda row: ops.add(x, row)), x[None])
    refused(TypeError, "no memory", torch.func.functionalize(lambda own: ops.add(x, own)), x)
    with torch.autograd.forward_ad.dual_level():
        refused(TypeError, "tangent", ops.add, x, torch.autograd.forward_ad.make_dual(x, x))
    assert_same(ops.add(x, x._neg_view()), np.zeros(4, "f4"))


def test_no_reference_is_kept(torch):
    x = torch.ones(4)
    before = sys.getrefcount(x)
    for _ in range(100):
        ops.add(x, x, out=x), ops.concat([x, x]), ops.add(x, [1.0])
    assert sys.getrefcount(x) == before
