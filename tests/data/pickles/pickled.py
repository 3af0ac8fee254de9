"""What the pickles beside this file hold. Release 0.1.0 wrote them; never write them again.

It ran `python -c "import pickled; pickled.write()"`. Functions are pickled by reference, since
their code differs among Python versions. Only `formula` holds code, which is that release's own.
"""

import pickle
from pathlib import Path

import numpy as np

import registry


@registry.transform
def imported(x):
    return 2 * x + 1


def gated(x, y, *, beta=1.0):
    return y * np.tanh(beta * x)


def shifted(x, *, by=2.0):
    return by * np.concatenate([x, x], -1) + 1


def twice(n):
    return 2 * n


def network(x):
    """What the graph computes."""
    left, right = np.split(shifted(x), 2, 1)
    return np.maximum((2 * left + 1) * right + np.float32([1, 2, 3]), 0).reshape(-1)


def write():
    import onnx.parser

    import registry.onnx

    formula = registry.transform(gated, dtypes=["float32"])
    shapes = {"inputs": {"x": (..., "n")}, "outputs": {"y": (..., twice)}}
    template = registry.template(cpu="shifted.c.j2", dtypes=["float32"], **shapes)(shifted)
    g = registry.Graph()
    parts = g.call("split", g.call(template, g.input("x", (None, 3))), 2, axis=1)
    total = g.call(
        "add", g.call("multiply", g.call(imported, parts[0]), parts[1]), np.float32([1, 2, 3])
    )
    g.output("y", g.reshape(g.call("relu", total), (-1,)))
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 20]>
        model (float[2, 3] x) => (float[2, 3] y) <float[3] w = {1, 2, 3}> {
            z = Mul(x, w)
            y = LeakyRelu<alpha = 0.5>(z)
        }""")
    objects = {
        "builtin": registry.ops.softmax,
        "imported": imported,
        "formula": formula,
        "gradient": imported.grad,
        "template": template,
        "kernel": registry.lookup(imported),
        "graph": g,
        "plan": registry.compile(g),
        "onnx_plan": registry.compile(registry.onnx.load(model)),
    }
    for name, each in objects.items():
        Path(__file__).with_name(f"{name}.pickle").write_bytes(pickle.dumps(each, protocol=4))
