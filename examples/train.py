"""Trains a small Llama-style model on the bytes of a text, with our kernels and with plain torch.

The kernels are the five formulas in examples/llama. Both sides start from the same seed. This
prints the time and the peak memory of each, and plots their losses.
"""

import argparse
import ctypes
import multiprocessing
import pydoc_data.topics
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional

sys.path.append(str(Path(__file__).resolve().parent / "llama"))  # an installed wheel comes first
import llama_kernels

from registry.torch import custom_op

VOCABULARY, HEAD = 256, 32
M_MMAP_THRESHOLD = -3  # from malloc.h


class AdamW(torch.optim.Optimizer):
    """As `torch.optim.AdamW`, with one kernel for each parameter."""

    update = custom_op(llama_kernels.adamw)

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                if not (state := self.state[p]):
                    state.update(m=torch.zeros_like(p), v=torch.zeros_like(p), step=0)
                state["step"] += 1
                self.update(p, state["m"], state["v"], p.grad, step=state["step"], lr=group["lr"])


def torch_rope(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


SIDES = {
    "registry": SimpleNamespace(
        rms_norm=custom_op(llama_kernels.rms_norm),
        rope=custom_op(llama_kernels.rope),
        swiglu=custom_op(llama_kernels.swiglu),
        cross_entropy=custom_op(llama_kernels.cross_entropy),
        optimizer=AdamW,
    ),
    "torch": SimpleNamespace(
        rms_norm=lambda x, weight: functional.rms_norm(x, weight.shape, weight, 1e-6),
        rope=torch_rope,
        swiglu=lambda gate, up: functional.silu(gate) * up,
        cross_entropy=functional.cross_entropy,
        optimizer=torch.optim.AdamW,
    ),
}


class Block(nn.Module):
    def __init__(self, ops, width):
        super().__init__()
        self.ops, hidden = ops, 8 * width // 3 // 32 * 32
        self.norms = nn.ParameterList(torch.ones(width) for _ in range(2))
        self.q, self.k, self.v, self.mix = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x, cos, sin):
        ops, h = self.ops, self.ops.rms_norm(x, self.norms[0])
        q, k, v = (each(h).unflatten(-1, (-1, HEAD)) for each in (self.q, self.k, self.v))
        heads = (each.transpose(1, 2) for each in (ops.rope(q, cos, sin), ops.rope(k, cos, sin), v))
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        h = ops.rms_norm(x, self.norms[1])
        return x + self.down(ops.swiglu(self.gate(h), self.up(h)))


class Llama(nn.Module):
    def __init__(self, ops, width, layers, context):
        super().__init__()
        self.ops, self.embedding = ops, nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(ops, width) for _ in range(layers))
        self.norm = nn.Parameter(torch.ones(width))
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        angles = torch.arange(context)[:, None, None] * 1e4 ** (-torch.arange(0, HEAD, 2) / HEAD)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, tokens):
        """The loss of predicting each token from those before it."""
        x = self.embedding(tokens[:, :-1])
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        logits = self.head(self.ops.rms_norm(x, self.norm))
        return self.ops.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def train(ops, data, device, *, steps, batch, context, width, layers):
    """Yield the loss of each step."""
    text = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device)
    torch.manual_seed(0)
    model = Llama(ops, width, layers, context).to(device)
    optimizer = ops.optimizer(model.parameters(), lr=2e-3)
    starts = torch.randint(len(text) - context, (steps, batch, 1)).to(device)
    offsets = torch.arange(context + 1, device=device)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 2e-3 * min((step + 1) / 10, 1 - 0.9 * step / steps)
        loss = model(text[starts[step] + offsets].long())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.detach()


@dataclass
class Run:
    #: How far a few steps raise the peak: of torch's tensors on a GPU, or else of the process.
    peak_bytes: int
    losses: list[float] = field(default_factory=list)
    seconds: float = 0.0


def peak_bytes(device):
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def memory_of(side, data, device, sizes):
    """This needs a new process. A tiny model first loads the libraries and compiles the kernels."""
    # malloc is to give back what is freed, so that the peak counts only what is in use.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**15)
    run = partial(train, SIDES[side], data, device)
    list(run(steps=3, batch=2, context=8, width=2 * HEAD, layers=1))
    before = peak_bytes(device)
    list(run(**sizes | {"steps": 3}))
    return peak_bytes(device) - before


def compare(data, device, sizes):
    """A Run for each side. They take turns, so that a busy machine slows both alike."""
    runs, trainings = {}, {}
    for side in SIDES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            runs[side] = Run(process.submit(memory_of, side, data, device, sizes).result())
    for side, ops in SIDES.items():
        list(train(ops, data, device, **sizes | {"steps": 3}))  # a warm-up
        trainings[side] = train(ops, data, device, **sizes)
    turn = 20 if device.type == "cuda" else 1  # each ends with a wait for the device
    for _ in range(0, sizes["steps"], turn):
        for side, run in runs.items():
            started = time.perf_counter()
            run.losses += torch.stack(list(islice(trainings[side], turn))).tolist()
            run.seconds += time.perf_counter() - started
    return runs


def plot(runs, path):
    from matplotlib.figure import Figure

    axes = Figure(figsize=(7, 4), layout="constrained").subplots()
    for (side, run), style in zip(runs.items(), ["-", "--"], strict=True):
        label = f"{side}: {run.seconds:.1f} s, {run.peak_bytes / 2**20:.0f} MiB"
        axes.plot(run.losses, style, label=label)
    axes.set(xlabel="step", ylabel="loss (nats per byte)")
    axes.legend()
    axes.figure.savefig(path)


def read_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's language reference")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--plot", default="train.png", help="the image to write; '' for none")
    usual = {"steps": 120, "batch": 16, "context": 128, "width": 128, "layers": 4}
    on_gpu = {"steps": 200, "batch": 64, "context": 512, "width": 256, "layers": 4}
    for name in usual:
        parser.add_argument(
            f"--{name}", type=int, help=f"{usual[name]}, or on a GPU {on_gpu[name]}"
        )
    options = parser.parse_args()
    device = torch.device(options.device)
    defaults = on_gpu if device.type == "cuda" else usual
    sizes = {
        name: each if (own := vars(options)[name]) is None else own
        for name, each in defaults.items()
    }
    if min(sizes.values()) < 1 or sizes["width"] % HEAD:
        parser.error(f"the sizes must be positive, and the width a multiple of {HEAD}")
    try:
        reference = "".join(pydoc_data.topics.topics.values()).encode()
        data = options.text.read_bytes() if options.text else reference
    except OSError as error:
        parser.error(str(error))
    if len(data) <= (least := max(sizes["context"], 8)):
        parser.error(f"the text must have more than {least} bytes")
    return data, device, sizes, options.plot


def main():
    data, device, sizes, image = read_options()
    print(f"{len(data):,} bytes on {device}:", ", ".join(f"{k} {n}" for k, n in sizes.items()))
    runs = compare(data, device, sizes)
    for side, run in runs.items():
        print(
            f"{side}\tloss {run.losses[0]:.4f} to {run.losses[-1]:.4f} in {run.seconds:.1f} s, "
            f"peak memory {run.peak_bytes / 2**20:.0f} MiB"
        )
    gap = max(abs(a - b) for a, b in zip(*(each.losses for each in runs.values()), strict=True))
    print(f"largest difference in loss\t{gap:.1e}")
    if image:
        plot(runs, image)
        print(f"wrote {image}")
    return int(not gap < 0.05)


if __name__ == "__main__":
    sys.exit(main())
