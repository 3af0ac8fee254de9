"""Names what a photograph shows, with a trained ResNet-18 that is built as a graph.

The weights are timm/resnet18.a1_in1k, and the labels those of microsoft/resnet-50. Both are
downloaded from the Hugging Face Hub on first use.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import skimage.data
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import registry
from registry import ops


@registry.transform
def normalize(pixels: Any, mean: Any, deviation: Any) -> Any:
    return (pixels / np.float32(255) - mean) / deviation


def resnet18(weights: dict[str, Any]) -> registry.Graph:
    """Each layer is written out. The passes fold the batch norms, sums and relus into the convs."""
    g = registry.Graph()

    def conv(x: Any, name: str, norm: str, stride: int = 1) -> Any:
        weight = weights[f"{name}.weight"]
        gain, bias, mean, variance = (
            weights[f"{norm}.{part}"][:, None, None]
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        y = g.call(ops.conv2d, x, weight, stride=stride, padding=weight.shape[-1] // 2)
        y = g.call(ops.multiply, g.call(ops.subtract, y, mean), gain / np.sqrt(variance + 1e-5))
        return g.call(ops.add, y, bias)

    pixels = g.call(ops.transpose, g.input("pixels", (1, 224, 224, 3), "uint8"), (0, 3, 1, 2))
    statistics = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    x = conv(g.call(normalize, pixels, *statistics), "conv1", "bn1", stride=2)
    x = g.call(ops.max_pool2d, g.call(ops.relu, x), 3, 2, 1)
    for block in (f"layer{stage}.{k}" for stage in (1, 2, 3, 4) for k in (0, 1)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = g.call(ops.relu, conv(x, f"{block}.conv1", f"{block}.bn1", 1 + shrinks))
        if shrinks:
            x = conv(x, f"{block}.downsample.0", f"{block}.downsample.1", stride=2)
        x = g.call(ops.relu, g.call(ops.add, conv(y, f"{block}.conv2", f"{block}.bn2"), x))
    features = g.reshape(g.call(ops.mean, x, (2, 3), keepdims=True), (1, -1))
    scores = g.call(ops.matmul, features, weights["fc.weight"].T, weights["fc.bias"])
    g.output("probabilities", g.call(ops.softmax, scores))
    return g


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", help="default: a cup of coffee, from scikit-image")
    photo = parser.parse_args().photo
    image = (
        ImageOps.exif_transpose(Image.open(photo))
        if photo
        else Image.fromarray(skimage.data.coffee())
    )
    pixels = np.asarray(ImageOps.fit(image.convert("RGB"), (224, 224)))[None]
    labels = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_text())
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))

    plan = registry.compile(resnet18(weights))
    started = time.perf_counter()
    [probabilities] = plan.run({"pixels": pixels})["probabilities"]
    print(f"{len(plan.steps)} steps in {(time.perf_counter() - started) * 1e3:.0f} ms")
    for index in np.argsort(-probabilities)[:3]:
        print(f"{probabilities[index]:6.1%}  {labels['id2label'][str(index)]}")


if __name__ == "__main__":
    main()
