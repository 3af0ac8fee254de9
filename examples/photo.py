"""Normalize a photograph with one fused formula, then run prelu and elementwise_add on it."""

import argparse
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
import skimage.data
from PIL import Image, ImageOps

import registry

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
ALPHA, BIAS = np.float32([0.1, 0.2, 0.3]), np.float32([0.5, -0.25, 0.125])


@registry.transform
def normalize(image: Any, mean: Any, std: Any) -> Any:
    return (image.astype(mean.dtype) / 255 - mean) / std


def read(path: str | None) -> Any:
    """A uint8 array of height x width x 3."""
    if path is None:
        return skimage.data.astronaut()
    with Image.open(path) as image:
        if image.mode.startswith("I;16"):  # Pillow would clip these, not scale them
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return np.asarray(ImageOps.exif_transpose(image).convert("RGB"))


def seconds(call: Callable[[], Any]) -> float:
    return min(timeit.repeat(call, number=1, repeat=9))


def step(name: str, in_numpy: Callable[..., Any], *arrays: Any, **options: Any) -> Any:
    """Run one op, and compare it with NumPy: in float64 for the error, in float32 for the time."""
    kernel = registry.lookup(name, place="cpu", dtype="float32")
    call = kernel.bind(*arrays, **options)
    result = call()
    error = np.abs(result - in_numpy(*(array.astype(np.float64) for array in arrays))).max()
    ours, theirs = seconds(lambda: kernel(*arrays, **options)), seconds(lambda: in_numpy(*arrays))
    print(
        f"{name}\n  symbol     {call.symbol}\n  max error  {error:.1e}\n"
        f"  speed-up   {theirs / ours:.1f}x ({ours * 1e3:.2f} ms, NumPy {theirs * 1e3:.2f} ms)"
    )
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "photo", nargs="?", help="an image file (default: scikit-image's astronaut)"
    )
    path = parser.parse_args().photo
    try:
        image = read(path)
    except OSError as error:
        raise SystemExit(f"error: cannot read {path} as an image: {error}") from None
    print(f"{path or 'astronaut'}: {image.dtype} {image.shape}")

    x = step("normalize", normalize.__wrapped__, image, MEAN, STD)
    x = step("prelu", lambda x, a: np.where(x > 0, x, a * x), x, ALPHA, mode="channel", axis=-1)
    step("elementwise_add", np.add, x, BIAS, axis=2)


if __name__ == "__main__":
    try:
        main()
    except registry.RegistryError as error:
        raise SystemExit(f"error: {error}") from None
