"""Exports small Keras models to ONNX, for `compare_models.py`.

It needs `keras`, `tensorflow` and `tf2onnx`. Weights are seeded, and nothing is fetched.
"""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import onnx
from keras import applications, layers

IMAGES = [(2, 64, 96, 3), (1, 128, 64, 3), (3, 96, 96, 3)]
SQUARES = [(batch, 64, 64, 3) for batch in (2, 1, 3)]
SERIES = [(2, 9, 24), (1, 31, 24), (5, 14, 24)]
TOKENS = [shape[:2] for shape in SERIES]


def published(name: str, **options: Any) -> Callable[[Any], Any]:
    def call(x: Any) -> Any:
        make = getattr(applications, name)
        return make(input_shape=x.shape[1:], weights=None, include_top=False, **options)(x)

    return call


def lstm(x: Any) -> Any:
    x = layers.Bidirectional(layers.LSTM(20, return_sequences=True))(layers.Embedding(100, 16)(x))
    return layers.Dense(5, "softmax")(layers.LSTM(30)(x))


def forecaster(x: Any) -> Any:
    """Keras's GRU is left out, since it is exported as a Loop."""
    x = layers.Conv1D(16, 3, padding="causal", dilation_rate=2, activation="selu")(x)
    return layers.Dense(2)(layers.LSTM(32, go_backwards=True)(layers.AveragePooling1D(2)(x)))


def transformer(x: Any) -> Any:
    x = layers.Embedding(100, 32)(x)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 8)(x, x, use_causal_mask=True))
    x = layers.LayerNormalization()(x + layers.Dense(32)(layers.Dense(64, "silu")(x)))
    return layers.UnitNormalization()(layers.GlobalAveragePooling1D()(x))


def unet(x: Any) -> Any:
    skip = layers.GroupNormalization(4)(layers.Conv2D(16, 3, padding="same", activation="elu")(x))
    y = layers.SeparableConv2D(32, 3, 2, "same", activation="swish")(layers.MaxPooling2D()(skip))
    y = layers.Conv2DTranspose(16, 3, 2, "same")(y)
    ups = [
        layers.UpSampling2D(interpolation=each)(y) for each in ("nearest", "bilinear", "bicubic")
    ]
    return layers.Conv2D(3, 1, activation="softmax")(layers.Concatenate()([skip, *ups]))


FAMILIES = {
    "mobilenet_v3": (published("MobileNetV3Small"), IMAGES),
    "efficientnet": (published("EfficientNetB0"), SQUARES),
    "lstm": (lstm, TOKENS),
    "forecaster": (forecaster, SERIES),
    "transformer": (transformer, TOKENS),
    "unet": (unet, IMAGES),
}


def export(call: Callable[[Any], Any], shapes: list[Any], path: Path) -> None:
    keras.utils.set_random_seed(0)
    rng, is_text = np.random.default_rng(0), shapes is TOKENS
    samples = [
        rng.integers(0, 100, each, "i4") if is_text else rng.standard_normal(each, "f4")
        for each in shapes
    ]
    shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True)]
    x = keras.Input(batch_shape=shape, dtype=samples[0].dtype.name, name="x")
    model = keras.Model(x, call(x))
    for each in model._flatten_layers():
        if isinstance(each, layers.BatchNormalization):
            each.momentum = 0.0
    # Statistics from a large batch keep the values near 1.
    model(samples[0] if is_text else rng.standard_normal((16, *shapes[0][1:]), "f4"), training=True)
    signature = [keras.InputSpec(samples[0].dtype.name, tuple(shape), name="x")]
    model.export(str(path), "onnx", verbose=False, input_signature=signature)
    first, *others = onnx.load(path).graph.input  # tf2onnx makes inputs of a Normalization's state
    shapes = [[axis.dim_value for axis in each.type.tensor_type.shape.dim] for each in others]
    state = {each.name: np.ones(own, "f4") for each, own in zip(others, shapes, strict=True)}
    for k, each in enumerate(samples):
        np.savez(path.with_suffix(f".{k}.npz"), **{first.name: each}, **state)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="a pattern for the families' names")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for name, (call, shapes) in FAMILIES.items():
        if re.search(args.only, name):
            export(call, shapes, args.folder / f"{name}_keras.onnx")


if __name__ == "__main__":
    main()
