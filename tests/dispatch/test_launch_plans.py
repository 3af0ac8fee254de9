"""A warm call of a template op replays a recorded plan in C, and gives what planning gives."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.arrays import assert_same, sample
from support.calls import python_calls, warmed
from support.errors import refused
from support.example import declare

import registry
from registry import ops
from registry.dispatch import launch_plans


def planned(op, *args, **kwargs):
    """The result of a call that Python plans on these very arrays."""
    arrays = args[0] if isinstance(args[0], list) else args[:1]
    return registry.lookup(op, dtype=np.result_type(*arrays)).bind(*args, **kwargs)()


def strided(rng, shape, dtype, layout_seed):
    """Fresh values in new memory, whose axes are ordered, stepped and flipped as the seed says."""
    layout = np.random.default_rng(layout_seed)
    order, steps = layout.permutation(len(shape)), layout.choice([1, 1, 2, -1], len(shape))
    whole = rng.standard_normal([shape[k] * abs(steps[k]) for k in order]).astype(dtype)
    return whole.transpose(np.argsort(order))[(*(slice(None, None, each) for each in steps), ...)]


CALLS = {
    "sum": (ops.sum, [(3, 5, 7)], {"axis": (0, 2)}),
    "sum of all": (ops.sum, [(9, 4)], {}),
    "sum of none": (ops.sum, [(0, 4)], {"axis": 0}),
    "mean": (ops.mean, [(2, 3, 4, 5)], {"axis": np.int64(1), "keepdims": True}),
    "softmax": (ops.softmax, [(4, 19)], {"axis": 0}),
    "matmul": (ops.matmul, [(9, 21), (21, 13), (13,)], {"activation": "relu"}),
    "thin matmul": (ops.matmul, [(21,), (2, 21, 5)], {}),
    "empty matmul": (ops.matmul, [(3, 0), (0, 5)], {}),
    "split": (ops.split, [(6, 4)], {"num_or_sections": [1, -1, 2]}),
    "transpose": (ops.transpose, [(2, 3, 4)], {"perm": (2, 0, 1)}),
    "pad": (ops.pad, [(3, 4)], {"pads": [[1, 0], [-1, 2]], "value": -0.0}),
    "reflect": (ops.pad, [(3, 4)], {"pads": 5, "mode": "reflect"}),
    "pool": (ops.max_pool2d, [(2, 3, 7, 6)], {"kernel_size": 3, "padding": 1}),
    "resize": (ops.resize, [(1, 2, 4, 5)], {"scales": 1.5, "mode": "linear"}),
    "conv": (ops.conv2d, [(1, 5, 6, 7), (11, 5, 3, 3), (11,)], {"padding": "same"}),
    "winograd": (ops.conv2d, [(1, 32, 16, 16), (32, 32, 3, 3)], {"padding": 1}),
    "groups": (ops.conv2d, [(1, 24, 5, 5), (24, 12, 1, 1)], {"groups": 2}),
    "depthwise": (ops.conv2d, [(1, 5, 6, 7), (5, 1, 3, 3)], {"groups": 5}),
    "transposed": (ops.conv2d_transpose, [(1, 16, 5, 5), (16, 3, 4, 4), (3,)], {"stride": 2}),
    "boxes": (ops.bb_flip, [(5, 4)], {"vertical": 1}),
}


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("name", CALLS)
def test_a_replay_on_other_arrays_gives_what_planning_gives(prebuilt, monkeypatch, name, dtype):
    monkeypatch.setenv("REGISTRY_NO_COMPILE", "1")
    op, shapes, options = CALLS[name]
    rng = np.random.default_rng(0)
    for layout in range(4):
        draws = [[strided(rng, each, dtype, layout) for each in shapes] for _ in range(2)]
        warmed(op, *draws[0], **options)
        expected = planned(op, *draws[1], **options)
        result, calls = python_calls(lambda: op(*draws[1], **options))  # noqa: B023
        assert (calls, type(result)) == (0, type(expected))
        pairs = zip(result, expected, strict=True) if name == "split" else [(result, expected)]
        for got, wanted in pairs:
            assert (got.strides, got.tobytes()) == (wanted.strides, wanted.tobytes())
        if name != "split":
            out = strided(rng, expected.shape, dtype, layout + 1)
            assert warmed(op, *draws[1], **options, out=out) is out
            assert out.tobytes() == planned(op, *draws[1], **options, out=out).tobytes()


def test_a_plan_recorded_on_one_array_twice_serves_two():
    a, b = sample((6, 6), seed=1), sample((6, 6), seed=2)
    warmed(ops.concat, [a[:, :2], a[:, 1:]], axis=1)
    assert_same(ops.concat([a[:, :2], b[:, 1:]], axis=1), np.hstack([a[:, :2], b[:, 1:]]))


def test_thousands_of_arrays_of_mixed_dtypes():
    parts = [np.full(k % 5, k, "f4" if k % 7 else "f8") for k in range(2000)]
    assert_same(warmed(ops.concat, parts), np.concatenate(parts))


def test_an_output_that_overlaps_or_is_read_only_is_not_replayed():
    x = sample((5, 5))
    out, expected = warmed(ops.transpose, x, out=np.empty_like(x)), x.T.copy()
    assert_same(ops.transpose(x, out=x), expected)
    out.flags.writeable = False
    refused(ValueError, "read-only", ops.transpose, x, out=out)


def test_arguments_that_planning_reads_are_read_at_each_call():
    x, pads = sample((3,)), np.array([1, 2])
    for k in range(4):
        pads[:], x[:] = (k, 3 - k), k
        assert_same(ops.pad(x, pads), np.pad(x, pads))
        assert_same(ops.sum([x, x], axis=0), x + x)


def test_values_that_compare_equal_are_told_apart():
    x = np.ones((1, 2), "f4")
    warmed(ops.pad, x, 1, value=0.0), warmed(ops.sum, x, 1)
    assert np.signbit(ops.pad(x, 1, value=-0.0)[0, 0])
    refused(TypeError, "int", ops.sum, x, 1.0)


def test_an_activation_named_by_a_string_follows_its_formula():
    a, scale = np.ones((4, 4), "f4"), 1.0
    registry.transform(lambda x: x * scale, name="replayed_activation")
    for scale in 1.0, 1.0, 1.0, 2.0:
        assert_same(ops.matmul(a, a, activation="replayed_activation"), a * 4 * scale)


def test_a_users_scalars_change_without_a_new_plan(tmp_path):
    def stepped(x, *, by=1.0, count: int = 0, flip=False):
        return (-x if flip else x) * by + count

    body = "args->y[0] = (args->flip ? -1 : 1) * args->x[0] * args->by + args->count;"
    op, x = declare(tmp_path, body, stepped), np.float32([2])
    warmed(op, x, by=0.5, count=1, flip=True)
    for by, count in (3.0, -7), (2, np.int32(5)), (np.float32(0.25), 2**40):
        result, calls = python_calls(lambda: op(x, by=by, count=count, flip=True))  # noqa: B023
        assert (calls, result) == (0, np.float32(count - 2.0 * float(by)))
    refused(TypeError, "one int", op, x, by=1.0, count=1.5, flip=True)


def test_threads_share_a_plan_but_not_its_temporaries():
    images = [sample((1, 3, 40, 40), seed=k) for k in range(4)]
    expected = [warmed(ops.avg_pool2d, each, 3) for each in images]
    with ThreadPoolExecutor(4) as pool:
        for k, result in enumerate(pool.map(lambda x: ops.avg_pool2d(x, 3), images * 100)):
            assert_same(result, expected[k % 4])


def test_plans_hold_no_arrays_and_are_limited(monkeypatch):
    monkeypatch.setattr(launch_plans, "_MOST_PLANS", 3)
    arrays = [np.ones((1, 1, 1, 1, 1, n)) for n in range(2, 7)]
    for x in arrays:
        warmed(ops.max, x)
    assert [python_calls(lambda: ops.max(x))[1] > 0 for x in arrays[::-4]] == [False, True]  # noqa: B023
    watched = weakref.ref(x)
    del x, arrays
    gc.collect()
    assert watched() is None


def test_plain_tensors_use_the_plans_too():
    x = registry.asarray(sample((3, 4)))
    results = [ops.concat([x, x]) for _ in range(3)]
    assert_same(results[-1].numpy(), np.concatenate([x.numpy()] * 2))
    parts = [np.ones((3, 4), "f4")] * 2
    assert python_calls(lambda: ops.concat(parts))[1] == 0
