"""The five kernels of examples/train.py and a LayerNorm, forward and backward through autograd,
beside eager torch and torch.compile; and the cost of a small call. Each line is a name, a tab and
a figure.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional
from torch.optim.adamw import adamw as functional_adamw

import registry
from registry.torch import custom_op

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples/llama"))
import llama_kernels

OURS, EAGER, COMPILED = "registry", "eager", "torch.compile"
Contenders = dict[str, Callable[[], Any]]


class Sizes(NamedTuple):
    batch: int
    context: int
    width: int
    head: int
    hidden: int
    vocabulary: int


#: A layer of TinyLlama on the CPU, and of Llama 2 7B on a GPU.
SIZES = {
    "cpu": Sizes(batch=2, context=512, width=2048, head=64, hidden=5632, vocabulary=32000),
    "cuda": Sizes(batch=4, context=2048, width=4096, head=128, hidden=11008, vocabulary=32000),
}


def torch_rms_norm(x: Any, weight: Any) -> Any:
    return functional.rms_norm(x, weight.shape, weight, 1e-6)


def torch_rope(x: Any, cos: Any, sin: Any) -> Any:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def torch_swiglu(gate: Any, up: Any) -> Any:
    return functional.silu(gate) * up


def torch_layer_norm(x: Any, weight: Any, bias: Any) -> Any:
    return functional.layer_norm(x, weight.shape, weight, bias)


@registry.transform
def layer_norm(x: Any, weight: Any, bias: Any, *, eps: float = 1e-5) -> Any:
    centered = x - x.mean(-1, keepdims=True)
    return centered / np.sqrt((centered * centered).mean(-1, keepdims=True) + eps) * weight + bias


class Empty(torch.autograd.Function):
    """The least that a differentiable op in Python can do."""

    @staticmethod
    def forward(ctx: Any, x: Any) -> Any:
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, dout: Any) -> Any:
        return dout


def variable(device: Any, *shape: int) -> Any:
    return torch.randn(shape, device=device).requires_grad_()


def both_ways(function: Any, arrays: list[Any], dout: Any) -> Callable[[], Any]:
    """A call that gives the result, and the gradient of each array that requires one."""
    variables = [each for each in arrays if each.requires_grad]
    return lambda: (y := function(*arrays), *torch.autograd.grad(y, variables, dout))


def differentiated(op: Any, theirs: Any, *arrays: Any) -> tuple[Contenders, Any]:
    """The contenders, and torch's results in float64."""
    dout = torch.randn_like(theirs(*arrays))
    functions = {OURS: custom_op(op), EAGER: theirs, COMPILED: torch.compile(theirs, dynamic=False)}
    wide = [x.double() if x.is_floating_point() else x for x in arrays]
    exact = [each.detach() for each in both_ways(theirs, wide, dout.double())()]
    return {name: both_ways(each, [*arrays], dout) for name, each in functions.items()}, exact


def adamw_step(device: Any, *shape: int) -> tuple[Contenders, Any]:
    """The tenth step. Eager torch's is that of `torch.optim.AdamW` with its defaults."""
    settings = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8}

    def eager(p: Any, m: Any, v: Any, g: Any) -> None:
        state = [p], [g], [m], [v], [], [torch.tensor(9.0, dtype=torch.float32)]
        functional_adamw(*state, **settings, weight_decay=0.01, amsgrad=False, maximize=False)

    def written_out(p: Any, m: Any, v: Any, g: Any) -> None:
        m.lerp_(g, 0.1)
        v.lerp_(g * g, 0.001)
        p.mul_(1 - 1e-5).sub_(1e-3 / (1 - 0.9**10) * m / ((v / (1 - 0.999**10)).sqrt() + 1e-8))

    def step(function: Any, *state: Any) -> Any:
        function(*state)
        return state[:3]

    p, m, v, g = (torch.randn(shape, device=device) for _ in range(4))
    state = p, m, v * v + 0.1, g
    functions = {
        OURS: partial(custom_op(llama_kernels.adamw), step=10, **settings),
        EAGER: eager,
        COMPILED: torch.compile(written_out, dynamic=False),
    }
    exact = step(eager, *(x.double() for x in state))
    return {k: partial(step, f, *map(torch.clone, state)) for k, f in functions.items()}, exact


