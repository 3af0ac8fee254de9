"""What .ci/installs runs: a small network, and with --compile a new formula, against NumPy."""

import sys

import numpy as np

import registry

assert "site-packages" in registry.__file__, registry.__file__
rng = np.random.default_rng(0)
x, weight = rng.standard_normal((1, 8, 12, 12), "f4"), rng.standard_normal((16, 8, 3, 3), "f4")
graph = registry.Graph()
features = graph.call("relu", graph.call("conv2d", graph.input("x", x.shape), weight))
graph.output("y", graph.call("mean", features, axis=(2, 3)))
windows = np.lib.stride_tricks.sliding_window_view(x.astype("f8"), (3, 3), (2, 3))
exact = np.maximum(np.einsum("ncyxij,ocij->noyx", windows, weight), 0).mean((2, 3))
np.testing.assert_allclose(registry.compile(graph).run({"x": x})["y"], exact, rtol=1e-4)

if "--compile" in sys.argv:
    swish = registry.transform(lambda x: x / (1 + np.exp(-x)), dtypes=["float32"])
    np.testing.assert_allclose(swish(x), swish.__wrapped__(x), rtol=1e-5)
    registry.check(swish)
print("ran from", registry.lookup("conv2d").library)
