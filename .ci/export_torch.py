"""Exports small models of many families with both of torch's exporters, for `compare_models.py`.

It needs `transformers`, `diffusers` and `onnxscript`. Weights are seeded, and nothing is fetched.
"""

import argparse
import logging
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import nn

Inputs = dict[str, torch.Tensor]


class Family(NamedTuple):
    """`call(module, **inputs)` runs it. `inputs(k)` is its input at the kth of three sizes."""

    module: nn.Module
    call: Callable[..., Any]
    inputs: Callable[[int], Inputs]


FAMILIES: dict[str, Callable[[], Family]] = {}


def family(make: Callable[[], Family]) -> None:
    FAMILIES[make.__name__] = make


def images(*sizes: tuple[int, int], channels: int = 3) -> Callable[[int], Inputs]:
    return lambda k: {"x": torch.randn((2, 1, 3)[k], channels, *sizes[k % len(sizes)])}


def tokens(k: int) -> Inputs:
    batch, length = [(2, 9), (1, 23), (3, 40)][k]
    mask = torch.arange(length) < length - 2 * torch.arange(batch)[:, None]
    return {"input_ids": torch.randint(3, 99, (batch, length)), "attention_mask": mask.long()}


def sequences(k: int) -> Inputs:
    return {"x": torch.randn(*[(2, 9), (1, 31), (5, 14)][k], 24)}


def published(name: str, head: str = "Model", **config: Any) -> Any:
    if name in ("Beit", "Swin", "T5"):  # dynamo cannot export their fused attention
        config["attn_implementation"] = "eager"
    return getattr(transformers, name + head)(getattr(transformers, f"{name}Config")(**config))


def first_output(module: Any, x: Any = None, **inputs: Any) -> Any:
    return (module(**inputs) if x is None else module(x))[0]


