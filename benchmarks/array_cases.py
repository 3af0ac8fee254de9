"""The functions that array_formulas.py times, as users write them in NumPy and in torch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import options
import torch
from numpy.lib.stride_tricks import sliding_window_view

F = torch.nn.functional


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


def instance_norm(x):
    return (x - x.mean((2, 3), keepdims=True)) / np.sqrt(x.var((2, 3), keepdims=True) + 1e-5)


def batch_norm(x, weight, bias):
    mean, variance = x.mean((0, 2, 3), keepdims=True), x.var((0, 2, 3), keepdims=True)
    return (x - mean) / np.sqrt(variance + 1e-5) * weight[:, None, None] + bias[:, None, None]


def unit_vectors(x):
    return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12)


def distances(points, centres):
    return np.sqrt(((points[:, None] - centres) ** 2).sum(-1))


def masked_softmax(scores, mask):
    scaled = np.where(mask, scores / 0.7, -1e9)
    powers = np.exp(scaled - scaled.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def focal_loss(logits, labels):
    powers = np.exp(logits - logits.max(1, keepdims=True))
    chosen = np.take_along_axis(powers / powers.sum(1, keepdims=True), labels[:, None], 1)
    return (-((1 - chosen) ** 2) * np.log(chosen)).mean()


def fake_quantize(x):
    low, high = x.min((0, 2, 3), keepdims=True), x.max((0, 2, 3), keepdims=True)
    step = (high - low) / 255
    return np.clip(np.round((x - low) / step), 0, 255) * step + low


def laplacian_3d(u):
    inner = u[1:-1, 1:-1, 1:-1]
    along = u[2:, 1:-1, 1:-1] + u[:-2, 1:-1, 1:-1] + u[1:-1, 2:, 1:-1] + u[1:-1, :-2, 1:-1]
    return along + u[1:-1, 1:-1, 2:] + u[1:-1, 1:-1, :-2] - 6 * inner


def diffusion(u):
    around = np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1)
    return u + 0.1 * (around - 4 * u)


def moving_average(x):
    return sliding_window_view(x, 9, -1).mean(-1)


def max_pool(x):
    count, channels, height, width = x.shape
    return x.reshape(count, channels, height // 2, 2, width // 2, 2).max((3, 5))


def pixel_shuffle(x):
    count, channels, height, width = x.shape
    parts = x.reshape(count, channels // 4, 2, 2, height, width).transpose(0, 1, 4, 2, 5, 3)
    return parts.reshape(count, channels // 4, 2 * height, 2 * width)


def to_planes(image, mean, spread):
    return ((image - mean) / (abs(spread) + 1)).transpose(0, 3, 1, 2).copy()


def recolour(image, matrix):
    return image @ matrix.T


def bilinear(x, y, image):
    x, y = np.clip(20 * x + 64, 0, 126.5), np.clip(20 * y + 64, 0, 126.5)
    left, top = x.astype(np.int32), y.astype(np.int32)
    across, down = x - np.floor(x), y - np.floor(y)
    above = image[top, left] * (1 - across) + image[top, left + 1] * across
    below = image[top + 1, left] * (1 - across) + image[top + 1, left + 1] * across
    return above * (1 - down) + below * down


def swiglu(x):
    gate, value = np.split(x, 2, -1)
    return gate / (1 + np.exp(-gate)) * value


def argmax(x):
    return x.argmax(-1)


def vector_matrix(matrix, vector):
    return np.tanh(vector @ matrix / 16)


def matrix_vector(matrix, vector):
    return np.tanh(matrix @ vector / 16)


def _torch_focal_loss(logits, labels):
    chosen = logits.softmax(1).gather(1, labels[:, None])
    return (-((1 - chosen) ** 2) * chosen.log()).mean()


def _torch_fake_quantize(x):
    low, high = x.amin((0, 2, 3), keepdim=True), x.amax((0, 2, 3), keepdim=True)
    step = (high - low) / 255
    return ((x - low) / step).round().clamp(0, 255) * step + low


def _torch_diffusion(u):
    return u + 0.1 * (u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u)


def _torch_bilinear(x, y, image):
    x, y = (20 * x + 64).clamp(0, 126.5), (20 * y + 64).clamp(0, 126.5)
    left, top, across, down = x.int(), y.int(), x - x.floor(), y - y.floor()
    above = image[top, left] * (1 - across) + image[top, left + 1] * across
    below = image[top + 1, left] * (1 - across) + image[top + 1, left + 1] * across
    return above * (1 - down) + below * down


def _torch_to_planes(image, mean, spread):
    return ((image - mean) / (spread.abs() + 1)).permute(0, 3, 1, 2).contiguous()


def _torch_swiglu(x):
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value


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
    instance_norm: (F.instance_norm, [(-1, 16, 28, 28)]),
    batch_norm: (
        lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
        [(-1, 16, 28, 28), (16,), (16,)],
    ),
    unit_vectors: (lambda x: F.normalize(x, dim=-1), [(-1, 96)]),
    distances: (lambda a, b: ((a[:, None] - b) ** 2).sum(-1).sqrt(), [(-1, 16), (16, 16)]),
    masked_softmax: (
        lambda x, mask: torch.where(mask, x / 0.7, -1e9).softmax(-1),
        [(-1, 128, 128), "mask"],
    ),
    focal_loss: (_torch_focal_loss, [(-1, 80), "labels"]),
    fake_quantize: (_torch_fake_quantize, [(-1, 16, 28, 28)]),
    laplacian_3d: (laplacian_3d, [(-1, 64, 64)]),
    diffusion: (_torch_diffusion, [(-1, 512)]),
    moving_average: (lambda x: x.unfold(-1, 9, 1).mean(-1), [(-1, 4096)]),
    max_pool: (lambda x: F.max_pool2d(x, 2), [(-1, 16, 64, 64)]),
    pixel_shuffle: (lambda x: F.pixel_shuffle(x, 2), [(-1, 16, 64, 64)]),
    to_planes: (_torch_to_planes, [(-1, 64, 64, 3), (3,), (3,)]),
    recolour: (recolour, [(-1, 128, 3), (3, 3)]),
    bilinear: (_torch_bilinear, [(-1,), (-1,), (128, 128)]),
    swiglu: (_torch_swiglu, [(-1, 1024)]),
    argmax: (argmax, [(-1, 1024)]),
    vector_matrix: (lambda m, v: (v @ m / 16).tanh(), [(256, -1), (256,)]),
    matrix_vector: (lambda m, v: (m @ v / 16).tanh(), [(-1, 256), (256,)]),
}
#: Their results jump, so the reference has to round as they do.
STEPPED = quantize, fake_quantize


def arguments(shapes: list[Any], count: int) -> list[Any]:
    made: list[Any] = []
    for seed, shape in enumerate(shapes):
        if shape == "labels":
            made.append(np.random.default_rng(0).integers(0, made[0].shape[1], len(made[0])))
        elif shape == "mask":
            made.append(np.tri(made[0].shape[-1], dtype=bool))
        else:
            sizes = [max(count // -int(np.prod(shape)), 1) if n < 0 else n for n in shape]
            made.append(options.normal(sizes, np.dtype("f4"), seed))
    return made
