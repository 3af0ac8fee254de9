"""Exported ops on torch's own CUDA tensors, which the emulation cannot stand in for."""

import threading

import numpy as np
import pytest

import registry
from registry import ops

torch = pytest.importorskip("torch")
from support.llama import CASES, adamw_by_torch, both_ways, kernels  # noqa: E402

from registry.torch import custom_op  # noqa: E402

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="torch's CUDA tensors need a GPU"),
]
#: Calls go by way of Python until they are warm, so each test repeats them this often.
REPEATS = range(4)


def close(got, exact, dtype=torch.float32):
    for one, own in zip(got, exact, strict=True):
        assert one.is_cuda
        error = (one.double() - own).norm() / own.norm()
        assert error < (1e-5 if dtype == torch.float32 else 2e-2)


def exactly(reference, arrays):
    return both_ways(reference, [x.double() if x.is_floating_point() else x for x in arrays])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_it_matches_torch_forward_and_backward(name, dtype):
    reference, make = CASES[name]
    for _ in REPEATS:
        arrays = make("cuda", dtype)
        got = both_ways(custom_op(getattr(kernels, name)), arrays)
        assert {each.dtype for each in got} == {dtype}
        close(got, exactly(reference, arrays), dtype)


@pytest.mark.parametrize("name", CASES)
def test_opcheck(name):
    arrays = CASES[name][1]("cuda", torch.float32)
    assert set(torch.library.opcheck(custom_op(getattr(kernels, name)), arrays).values()) == {
        "SUCCESS"
    }


def test_an_optimizer_step():
    ours = [torch.rand(1000, 33, device="cuda") for _ in range(4)]
    theirs = [each.double() for each in ours]
    for step in range(1, 6):
        custom_op(kernels.adamw)(*ours, step=step)
        adamw_by_torch(*theirs, step=step)
        close(ours, theirs)


@pytest.mark.parametrize("name", CASES)
def test_both_passes_keep_to_the_current_stream(name):
    (reference, make), op = CASES[name], custom_op(getattr(kernels, name))
    for _ in REPEATS:
        arrays = make("cuda", torch.float32)
        late = [torch.zeros_like(x).requires_grad_(x.requires_grad) for x in arrays]
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)
            for to, x in zip(late, arrays, strict=True):
                to.data.copy_(x)
            got = [each.clone() for each in both_ways(op, late)]
        torch.cuda.synchronize()
        close(got, exactly(reference, arrays))


@pytest.mark.parametrize("name", CASES)
def test_both_passes_in_a_cuda_graph(name):
    (reference, make), op = CASES[name], custom_op(getattr(kernels, name))
    arrays, graph, side = make("cuda", torch.float32), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # torch's own backward pass needs this warm-up
        both_ways(op, arrays)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        got = both_ways(op, arrays)
    for _ in REPEATS:
        values = make("cuda", torch.float32)
        for to, x in zip(arrays, values, strict=True):
            to.data.copy_(x)
        graph.replay()
        close(got, exactly(reference, values))
        close(both_ways(op, values), exactly(reference, values))


def test_an_optimizer_step_in_a_cuda_graph():
    ours, graph = [torch.rand(5000, device="cuda") for _ in range(4)], torch.cuda.CUDAGraph()
    theirs = [each.double() for each in ours]
    with torch.cuda.graph(graph):
        custom_op(kernels.adamw)(*ours, step=3)
    for _ in REPEATS:
        graph.replay()
        adamw_by_torch(*theirs, step=3)
        close(ours, theirs)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_torch_compile(mode):
    (reference, make), op = CASES["rms_norm"], custom_op(kernels.rms_norm)
    compiled = torch.compile(lambda x, weight: op(x * 2, weight).sin(), fullgraph=True, mode=mode)
    for _ in REPEATS:
        arrays = make("cuda", torch.float32)
        torch.compiler.cudagraph_mark_step_begin()
        got = [each.clone() for each in both_ways(compiled, arrays)]
        close(got, exactly(lambda x, weight: reference(x * 2, weight).sin(), arrays))


def test_autocast_leaves_each_gradient_in_its_tensor_s_dtype():
    x = torch.ones(1001, 8, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    weight = torch.ones(8, device="cuda", requires_grad=True)
    with torch.autocast("cuda", torch.bfloat16):
        total = custom_op(ops.multiply)(x, weight).sum()
    dx, dweight = torch.autograd.grad(total, (x, weight))
    assert (dx.dtype, dweight.dtype, dweight.tolist()) == (x.dtype, weight.dtype, [1001] * 8)


def test_a_new_thread_and_autograd_s_own():
    op = custom_op(registry.transform(lambda x: x * np.tanh(x).sum(-1, keepdims=True)))
    x, made, threads = torch.randn(7, 33, device="cuda", requires_grad=True), [], set()
    x.register_hook(lambda _: threads.add(threading.get_ident()))
    worker = threading.Thread(target=lambda: made.extend(both_ways(op, [x]) for _ in REPEATS))
    worker.start()
    worker.join()
    assert len(made) == len(REPEATS)
    assert not threads & {worker.ident, threading.get_ident()}
    for got in made:
        close(got, exactly(lambda x: x * x.tanh().sum(-1, keepdim=True), [x]))


@pytest.mark.parametrize("name", CASES)
def test_results_are_torch_s_memory_and_nothing_is_kept(name):
    arrays, op = CASES[name][1]("cuda", torch.float32), custom_op(getattr(kernels, name))
    both_ways(op, arrays)
    before = torch.cuda.memory_allocated()
    for _ in REPEATS:
        got = both_ways(op, arrays)
        assert torch.cuda.memory_allocated() >= before + sum(each.nbytes for each in got)
        del got
        assert torch.cuda.memory_allocated() == before
    arrays[0].untyped_storage().resize_(0)
    assert torch.cuda.memory_allocated() < before


def test_a_lone_number_on_the_cpu_may_stand_beside_cuda_tensors():
    x, scale = torch.ones(5, device="cuda"), torch.tensor(3.0)
    assert custom_op(ops.multiply)(x, scale).tolist() == [3] * 5
    with pytest.raises(registry.RegistryError):
        custom_op(ops.multiply)(x, torch.ones(5))


def test_torch_func():
    (reference, make), op = CASES["rms_norm"], custom_op(kernels.rms_norm)
    x, weight = (each.detach() for each in make("cuda", torch.float32))

    def per_item(function, x, weight):
        loss = torch.func.grad(lambda weight, item: function(item, weight).sin().sum())
        return [torch.vmap(loss, (None, 0))(weight, x)]

    close(per_item(op, x, weight), per_item(reference, x.double(), weight.double()))