LAYERS = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
LAYERS |= {"intermediate_size": 96}
TEXT = {"vocab_size": 100, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
SEQ2SEQ = {"d_model": 64, "encoder_layers": 2, "decoder_layers": 1, "encoder_ffn_dim": 96}
SEQ2SEQ |= {"decoder_ffn_dim": 96, "encoder_attention_heads": 4, "decoder_attention_heads": 4}
ANY_SIZE, ONE_SIZE = images((64, 96), (128, 64), (96, 96)), images((64, 64))
#: For each family of `transformers` that is called plainly: its inputs, head and configuration.
PLAIN: dict[str, tuple[Any, str, dict[str, Any]]] = {
    "Albert": (tokens, "ForQuestionAnswering", LAYERS | TEXT),
    "Bloom": (tokens, "ForCausalLM", {"hidden_size": 64, "use_cache": False} | TEXT),
    "CLIPText": (tokens, "ModelWithProjection", LAYERS | TEXT),
    "DebertaV2": (
        tokens,
        "Model",
        LAYERS
        | TEXT
        | {"relative_attention": True, "position_buckets": 16, "pos_att_type": "p2c|c2p"},
    ),
    "DistilBert": (tokens, "ForSequenceClassification", {"dim": 48, "n_layers": 2} | TEXT),
    "GPTNeoX": (tokens, "ForCausalLM", LAYERS | TEXT | {"use_cache": False}),
    "Gemma2": (
        tokens,
        "ForCausalLM",
        LAYERS | TEXT | {"head_dim": 16, "num_key_value_heads": 2, "use_cache": False},
    ),
    "OPT": (tokens, "Model", LAYERS | TEXT | {"ffn_dim": 96, "use_cache": False}),
    "XLNet": (tokens, "Model", {"d_model": 64, "n_layer": 1, "n_head": 4, "d_inner": 96} | TEXT),
    "Yolos": (ANY_SIZE, "ForObjectDetection", LAYERS | {"image_size": [80, 80]}),
    "Swin2SR": (
        images((16, 16)),
        "ForImageSuperResolution",
        {"embed_dim": 12, "depths": [2], "num_heads": [2], "image_size": 16},
    ),
    "DPT": (
        ONE_SIZE,
        "ForDepthEstimation",
        LAYERS
        | {
            "image_size": 64,
            "num_hidden_layers": 4,
            "backbone_out_indices": [0, 1, 2, 3],
            "neck_hidden_sizes": [8, 16, 24, 32],
            "fusion_hidden_size": 16,
        },
    ),
    "ModernBert": (tokens, "Model", LAYERS | TEXT | {"local_attention": 8}),
    "MPNet": (tokens, "Model", LAYERS | TEXT),
    "Roberta": (tokens, "ForTokenClassification", LAYERS | TEXT),
    "T5": (tokens, "EncoderModel", {"d_model": 64, "d_ff": 96, "d_kv": 8, "num_layers": 2} | TEXT),
    "Beit": (ONE_SIZE, "Model", LAYERS | {"image_size": 64, "use_relative_position_bias": True}),
    "Dinov2": (ANY_SIZE, "Model", LAYERS | {"image_size": 80, "patch_size": 16}),
    "MobileViT": (
        ONE_SIZE,
        "ForImageClassification",
        {"image_size": 64, "hidden_sizes": [16, 24, 32]},
    ),
    "RegNet": (ANY_SIZE, "Model", {"depths": [1, 2], "hidden_sizes": [32, 64], "groups_width": 8}),
    "Segformer": (ANY_SIZE, "ForSemanticSegmentation", {"depths": [1] * 4}),
    "Swin": (
        ONE_SIZE,
        "Model",
        {
            "image_size": 64,
            "embed_dim": 24,
            "depths": [2, 2],
            "num_heads": [2, 4],
            "window_size": 4,
        },
    ),
    "Wav2Vec2": (
        lambda k: {"x": torch.randn(*[(2, 4000), (1, 9001), (3, 2500)][k])},
        "ForCTC",
        LAYERS | {"conv_dim": [32] * 7, "num_conv_pos_embeddings": 16},
    ),
}
for _name, (_inputs, _head, _config) in PLAIN.items():
    FAMILIES[_name.lower()] = lambda n=_name, i=_inputs, h=_head, c=_config: Family(
        published(n, h, **c), first_output, i
    )


@family
def bart() -> Family:
    def inputs(k: int) -> Inputs:
        given = tokens(k)
        return given | {"decoder_input_ids": given["input_ids"][:, : 3 + k].clone()}

    module = published("Bart", "ForConditionalGeneration", **SEQ2SEQ, **TEXT, use_cache=False)
    return Family(module, first_output, inputs)


@family
def llama_with_past() -> Family:
    def inputs(k: int) -> Inputs:
        batch, past, new = [(2, 5, 3), (1, 17, 1), (3, 2, 8)][k]
        keys, values = torch.randn(2, 2, batch, 2, past, 16)
        ids, mask = torch.randint(3, 99, (batch, new)), torch.ones(batch, past + new).long()
        return {"input_ids": ids, "attention_mask": mask, "keys": keys, "values": values}

    def call(module: Any, keys: Any, values: Any, **given: Any) -> Any:
        cache = transformers.DynamicCache([(keys[k], values[k]) for k in range(2)])
        logits = module(**given, past_key_values=cache).logits
        return logits, *(k for layer in cache.layers for k in (layer.keys, layer.values))

    module = published("Llama", "ForCausalLM", **LAYERS, **TEXT, num_key_value_heads=2)
    return Family(module, call, inputs)


@family
def diffusion_unet() -> Family:
    import diffusers

    module = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=24,
        norm_num_groups=8,
    )

    def inputs(k: int) -> Inputs:
        x = images((16, 24), (8, 8), (32, 16), channels=4)(k)["x"]
        return {"x": x, "step": torch.rand(len(x)) * 999, "text": torch.randn(len(x), 7 + k, 24)}

    return Family(module, lambda m, x, step, text: m(x, step, text)[0], inputs)


@family
def bilstm_tagger() -> Family:
    lstm = nn.LSTM(32, 50, 2, batch_first=True, bidirectional=True)
    module = nn.ModuleList([nn.Embedding(100, 32), lstm, nn.Linear(100, 9)])

    def call(m: Any, input_ids: Any) -> Any:
        scores = m[2](m[1](m[0](input_ids))[0]).log_softmax(-1)
        return scores, scores.argmax(-1)

    return Family(module, call, lambda k: {"input_ids": tokens(k)["input_ids"]})


@family
def gru_forecaster() -> Family:
    module = nn.ModuleList([nn.GRU(24, 40, 2, batch_first=True), nn.Linear(40, 3)])
    return Family(module, lambda m, x: F.softplus(m[1](m[0](x)[0][:, -1])), sequences)


@family
def torch_transformer() -> Family:
    def call(m: Any, x: Any) -> Any:
        mask = torch.full((x.shape[1], x.shape[1]), -torch.inf).triu(1)
        return m(x, x.flip(1), tgt_mask=mask, tgt_is_causal=True)

    return Family(nn.Transformer(24, 4, 1, 1, 64, batch_first=True), call, sequences)


def _block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.SiLU())


