"""What .ci/installs runs: a small network against NumPy, and the built-in kernels' manifest.

--compile adds a new formula. --calls adds a million calls of each main kind. They must leave the
counts of the objects that later Pythons make immortal as they were.
"""

import gc
import sys

import numpy as np

import registry
from registry._commands.build import select
from registry.backends import loader

assert "site-packages" in registry.__file__, registry.__file__
rng = np.random.default_rng(0)
x, weight = rng.standard_normal((1, 8, 12, 12), "f4"), rng.standard_normal((16, 8, 3, 3), "f4")
graph = registry.Graph()
features = graph.call("relu", graph.call("conv2d", graph.input("x", x.shape), weight))
graph.output("y", graph.call("mean", features, axis=(2, 3)))
windows = np.lib.stride_tricks.sliding_window_view(x.astype("f8"), (3, 3), (2, 3))
exact = np.maximum(np.einsum("ncyxij,ocij->noyx", windows, weight), 0).mean((2, 3))
np.testing.assert_allclose(registry.compile(graph).run({"x": x})["y"], exact, rtol=1e-4)
assert all(map(loader.is_prebuilt, select())), "another Python reads this build as stale"

if "--calls" in sys.argv:
    row, kernel, small = np.ones(4, "f4"), registry.lookup("add"), registry.Graph()
    small.output("y", small.call("softmax", small.call("relu", small.input("x", row.shape))))
    plan, bound, serve = registry.compile(small), kernel.bind(row, row), kernel._engine.fast
    calls = {
        "served": (10**6, lambda: kernel(row, row)[0] == 2),
        "arranged": (5000, lambda: registry.ops.prelu(row, row[:1])[0] == 1),
        "replayed": (10**6, lambda: registry.ops.sum(row, keepdims=True)[0] == 4),
        "declined": (10**6, lambda: serve((row, [1]), {}) is NotImplemented),
        "declined, then converted": (5000, lambda: registry.ops.add(row, [1])[0] == 2),
        "bound": (10**6, lambda: bound()[0] == 2),
        "graph": (10**6, lambda: plan.run({"x": row})["y"][0] == 0.25),
        "setting": (5000, lambda: registry.set_num_threads(2) is None),
        "DLPack": (5000, lambda: np.from_dlpack(registry.asarray(row))[0] == 1),
    }
    immortal = (None, NotImplemented, Ellipsis, True, False, (), 0, 1, 2)
    for kind, (count, call) in calls.items():
        call(), gc.collect()
        before = np.array([*map(sys.getrefcount, immortal)])
        assert all(call() for _ in range(count)), kind
        gc.collect()
        drift = [*map(sys.getrefcount, immortal)] - before
        assert abs(drift).max() < 1000, (kind, immortal, drift)

if "--compile" in sys.argv:
    swish = registry.transform(lambda x: x / (1 + np.exp(-x)), dtypes=["float32"])
    np.testing.assert_allclose(swish(x), swish.__wrapped__(x), rtol=1e-5)
    registry.check(swish)
print("ran from", registry.lookup("conv2d").library)
