"""Small valid models that use every ONNX operator between them, for the fuzzer to mutate."""

import numpy as np
from onnx.helper import make_empty_tensor_value_info, make_graph, make_node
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
    """These run on the built-in kernels."""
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


def _each(kinds, *operands):
    return [(kind, *operands) for kind in kinds.split()]


def formula_seed_models():
    """These need a compiler. They are by name."""
    real, whole, truth = (("Cast", {"to": code}) for code in (1, 6, 9))
    branch = make_graph(
        [make_node("Neg", ["x"], ["z"])], "", [], [make_empty_tensor_value_info("z")]
    )
    comparisons = "Equal Greater GreaterOrEqual Less LessOrEqual"
    reductions = "L1 L2 LogSum LogSumExp Min Prod SumSquare".split()
    pool = {"kernel_shape": [2, 2], "strides": [2, 2]}
    return {
        "math": _chain(
            *_each("Sin Asin Cos Acos Tan Atan Sinh Asinh Cosh Acosh Softsign Atanh Expm1 Log1p"),
            *_each("Elu Selu Celu Softplus Reciprocal Swish ThresholdedRelu Shrink"),
            *_each("SwiGLU GeGLU Mean", "x"),
            *_each("Ceil Floor Round Sign"),
        ),
        "logic": _chain(
            *(step for each in _each(comparisons, "x") for step in (each, real)),
            *(("IsNaN",), real, ("IsInf", {"detect_negative": 0}), ("Not",)),
            *_each("And Or Xor", "v0"),
            ("Where", "x", (7,)),
            *(whole, ("BitwiseNot",), *_each("BitwiseAnd BitwiseOr BitwiseXor Mod", np.int32(5))),
            *(("Cast", {"to": 2}), ("BitShift", np.uint8(1), {"direction": "LEFT"})),
            ("CastLike", "x"),
        ),
        "reductions": _chain(
            *((f"Reduce{kind}", [k % 4]) for k, kind in enumerate(reductions)),
            *(("Add", "x"), ("CumSum", 1, {"reverse": 1}), ("CumProd", -1, {"exclusive": 1})),
            *(("LogSoftmax", {"axis": 1}), ("Hardmax",), ("ArgMax", {"axis": 1}), ("ArgMin",)),
            opset=26,
        ),
        "norms": _chain(
            *(("LayerNormalization", (6, 7), (7,), {"axis": 2}), ("RMSNormalization", (7,))),
            ("GroupNormalization", (8,), (8,), {"num_groups": 2}),
            ("InstanceNormalization", (8,), (8,)),
            *(("LpNormalization", {"axis": 1}), ("MeanVarianceNormalization", {"axes": [2, 3]})),
            *(("LpPool", pool), ("GlobalLpPool", {"p": 3})),
            opset=23,
        ),
        "attention": _chain(
            ("RotaryEmbedding", (9, 2), (9, 2), [[3, 1, 0, 8, 2, 2]], {"rotary_embedding_dim": 4}),
            ("TensorScatter", (1, 8, 2, 7), [3]),
            ("Attention", (1, 2, 5, 7), (1, 2, 5, 3), (6, 5), {"is_causal": 1, "softcap": 2.0}),
            ("Einsum", (3, 8), {"equation": "bhqd,dh->bq"}),
            opset=24,
        ),
        "recurrent": _chain(
            (
                "LSTM",
                (2, 8, 3),
                (2, 8, 2),
                (2, 16),
                np.int32([4, 2]),
                {"direction": "bidirectional"},
            ),
            *(("Reshape", [4, 2, 4]), ("GRU", (1, 9, 4), (1, 9, 3), {"hidden_size": 3})),
            *(("Squeeze", [1]), ("RNN", (1, 2, 3), (1, 2, 2), {"clip": 1.0})),
            shape=(4, 2, 3),
        ),
        "lookups": _chain(
            *(("GatherElements", [[1, 0, -1]]), ("Tile", [3, 2]), ("Trilu", 1, {"upper": 0})),
            ("ScatterElements", [[2, 0]], (1, 2), {"axis": 1, "reduction": "add"}),
            *(("ScatterND", [[1], [0]], (2, 6)), ("ReverseSequence", [1, 2, 3, 3, 2, 1])),
            *(("TopK", [2], {"others": ["at"]}), ("EyeLike", {"k": 1}), ("GatherND", [[0, 1]])),
            *(whole, ("OneHot", 4, [0.0, 1.0]), ("Expand", [1, 4, 2, 1])),
            *(("DepthToSpace", {"blocksize": 2}), ("SpaceToDepth", {"blocksize": 4})),
            shape=(2, 3),
        ),
        "control": _chain(
            *(("Size",), ("Range", 3, -50), ("Gather", [0]), truth),
            ("If", {"then_branch": branch, "else_branch": branch}),
            ("Scatter", [[[[0]]]], (1, 1, 1, 1)),
            opset=11,
        ),
        "sequences": _chain(
            *(("SplitToSequence", 3, {"axis": 1}), ("SequenceErase",), ("SequenceInsert", "x", -1)),
            *(("ConcatFromSequence", {"axis": 1}), ("SequenceConstruct", "v3")),
            *(("SequenceLength",), ("SequenceEmpty", {"inputs": []}), ("SequenceInsert", "v3")),
            *(("SequenceInsert", "v3"), ("ConcatFromSequence", {"axis": -1, "new_axis": 1})),
            *(("SplitToSequence", {"axis": 2, "keepdims": 0}), ("SequenceAt", -2)),
        ),
        "sampling": _chain(
            *(("Reshape", [56, 2, 3]), ("Gather", [1]), ("AffineGrid", [1, 8, 5, 4])),
            ("GridSample", {"inputs": ["x", "v2"], "padding_mode": "reflection"}),
        ),
        "unpooling": _chain(
            *(("MaxPool", {"others": ["at"], **pool}), ("MaxUnpool", "at", pool)),
            *(("Reshape", [2, 12, 12]), ("Col2Im", [4, 4], [2, 3], {"pads": [0, 1, 0, 1]})),
            shape=(1, 8, 6, 6),
        ),
        "signals": _chain(
            ("Constant", {"inputs": [], "value": from_array(np.array(10))}),
            *(("HannWindow",), ("BlackmanWindow", {"inputs": ["v0"]})),
            *(("Add", "v1"), ("Constant", {"inputs": [], "value_int": 3})),
            *(("STFT", {"inputs": ["x", "v4", "v3"]}), ("DFT", 5, 1)),
            shape=(2, 40, 1),
        ),
    }
