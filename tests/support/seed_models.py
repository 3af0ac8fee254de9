"""Small valid models that use every ONNX operator between them, for the fuzzer to mutate."""

import numpy as np
from onnx.helper import make_node
from onnx.numpy_helper import from_array

from support.arrays import sample
from support.graphs import model

IMAGE = (1, 8, 6, 7)


def _chain(*steps, shape=IMAGE, opset=20):
    """Each step is an operator, its inputs after the last result, and perhaps its attributes.

    An input is a value's name, a list of numbers, or the shape of some weights as a tuple.
    """
    nodes, constants, last = [], {}, "x"
    for k, (kind, *rest) in enumerate(steps):
        attributes, inputs = dict(rest.pop()) if rest and type(rest[-1]) is dict else {}, [last]
        for each in rest:
            inputs.append(each if isinstance(each, str) else f"c{len(constants)}")
            if isinstance(each, tuple):
                constants[inputs[-1]] = abs(sample(each, seed=k)) / 9 + np.float32(0.1)
            elif not isinstance(each, str):
                array = np.asarray(each)
                constants[inputs[-1]] = array.astype("f4") if array.dtype.kind == "f" else array
        last = f"v{k}"
        outputs = [last, *attributes.pop("others", [])]
        nodes.append(make_node(kind, attributes.pop("inputs", inputs), outputs, **attributes))
    return model(nodes, {"x": shape}, [last], constants, opset)


def seed_models():
    window = {"strides": [1, 2], "pads": [1, 1, 1, 1], "dilations": [1, 1]}
    pool = {"kernel_shape": [2, 3], "ceil_mode": 1, **window}
    unary = "Abs Sqrt Log Neg Exp Erf Tanh Mish HardSwish Sigmoid Identity Dropout".split()
    return [
        _chain(
            ("Conv", (16, 8, 3, 3), (16,), {"group": 1, **window}),
            ("BatchNormalization", *[(16,)] * 4, {"epsilon": 1e-3}),
            ("Relu",),
            ("GlobalAveragePool",),
            ("Flatten", {"axis": 1}),
            ("Gemm", (5, 16), (5,), {"transB": 1, "alpha": 0.5}),
            ("Softmax", {"axis": 1}),
        ),
        _chain(
            ("Conv", (8, 8, 3, 3), {"auto_pad": "SAME_UPPER"}), ("Add", "x"), ("Clip", 0.0, 6.0)
        ),
        _chain(("Conv", (8, 1, 3, 3), {"group": 8, **window}), ("PRelu", (8, 1, 1))),
        _chain(("Conv", (6, 4, 1, 1), {"group": 2, **window}), ("LeakyRelu", {"alpha": 0.1})),
        _chain(("Conv", (4, 8, 2), {"strides": [2], "pads": [0, 1]}), shape=(2, 8, 9)),
        _chain(("ConvTranspose", (8, 4, 3, 3), (4,), {"output_padding": [0, 1], **window})),
        _chain(("ConvTranspose", (8, 2, 2, 2), {"output_shape": [12, 14], "strides": [2, 2]})),
        _chain(("MaxPool", pool), ("GlobalMaxPool",)),
        _chain(("AveragePool", {"count_include_pad": 1, **pool})),
        _chain(("MaxPool", {"kernel_shape": [2] * 3, "auto_pad": "SAME_LOWER"}), shape=(*IMAGE, 3)),
        _chain(("LRN", {"size": 3, "beta": 0.5}), ("HardSigmoid", {"alpha": 0.3})),
        _chain(
            ("Conv", (16, 8, 1, 1)),
            ("Split", [8, 8], {"axis": 1, "others": ["half"]}),
            ("Concat", "x", "half", {"axis": 1}),
            ("Reshape", [1, 2, 12, 6, 7]),
            ("Transpose", {"perm": [0, 2, 1, 3, 4]}),
            ("Reshape", [0, -1, 6, 7]),
            ("Conv", (8, 24, 1, 1)),
        ),
        _chain(("Split", {"axis": 3, "num_outputs": 2, "others": ["rest"]})),
        _chain(("Pad", [0, 1, 2, -1, 0, 0, 3, 1], 2.0, {"mode": "constant"})),
        _chain(("Conv", (8, 8, 1, 1)), ("Pad", [2, 1, 0, 9], "", [2, -1], {"mode": "reflect"})),
        _chain(("Slice", [1, -1], [5, -9], [1, 3], [2, -2]), ("Gather", [[1, 0, -1]], {"axis": 2})),
        _chain(("Resize", "", [1.0, 1.0, 2.0, 1.5], {"mode": "linear"})),
        _chain(("Conv", (8, 8, 1, 1)), ("Resize", "", "", [9, 4], {"axes": [2, 3]})),
        _chain(("ReduceSum", [0, 2], {"keepdims": 0}), ("Unsqueeze", [0, -1]), ("Squeeze", [0])),
        _chain(("Conv", (8, 8, 1, 1)), ("ReduceMean", [3]), ("ReduceMax", [-2], {"keepdims": 1})),
        _chain(("MatMul", (7, 5)), ("Gelu", {"approximate": "tanh"}), ("MatMul", (8, 5, 2))),
        _chain(*((each,) for each in unary)),
        _chain(("Sub", (7,)), ("Mul", "x"), ("Div", (6, 1)), ("Pow", 2.0), ("Sum", "x", "v0")),
        _chain(("Cast", {"to": 6}), ("Div", np.int32([-2])), ("Max", "v0"), ("Min", np.int32(3))),
        _chain(
            ("Shape", {"start": 2}),
            ("ConstantOfShape", {"value": from_array(np.float32([2]))}),
            ("Constant", {"inputs": [], "value_ints": [6, 1, 7]}),
            ("Reshape", {"inputs": ["v1", "v2"]}),
            ("Constant", {"inputs": [], "value": from_array(sample((6, 7)))}),
            ("Add", "v3"),
        ),
        _chain(
            ("Slice", {"starts": [1], "ends": [-1], "axes": [1]}),
            ("Pad", {"pads": [0, 0, 1, 1] * 2, "value": 9.0}),
            ("Clip", {"min": -1.0}),
            ("Unsqueeze", {"axes": [0]}),
            ("Softmax", {"axis": 2}),
            opset=9,
        ),
        _chain(("Upsample", [1.0, 1.0, 2.0, 1.5], {"mode": "nearest"}), opset=9),
    ]
