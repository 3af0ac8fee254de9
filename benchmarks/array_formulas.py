"""Formulas with reductions, slices and lookups, beside NumPy and torch.compile."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import harness
import numpy as np
import options
import torch

import registry
from registry import ops

F = torch.nn.functional
SIZES = {"64Ki": 2**16, "8Mi": 2**23}
#: For the cases named `rms_norm/WIDTH`, which look for cliffs. 0 is one row of every element.
WIDTHS = (3, 16, 64, 1000, 200_000, 0)


def rms_norm(x, weight):
    return weight * x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def layer_norm(x, weight, bias):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) * weight + bias


def group_norm(x, weight):
    y = x.reshape(len(x), 8, -1)
    y = (y - y.mean(-1, keepdims=True)) / np.sqrt(y.var(-1, keepdims=True) + 1e-5)
    return y.reshape(x.shape) * weight[:, None, None]


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def cross_entropy(logits, labels):
    shifted = logits - logits.max(-1, keepdims=True)
    return np.log(np.exp(shifted).sum(-1)) - shifted[np.arange(len(labels)), labels]


def cosine(x, y):
    return (x * y).sum(-1) / np.sqrt((x * x).sum(-1) * (y * y).sum(-1))


def huber(x, y):
    error = abs(x - y)
    return np.where(error < 1, 0.5 * error * error, error - 0.5).mean()


def rope(x, cos, sin):
    half = x.shape[-1] // 2
    a, b = x[..., :half], x[..., half:]
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def rope_pairs(x, cos, sin):
    a, b = x[..., ::2], x[..., 1::2]
    return np.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape)


def quantize(x):
    scale = np.maximum(abs(x).max(-1, keepdims=True), 1e-12) / 127
    return np.round(x / scale).astype(np.int8), scale


def nan_mean(x):
    return np.nanmean(x, -1)


def standardize(x):
    return (x - x.mean(0)) / x.std(0)


def grey(image):
    return image[..., 0] * 0.299 + image[..., 1] * 0.587 + image[..., 2] * 0.114


def laplacian(u):
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]


def sobel(u):
    p = np.pad(u, 1)
    across, down = p[:, 2:] - p[:, :-2], p[2:] - p[:-2]
    gx = across[:-2] + 2 * across[1:-1] + across[2:]
    gy = down[:, :-2] + 2 * down[:, 1:-1] + down[:, 2:]
    return np.sqrt(gx * gx + gy * gy)


def _torch_quantize(x):
    scale = x.abs().amax(-1, keepdim=True).clamp_min(1e-12) / 127
    return (x / scale).round().to(torch.int8), scale


def _torch_rope(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def _torch_rope_pairs(x, cos, sin):
    a, b = x[..., ::2], x[..., 1::2]
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)


def _torch_sobel(u):
    p = F.pad(u, (1, 1, 1, 1))
    across, down = p[:, 2:] - p[:, :-2], p[2:] - p[:-2]
    gx = across[:-2] + 2 * across[1:-1] + across[2:]
    gy = down[:, :-2] + 2 * down[:, 1:-1] + down[:, 2:]
    return (gx * gx + gy * gy).sqrt()


def _torch_rms_norm(x, weight):
    return weight * x / ((x * x).mean(-1, keepdim=True) + 1e-6).sqrt()


#: Each formula with the same in torch, and its arguments' shapes. -1 makes up the element count.
CASES: dict[Callable[..., Any], tuple[Callable[..., Any], list[Any]]] = {
    rms_norm: (_torch_rms_norm, [(-1, 1024), (1024,)]),
    layer_norm: (lambda x, w, b: F.layer_norm(x, w.shape, w, b), [(-1, 1024), (1024,), (1024,)]),
    group_norm: (lambda x, w: F.group_norm(x, 8, w), [(-1, 32, 16, 16), (32,)]),
    softmax: (lambda x: x.softmax(-1), [(-1, 1024)]),
    cross_entropy: (partial(F.cross_entropy, reduction="none"), [(-1, 1024), "labels"]),
    cosine: (lambda x, y: F.cosine_similarity(x, y, -1), [(-1, 256), (-1, 256)]),
    huber: (F.huber_loss, [(-1,), (-1,)]),
    rope: (_torch_rope, [(-1, 64, 128), (64, 64), (64, 64)]),
    rope_pairs: (_torch_rope_pairs, [(-1, 64, 128), (64, 64), (64, 64)]),
    quantize: (_torch_quantize, [(-1, 1024)]),
    nan_mean: (lambda x: x.nanmean(-1), [(-1, 1024)]),
    standardize: (lambda x: (x - x.mean(0)) / x.std(0, correction=0), [(-1, 256)]),
    grey: (grey, [(-1, 128, 3)]),
    laplacian: (laplacian, [(-1, 512)]),
    sobel: (_torch_sobel, [(-1, 512)]),
}
FORMULAS = {each.__name__: each for each in CASES}
CLIFFS = [*(f"rms_norm/{width}" for width in WIDTHS), "rms_norm/transposed"]


def arguments(shapes: list[Any], count: int) -> list[Any]:
    made: list[Any] = []
    for seed, shape in enumerate(shapes):
        if shape == "labels":
            made.append(np.random.default_rng(0).integers(0, made[0].shape[1], len(made[0])))
        else:
            sizes = [max(count // -int(np.prod(shape)), 1) if n < 0 else n for n in shape]
            made.append(options.normal(sizes, np.dtype("f4"), seed))
    return made


def formula_case(name: str, count: int) -> tuple[Any, Any]:
    formula, _, variant = name.partition("/")
    function = FORMULAS[formula]
    in_torch, shapes = CASES[function]
    if variant.isdecimal():
        shapes = [(-1, int(variant) or count), (int(variant) or count,)]
    args = arguments(shapes, count)
    if variant == "transposed":
        args[0] = np.asfortranarray(args[0])
    torch.compiler.reset()
    compiled = torch.compile(lambda *own: in_torch(*own), dynamic=False)
    contenders = {
        harness.OURS: partial(registry.transform(function), *args),
        "numpy": partial(function, *args),
        "torch.compile": partial(compiled, *map(torch.from_numpy, args)),
    }
    wide = [x.astype("f8") if x.dtype.kind == "f" and function is not quantize else x for x in args]
    return contenders, function(*wide)


def training_case(count: int) -> tuple[Any, Any]:
    """LayerNorm and its gradient, beside torch's own kernels with no autograd around them."""
    x, weight, bias, dout = arrays = arguments([(-1, 1024), (1024,), (1024,), (-1, 1024)], count)
    aten = torch.ops.aten

    def ours() -> Any:
        return ops.layer_norm(x, weight, bias), *ops.layer_norm.grad(x, weight, bias, dout)

    def theirs(x: Any, weight: Any, bias: Any, dout: Any) -> Any:
        y, *kept = aten.native_layer_norm(x, [1024], weight, bias, 1e-5)
        return y, *aten.native_layer_norm_backward(dout, x, [1024], *kept, weight, bias, [True] * 3)

    tensors = list(map(torch.from_numpy, arrays))
    exact = tuple(each.numpy() for each in theirs(*(each.double() for each in tensors)))
    return {harness.OURS: ours, "torch": partial(theirs, *tensors)}, exact


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*FORMULAS, *CLIFFS, "training"])
    parser.add_argument("--threads", nargs="+", type=int, default=[1, len(harness.CORES)])
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    chosen, results = parser.parse_args(), []
    for name in chosen.names:
        for size in chosen.sizes:
            kind = "formula" if name in FORMULAS else "cliff" if name in CLIFFS else "gradient"
            make = training_case if name == "training" else partial(formula_case, name)
            results += harness.measure(f"{kind} {name} {size}", *make(SIZES[size]), chosen.threads)
    kinds = "formula", "cliff", "gradient"
    harness.summarize(results, [f"{k} threads={count}" for k in kinds for count in chosen.threads])


if __name__ == "__main__":
    main()
