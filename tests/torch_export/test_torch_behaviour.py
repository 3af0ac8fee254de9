"""An exported op in all that torch does with its own: copies, transforms, compiling, sharding."""

import copy
import io

import numpy as np
import pytest
from support.processes import run

import registry
from registry import ops

torch = pytest.importorskip("torch")
from torch import func  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from registry.torch import custom_op  # noqa: E402


@registry.transform
def by_norm(x):
    return x * (x * x).sum(-1, keepdims=True)


@registry.transform(mutates=("target",))
def add_reversed(target, source):
    target += source[::-1]


#: NumPy's function takes torch's tensors too, and is then torch's own arithmetic.
OURS, THEIRS = custom_op(by_norm), by_norm.__wrapped__


class Model(torch.nn.Module):
    def __init__(self, op=OURS):
        super().__init__()
        self.op, self.weight = op, torch.nn.Parameter(torch.tensor([1.0, 2, 3]))

    def forward(self, x):
        return self.op(x * self.weight)


def with_gradient(function, x):
    y = function(x := x.clone().requires_grad_())
    y.sum().backward()
    return y.detach(), x.grad


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_module_that_holds_it_can_be_copied(duplicate):
    x = torch.randn(2, 3)
    for op in OURS, custom_op(ops.tanh):
        assert_close(with_gradient(duplicate(Model(op)), x), with_gradient(Model(op), x))


def total(f):
    return lambda x: f(x).sin().sum()


TRANSFORMS = {
    "grad": lambda f: func.grad(total(f)),
    "jvp": lambda f: lambda x: func.jvp(f, (x,), (x.cos(),)),
    "vmap": lambda f: func.vmap(f, in_dims=1),
    "gradients by item": lambda f: func.vmap(func.grad(total(f))),
    "batched douts": lambda f: lambda x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    "hessian": lambda f: func.hessian(total(f)),
}


@pytest.mark.slow(but=["grad", "jvp", "vmap"])
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_torch_func(transform):
    x = torch.linspace(-1, 0.5, 6).reshape(2, 3)
    assert_close(transform(OURS)(x), transform(THEIRS)(x))


def test_a_second_derivative_after_ordinary_backward_passes():
    x = torch.tensor([1.0, 2, 3], requires_grad=True)
    for keeps_graph in False, False, False, True:
        [dx] = torch.autograd.grad(OURS(x).sum(), x, create_graph=keeps_graph)
    assert torch.autograd.grad(dx[0], x)[0].tolist() == [16, 6, 8]


def test_storage_can_be_freed_and_filled_again_between_the_passes():
    """FSDP does this to a parameter."""
    x = torch.tensor([1.0, 2, 3], requires_grad=True)
    for _ in range(4):
        y = OURS(x)
        for each in x, y:
            each.untyped_storage().resize_(0)
        with pytest.raises(registry.RegistryError):
            OURS(x)
        for each in x, y:
            each.untyped_storage().resize_(12)
        x.data.copy_(torch.tensor([1.0, 2, 3]))
        [dx] = torch.autograd.grad(y, x, torch.ones(3))
        assert dx.tolist() == [26, 38, 50]
        dx.untyped_storage().resize_(0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    for _ in range(3):
        x = torch.tensor([1.0, 2, 3], requires_grad=True)
        checkpoint(OURS, x, use_reentrant=reentrant).sum().backward()
        assert x.grad.tolist() == [26, 38, 50]


def test_saved_tensors_may_come_back_with_other_strides():
    x = torch.randn(3, 2).T
    for unpack in [lambda x: x] * 3 + [torch.Tensor.contiguous, lambda x: x]:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x, unpack):
            assert_close(with_gradient(OURS, x), with_gradient(THEIRS, x))


