"""The built-ins that are not plain formulas, against torch's own functions and gradients."""

import pytest

torch = pytest.importorskip("torch")
from torch.nn import functional as F  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from registry.torch import custom_op  # noqa: E402

IMAGE = 2, 4, 7, 6
#: For each op: its tensors' shapes, its other arguments, and torch's own way.
CALLS = {
    "concat": ([(2, 3), (2, 1)], {"axis": -1}, lambda *xs: torch.cat(xs, -1)),
    "split": ([(5, 2)], {"num_or_sections": [2, -1]}, lambda x: x.split([2, 3])[1]),
    "transpose": ([(2, 3, 4)], {"perm": (1, 2, 0)}, lambda x: x.permute(1, 2, 0)),
    "pad": (
        [(2, 5)],
        {"pads": [0, -1, 0, 2], "mode": "reflect"},
        lambda x: F.pad(x[:, 1:], (0, 2), "reflect"),
    ),
    "elementwise_add": ([(2, 3, 4), (3,)], {"axis": 1}, lambda x, y: x + y[:, None]),
    "bb_flip": (
        [(3, 4)],
        {"ltrb": True},
        lambda x: torch.stack([1 - x[:, 2], x[:, 1], 1 - x[:, 0], x[:, 3]], 1),
    ),
    "max_pool2d": (
        [IMAGE],
        {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True},
        lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    ),
    "avg_pool2d": (
        [IMAGE],
        {"kernel_size": (3, 2), "stride": 2, "padding": 1, "ceil_mode": True},
        lambda x: F.avg_pool2d(x, (3, 2), 2, 1, True, False),
    ),
    "resize": (
        [IMAGE],
        {"sizes": (9, 4), "mode": "linear"},
        lambda x: F.interpolate(x, (9, 4), mode="bilinear"),
    ),
    "matmul": (
        [(2, 3, 4), (4, 5), (5,)],
        {"activation": "tanh"},
        lambda a, b, c: (a @ b + c).tanh(),
    ),
    "conv2d": (
        [IMAGE, (6, 2, 3, 2), (6,)],
        {"stride": 2, "padding": 1, "dilation": (1, 2), "groups": 2},
        lambda *given: F.conv2d(*given, 2, 1, (1, 2), 2),
    ),
    "conv2d_transpose": (
        [IMAGE, (4, 3, 3, 2)],
        {"stride": 2, "padding": (1, 0), "output_padding": 1, "groups": 2},
        lambda *given: F.conv_transpose2d(*given, None, 2, (1, 0), 1, 2),
    ),
    "softmax": ([(3, 4)], {"axis": 0}, lambda x: x.softmax(0)),
    "sum": ([(2, 3, 4)], {"axis": (0, 2)}, lambda x: x.sum((0, 2))),
    "max": ([(3, 4)], {"axis": 1, "keepdims": True}, lambda x: x.amax(1, True)),
}


def ours(name, *arrays):
    made = custom_op(name)(*([arrays] if name == "concat" else arrays), **CALLS[name][1])
    return made[1] if name == "split" else made


def arrays_for(name):
    generator = torch.Generator().manual_seed(0)
    made = [torch.randn(each, generator=generator, dtype=torch.float64) for each in CALLS[name][0]]
    if name == "max_pool2d":  # so that some windows have ties
        made = [made[0].round()]
    return [each.requires_grad_() for each in made]


@pytest.mark.slow(but=["concat"])
@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients_are_torch_s(name):
    arrays = arrays_for(name)
    results = ours(name, *arrays), CALLS[name][2](*arrays)
    assert_close(*results)
    assert_close(*(torch.autograd.grad(each, arrays, results[1].cos()) for each in results))