def five_ops(device: Any, sizes: Sizes) -> dict[str, Callable[[], tuple[Contenders, Any]]]:
    batch, context, width, head, hidden, vocabulary = sizes
    angles = torch.randn(context, 1, head // 2, device=device)
    labels = torch.randint(vocabulary, [batch * context], device=device)
    new = partial(variable, device)
    return {
        "rms_norm": lambda: differentiated(
            llama_kernels.rms_norm, torch_rms_norm, new(batch, context, width), new(width)
        ),
        "rope": lambda: differentiated(
            llama_kernels.rope,
            torch_rope,
            new(batch, context, width // head, head),
            angles.cos(),
            angles.sin(),
        ),
        "swiglu": lambda: differentiated(
            llama_kernels.swiglu, torch_swiglu, *(new(batch, context, hidden) for _ in "ab")
        ),
        "cross_entropy": lambda: differentiated(
            llama_kernels.cross_entropy,
            lambda logits, labels: functional.cross_entropy(logits, labels),
            new(len(labels), vocabulary),
            labels,
        ),
        "adamw": lambda: adamw_step(device, width, hidden),
    }


def check(contenders: Contenders, exact: Any) -> None:
    for name, run in contenders.items():
        for got, own in zip(run(), exact, strict=True):
            error = ((got.detach().double() - own).norm() / own.norm()).item()
            if not error <= (1e-5 if got.dtype == torch.float32 else 2e-2):
                raise AssertionError(f"{name} is off by {error:.1e}")


def race_on_gpu(contenders: Contenders, seconds: float) -> dict[str, float]:
    """Each contender's best time for a call, from an idle GPU until it is idle again."""

    def timed(run: Callable[[], Any], calls: int) -> float:
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(calls):
            run()
        torch.cuda.synchronize()
        return (time.perf_counter() - started) / calls

    calls = {name: max(5, int(seconds / timed(run, 4))) for name, run in contenders.items()}
    rounds = [{name: timed(run, calls[name]) for name, run in contenders.items()} for _ in range(5)]
    return {name: min(each[name] for each in rounds) for name in contenders}


def compared(label: str, times: dict[str, float]) -> str:
    ratios = "".join(f", {times[k] / times[OURS]:.2f}x {k}" for k in times if k != OURS)
    return f"{label}\t{times[OURS] * 1e6:,.0f} us{ratios}"


def rows(names: list[str], device: Any, sizes: Sizes, race: Any, compiles: bool) -> Iterator[str]:
    if "small" in names:
        x, dout = variable(device, 4, 16), torch.randn(4, 16, device=device)
        functions = {OURS: custom_op(registry.ops.tanh), "empty": Empty.apply}
        times = race({name: both_ways(each, [x], dout) for name, each in functions.items()})
        ours, empty = times[OURS] * 1e6, times["empty"] * 1e6
        yield f"a small call\t{ours:.1f} us, {ours / empty:.2f}x the cost of an empty Function"
    for count in [4, 512] * ("layer_norm" in names):
        arrays = variable(device, count, 1024), variable(device, 1024), variable(device, 1024)
        contenders, exact = differentiated(layer_norm, torch_layer_norm, *arrays)
        del contenders[COMPILED]
        check(contenders, exact)
        yield compared(f"layer_norm of {count} rows", race(contenders))
    results = []
    for name, make in five_ops(device, sizes).items():
        if name in names:
            contenders, exact = make()
            contenders = {k: run for k, run in contenders.items() if compiles or k != COMPILED}
            check(contenders, exact)
            results.append(race(contenders))
            yield compared(name, results[-1])
    if len(results) > 1:
        means = {k: statistics.geometric_mean(each[k] for each in results) for k in results[0]}
        yield compared(f"geomean of {len(results)}", means)


def main() -> None:
    every = ["small", "layer_norm", "rms_norm", "rope", "swiglu", "cross_entropy", "adamw"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=every, help=f"of {', '.join(every)}")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--batch", type=int, help="sequences in a batch")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    options = parser.parse_args()
    sizes = SIZES[options.device.type]
    sizes = sizes._replace(batch=options.batch or sizes.batch)
    torch.manual_seed(0)
    torch.set_default_dtype(getattr(torch, options.dtype))
    if options.device.type == "cuda":
        race = partial(race_on_gpu, seconds=0.02)
    else:
        import harness  # it needs the CPU's other peers

        harness.use_threads(options.threads)
        race = partial(harness.race, rounds=8, seconds=0.02)
    for row in rows(options.names, options.device, sizes, race, not options.no_compile):
        print(row, flush=True)


if __name__ == "__main__":
    main()