def test_autocast_leaves_each_gradient_in_its_tensor_s_dtype():
    x = torch.ones(1001, 8, dtype=torch.bfloat16, requires_grad=True)
    weight = torch.ones(8, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        loss = custom_op(ops.multiply)(x, weight).sum()
    dx, dweight = torch.autograd.grad(loss, (x, weight))
    assert (dx.dtype, dweight.dtype, dweight.tolist()) == (x.dtype, weight.dtype, [1001] * 8)


def test_inference_mode():
    with torch.inference_mode():
        target = torch.arange(3.0)
        for _ in range(3):
            assert OURS(torch.ones(3)).tolist() == [3, 3, 3]
            custom_op(add_reversed)(target, torch.arange(3.0))
    assert target.tolist() == [6, 4, 2]


def test_an_unused_result_plays_no_part_in_the_gradient():
    op = custom_op(registry.transform(lambda x: (x * 2, np.sqrt(x))))
    for _ in range(3):
        assert with_gradient(lambda x: op(x)[0], torch.tensor([0.0, -1]))[1].tolist() == [2, 2]


class Results(TorchDispatchMode):
    """Notes the shapes of the results of each of our ops."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        made = op(*args, **kwargs or {})
        if op.namespace == "registry":
            self.shapes.append([each.shape for each in made])
        return made


def test_a_gradient_that_nobody_needs_is_not_computed():
    x, weight = (torch.ones(each, requires_grad=True) for each in [(1024, 1024), 1024])
    for given, wanted in ((x, weight.detach()), x), ((x, weight), x), ((x, weight), weight):
        y = custom_op(ops.multiply)(*given)
        with Results() as results:
            torch.autograd.grad(y, wanted, torch.ones_like(y))
        assert results.shapes == [[wanted.shape]]


def counting(graphs):
    """A backend that goes through AOTAutograd, and lists the graphs that it is given."""
    return lambda graph, inputs: (
        graphs.append(graph) or torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
    )


@registry.transform
def halves_and_rows(x, *, scale=1.0):
    half = x.shape[-1] // 2
    return x[..., :half] * x[..., -half:] * scale, x.sum(-1)


@pytest.mark.parametrize(
    "op", [registry.transform(lambda x, *, scale=1.0: (x * scale, x * x)), halves_and_rows]
)
def test_one_whole_graph_serves_every_size(op):
    def loss(op, x):
        first, second = op(x, scale=0.5)
        return first.sin().sum() + second.cos().sum()

    exported, graphs = custom_op(op), []
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: loss(exported, x), backend=counting(graphs), fullgraph=True, dynamic=True
    )
    for shape in (3, 6), (5, 8), (7, 13):
        x = torch.randn(shape)
        expected = with_gradient(lambda x: loss(op.__wrapped__, x), x)
        assert_close(with_gradient(compiled, x), expected)
    assert len(graphs) == 1


def test_export_with_a_dynamic_batch():
    batch = torch.export.Dim("batch")
    program = torch.export.export(Model(), (torch.ones(2, 3),), dynamic_shapes=[{0: batch}])
    x = torch.randn(5, 3)
    assert_close(with_gradient(program.module(), x), with_gradient(Model(THEIRS), x))


@pytest.mark.slow(but=["aot_eager"])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_mutating_op_whose_source_is_a_clone_of_its_target(backend):
    op = custom_op(add_reversed)

    def step(target):
        op(target, source := target.clone())
        op(target, target)
        return source

    target = torch.tensor([1.0, 2, 4])
    assert torch.compile(step, backend=backend, fullgraph=True)(target).tolist() == [1, 2, 4]
    assert target.tolist() == [10, 8, 10]


SHARDED = """
import os, torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from registry.torch import custom_op

child = os.fork()
dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=int(not child), world_size=2)
mesh = init_device_mesh("cpu", (2,))
x = distribute_tensor(torch.arange(12.0).reshape(4, 3), mesh, [Shard(0)])
weight = distribute_tensor(torch.ones(3), mesh, [Replicate()]).requires_grad_()

@custom_op
@registry.transform(mutates=("p",))
def descend(p, g):
    p -= g

try:
    custom_op(ops.multiply)(x, weight).sum().backward()
    assert weight.grad.full_tensor().tolist() == [18, 22, 26]
    whole, odd = x.full_tensor(), distribute_tensor(x.full_tensor()[:3], mesh, [Shard(0)])
    by_row = custom_op(ops.sum)(odd, 1)
    assert by_row.placements == (Shard(0),) and by_row.full_tensor().tolist() == [3, 12, 21]
    assert custom_op(ops.sum)(x, 0).full_tensor().tolist() == [18, 22, 26]
    with torch.no_grad():
        descend(x, weight)
        descend(weight, weight.grad)
    assert x.placements == (Shard(0),) and x.full_tensor().equal(whole - 1)
    print(weight.full_tensor().tolist())
finally:
    dist.destroy_process_group()
    child and os.wait()
"""


@pytest.mark.slow
def test_a_sharded_tensor(tmp_path):
    output = run(SHARDED, tmp_path, GLOO_SOCKET_IFNAME="lo")
    assert output.count("[-17.0, -21.0, -25.0]") == 2
