"""Two template ops and a formula, which this package's wheel carries compiled."""

import numpy as np

import registry


@registry.template(
    cpu="rms_norm.c.j2",
    cuda="rms_norm.cu.j2",
    inputs={"x": (..., "n"), "weight": ("n",)},
    outputs={"y": (..., "n")},
)
def rms_norm(x, weight, *, eps=1e-6):
    """Each row over its root mean square, times `weight`."""
    return x / np.sqrt((x * x).sum(-1, keepdims=True) / x.shape[-1] + eps) * weight


def _boxes(rng, a, b):
    """For the checker: finite corners, in order."""
    corners = (np.nan_to_num(each.astype(float), posinf=9, neginf=-9) for each in (a, b))
    a, b = (np.sort(each.reshape(-1, 2, 2), 1).reshape(-1, 4) for each in corners)
    return {"a": a, "b": b}


@registry.template(
    cpu="box_iou.c.j2",
    cuda="box_iou.cu.j2",
    inputs={"a": ("m", 4), "b": ("n", 4)},
    outputs={"iou": ("m", "n")},
    sample=_boxes,
)
def box_iou(a, b):
    """Intersection over union of each pair of (left, top, right, bottom); 0 if they are apart."""
    a = a[:, None]
    sides = np.minimum(a[..., 2:], b[:, 2:]) - np.maximum(a[..., :2], b[:, :2])
    shared = np.maximum(sides, 0).prod(-1)
    union = (a[..., 2:] - a[..., :2]).prod(-1) + (b[:, 2:] - b[:, :2]).prod(-1) - shared
    return shared / np.where(shared == 0, 1, union)


@registry.transform(dtypes=["float32", "float64", "float16", "bfloat16"])
def swiglu(gate, x, *, beta=1.0):
    """x gated by a swish."""
    return x * gate / (1 + np.exp(-beta * gate))