@family
def yolo() -> Family:
    """A pyramid, a head that decodes boxes in place, and the best of them."""
    layers = [_block(12, 16), _block(16, 32, 2), _block(96, 32), _block(48, 16)]
    module = nn.ModuleList([*layers, nn.Conv2d(16, 37, 1), nn.Conv2d(32, 37, 1)])

    def decoded(raw: Any, stride: int) -> Any:
        rows, columns = (torch.arange(size) + 0.5 for size in raw.shape[2:])
        grid = torch.stack(torch.meshgrid(rows, columns, indexing="ij")[::-1]).flatten(1)
        sides, scores = raw.flatten(2).split([32, 5], 1)
        sides = (sides.unflatten(1, (4, 8)).softmax(2) * torch.arange(8.0)[:, None]).sum(2)
        y = torch.cat([sides, scores.sigmoid()], 1)
        y[:, :2] = (grid - sides[:, :2]) * stride
        y[:, 2:4] = (grid + sides[:, 2:]) * stride
        return y

    def call(m: Any, x: Any) -> Any:
        fine = m[0](torch.cat([x[..., i::2, j::2] for i in (0, 1) for j in (0, 1)], 1))
        coarse = m[1](fine)
        coarse = m[2](torch.cat([F.max_pool2d(coarse, k, 1, k // 2) for k in (1, 5, 9)], 1))
        fine = m[3](torch.cat([fine, F.interpolate(coarse, scale_factor=2.0)], 1))
        y = torch.cat([decoded(m[4](fine), 2), decoded(m[5](coarse), 4)], 2).transpose(1, 2)
        return y, y[..., 4:].amax(-1).topk(10).values

    return Family(module, call, ANY_SIZE)


@family
def spatial_transformer() -> Family:
    locator = nn.Sequential(_block(3, 8, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 6))

    def call(m: Any, x: Any) -> Any:
        theta = m[0](x).view(-1, 2, 3) + torch.eye(2, 3)
        return m[1](F.grid_sample(x, F.affine_grid(theta, x.shape, False), align_corners=False))

    return Family(nn.ModuleList([locator, _block(3, 8)]), call, ANY_SIZE)


@family
def video_net() -> Family:
    module = nn.Sequential(
        *(nn.Conv3d(3, 16, (3, 5, 5), (1, 2, 2), (1, 2, 2)), nn.BatchNorm3d(16), nn.ReLU()),
        *(nn.MaxPool3d(2), nn.Conv3d(16, 16, 3, padding=1, groups=4), nn.InstanceNorm3d(16)),
        *(nn.ConvTranspose3d(16, 4, 2, 2), nn.Upsample(scale_factor=2.0, mode="trilinear")),
    )
    return Family(module, lambda m, x: m(x), images((4, 16, 24), (6, 32, 16), (8, 8, 8)))


@family
def vocoder() -> Family:
    """A spectrogram, and dilated gated convolutions back up to samples."""
    layers = [nn.Conv1d(33, 32, 3, padding=2, dilation=2), nn.GLU(1), nn.ELU()]
    layers += [nn.ConvTranspose1d(16, 8, 8, 4, 2), nn.LeakyReLU(), nn.Conv1d(8, 1, 7), nn.Tanh()]
    module = nn.Sequential(*layers)
    module.register_buffer("window", torch.hann_window(64))

    def call(m: Any, x: Any) -> Any:
        parts = torch.stft(x, 64, 16, window=m.window, return_complex=False)
        return m(parts.square().sum(-1).clamp(min=1e-5).log())

    return Family(module, call, lambda k: {"x": torch.randn(*[(2, 800), (1, 2001), (3, 500)][k])})


def _assigned(x: Any) -> Any:
    y = torch.zeros_like(x)
    y[:, 1::2, :-1] = x[:, ::2, 1:]
    y[..., 0] += 1
    return y


#: Single calls of torch, on images of eight channels, by the family that they are exported as.
CALLS: dict[str, list[Callable[[Any], Any]]] = {
    "moves": [
        _assigned,
        lambda x: torch.cat(x.chunk(3, 1)[::-1], 1) + torch.stack(x.unbind(1)[::-1], 1),
        lambda x: x.roll((2, -3), (2, 3)).repeat(1, 2, 1, 2).repeat_interleave(2, 1),
        lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2), 4),
        lambda x: F.pad(F.pad(x, (1, 2, 0, 1), "circular"), (2, -1, 1, 1), "replicate"),
        lambda x: F.unfold(x, 3, padding=1, stride=2),
        lambda x: F.fold(F.unfold(x, 3, padding=1), x.shape[2:], 3, padding=1),
        lambda x: x.masked_fill(x > 1, 0).tril(1) + torch.eye(x.shape[2], x.shape[3]),
        lambda x: x.diagonal(0, 2, 3),
        lambda x: x.split(x.shape[3] // 2, 3)[1],
    ],
    "lookups": [
        lambda x: x.gather(1, x.argsort(1, descending=True)),
        lambda x: x[torch.arange(x.shape[0]), x.flatten(2).sum(2).argmin(1)],
        lambda x: x.index_select(1, torch.tensor([7, 0, 0, 3])),
        lambda x: F.one_hot(x.argmax(1), 8).float(),
        lambda x: torch.zeros_like(x).scatter_add(1, (x > 0).long(), x),
        lambda x: x.scatter(1, x.topk(2, 1, largest=False).indices, 0.0),
        lambda x: F.max_pool2d(x, 2, return_indices=True)[1],
    ],
    "statistics": [
        lambda x: x.std((2, 3)) + x.var((2, 3), unbiased=False) + x.logsumexp((2, 3)),
        lambda x: F.normalize(x, dim=1) + F.cosine_similarity(x, x.flip(1))[:, None],
        lambda x: x.cumsum(2) + x.prod(1, keepdim=True) + x.min(1, keepdim=True).values,
        lambda x: (x > 2).any(1) ^ (x > -2).all(1),
        lambda x: F.local_response_norm(x, 3) + F.group_norm(x, 2),
        lambda x: (
            torch.einsum("bchw,bdhw->bcd", x, x) + torch.cdist(x.flatten(2), x.flatten(2) + 1)
        ),
        lambda x: F.batch_norm(x, None, None, training=True),
    ],
    "resizes": [
        lambda x: F.interpolate(x, scale_factor=1.5, mode="bicubic", align_corners=True),
        lambda x: F.interpolate(x, (7, 9), mode="bilinear"),
        lambda x: F.interpolate(x.flatten(2), scale_factor=0.5, mode="linear"),
        lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        lambda x: F.lp_pool2d(x, 2, 2),
    ],
    "math": [
        lambda x: F.celu(x) + F.selu(x) + F.mish(x) + F.softsign(x) + F.logsigmoid(x),
        lambda x: F.hardshrink(x) + F.softshrink(x) + F.hardtanh(x) + F.tanhshrink(x),
        lambda x: torch.atan2(x, x.flip(1)) + x.abs().log1p() + x.expm1() + x.abs().log10(),
        lambda x: x.remainder(0.7) + x.fmod(0.7) + x.div(0.3, rounding_mode="floor") + x.trunc(),
        lambda x: x.log().nan_to_num() + x.abs().rsqrt().clamp(max=9) + 2**x + x.sign(),
        lambda x: (x * 40).to(torch.int32) // 7 % 5,
    ],
}
for _name, _calls in CALLS.items():
    for _k, _call in enumerate(_calls):
        FAMILIES[f"{_name}{_k}"] = lambda call=_call: Family(
            nn.Identity(), lambda m, x: call(x), images((12, 16), (8, 8), (20, 12), channels=8)
        )


class _Exported(nn.Module):
    def __init__(self, made: Family, names: list[str]) -> None:
        super().__init__()
        self.module, self._call, self._names = made.module, made.call, names

    def forward(self, *inputs: Any) -> Any:
        return self._call(self.module, **dict(zip(self._names, inputs, strict=True)))


def export(make: Callable[[], Family], path: Path, dynamo: bool, opset: int) -> None:
    torch.manual_seed(0)
    made = make()
    for name, each in made.module.state_dict().items():  # so that no norm or bias is the identity
        if each.is_floating_point() and each.ndim == 1 and "running" not in name:
            each += 0.1 * torch.randn_like(each) * (each == each[0]).all()
    samples = [made.inputs(k) for k in range(3)]
    axes = {
        name: [k for k in range(x.ndim) if len({each[name].shape[k] for each in samples}) > 1]
        for name, x in samples[0].items()
    }
    if dynamo:
        shapes = tuple(dict.fromkeys(own, torch.export.Dim.AUTO) for own in axes.values())
        options: dict[str, Any] = {"dynamic_shapes": (shapes,), "external_data": False}
    else:
        options = {"dynamic_axes": axes}
    module, args = _Exported(made, list(axes)).eval(), tuple(samples[0].values())
    options |= {"dynamo": dynamo, "opset_version": opset, "verbose": False}
    torch.onnx.export(module, args, path, input_names=list(axes), **options)
    for k, each in enumerate(samples):
        np.savez(path.with_suffix(f".{k}.npz"), **{name: x.numpy() for name, x in each.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="a pattern for names such as t5_dynamo_23")
    parser.add_argument("--traced", type=int, nargs="*", default=[17], help="TorchScript's opsets")
    parser.add_argument("--dynamo", type=int, nargs="*", default=[20, 23], help="dynamo's opsets")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    for name, make in FAMILIES.items():
        for exporter in "traced", "dynamo":
            for opset in getattr(args, exporter):
                if re.search(args.only, label := f"{name}_{exporter}_{opset}"):
                    try:
                        export(make, args.folder / f"{label}.onnx", exporter == "dynamo", opset)
                    except Exception as error:  # each exporter has things that it cannot do
                        print(f"{label} was not exported: {str(error.__cause__ or error)[:200]!r}")


if __name__ == "__main__":
    main()
