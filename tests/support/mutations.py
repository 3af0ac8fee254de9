"""Random changes to an ONNX model. Each takes the model and a `random.Random`."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from registry.onnx.operators import DTYPES, OPERATORS

SMALL = [0, 0, 1, 1, -1, -1, 2, 2, -2, 3, 4, 5, 7, 8, -9, 16, 17, 33, 100]
LARGE = [4097, 2**16, 2**20, 2**24, 2**31 - 1, 2**31, -(2**31), 2**40, 2**62, 2**63 - 1, -(2**63)]
REALS = [0.0, -0.5, 0.3, 1.5, 1e-30, 1e9, 3e38, float("inf"), float("nan")]
WORDS = ["", "SAME_UPPER", "SAME_LOWER", "VALID", "wrap", "edge", "linear", "align_corners"]
NAMES = ['a"b', "*/ int x; /*", "{{ 7 * 7 }}{% if", "a\nb\r", "../../up", "\\", "%s\0", "\x1b[2Jé"]
ATTRIBUTES = "axis axes pads strides dilations group auto_pad keepdims value perm alpha".split()


def _number(rng):
    return rng.choice(SMALL if rng.random() < 0.7 else LARGE)


def _shape(rng, shape):
    sizes, at = list(shape), rng.randint(0, len(shape))
    sizes[at : at + rng.choice([0, 1, 1, 1])] = rng.choice(
        [[], [0], [1], [1], [2], [3], [9], [17], [1] * 29, [1] * 60]
    )
    return sizes[:64]


def _nodes(model, rng):
    return [rng.choice(model.graph.node)] if model.graph.node else []


def _tensors(model, rng):
    held = [each.t for node in model.graph.node for each in node.attribute if each.HasField("t")]
    return [rng.choice(found)] if (found := [*model.graph.initializer, *held]) else []


def change_attribute(model, rng):
    found = [each for node in model.graph.node for each in node.attribute]
    for each in rng.sample(found, min(len(found), 1)):
        if each.ints and rng.random() < 0.85:
            each.ints[rng.randrange(len(each.ints))] = _number(rng)
        elif each.ints:
            each.ints[:] = rng.choice([[], each.ints[1:], [*each.ints, 1], [_number(rng)] * 2])
        else:
            each.i, each.f, each.s = _number(rng), rng.choice(REALS), rng.choice(WORDS).encode()


def add_attribute(model, rng):
    """Often in place of one of another type."""
    values = [_number(rng), rng.choice(REALS), rng.choice(WORDS + NAMES), [_number(rng)] * 2]
    values += [[1.5, 2.0], ["a"], numpy_helper.from_array(np.ones(2)), onnx.GraphProto()]
    for node in _nodes(model, rng):
        name = rng.choice([each.name for each in node.attribute] * 8 + ATTRIBUTES)
        node.attribute.append(helper.make_attribute(name, rng.choice(values)))


def change_constant(model, rng):
    for tensor in _tensors(model, rng):
        try:
            array = numpy_helper.to_array(tensor).copy()
        except (ValueError, TypeError, KeyError):  # an earlier change has broken it
            return
        if array.dtype not in DTYPES.values():
            return
        if (choice := rng.random()) < 0.6 and array.size:
            number = rng.choice(REALS) if array.dtype.kind == "f" else _number(rng)
            array.reshape(-1)[rng.randrange(array.size)] = np.array(number).astype(array.dtype)
        elif choice < 0.9:
            array = np.resize(array, _shape(rng, array.shape))
        else:
            array = array.astype(rng.choice([*DTYPES.values()]))
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def misdescribe_constant(model, rng):
    for tensor in _tensors(model, rng):
        if rng.random() < 0.5:
            tensor.dims[:] = [_number(rng) for _ in range(rng.randrange(4))]
        else:
            tensor.data_type = rng.randrange(30)


def change_input(model, rng):
    for each in rng.sample([*model.graph.input], min(len(model.graph.input), 1)):
        kind = each.type.tensor_type
        sizes, code = [axis.dim_value for axis in kind.shape.dim], kind.elem_type
        if (choice := rng.random()) < 0.2:
            code = rng.choice([*DTYPES])
        elif choice < 0.4 and sizes:
            sizes[rng.randrange(len(sizes))] = rng.choice([_number(rng), None])
        else:
            sizes = _shape(rng, sizes)
        each.CopyFrom(helper.make_tensor_value_info(each.name, code, sizes))


def rewire(model, rng):
    graph = model.graph
    names = [each.name for each in (*graph.input, *graph.initializer)]
    names += [name for node in graph.node for name in node.output]
    for node in _nodes(model, rng):
        ends = node.input if rng.random() < 0.85 else node.output
        own, at = list(ends), rng.randint(0, len(ends))
        own[at : at + rng.randrange(2)] = rng.choice([[], [""], *[[rng.choice(names)]] * 4])
        ends[:] = own


def add_output(model, rng):
    for node in _nodes(model, rng):
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, node.output))


def change_operator(model, rng):
    for node in _nodes(model, rng):
        node.op_type = rng.choice([*OPERATORS])
        del node.attribute[:]


def change_opset(model, rng):
    model.opset_import[0].version = rng.randrange(8, 26)


def rename(model, rng):
    graph, new = model.graph, rng.choice(NAMES)
    for chosen in _nodes(model, rng):
        old, chosen.name = rng.choice([*chosen.input, *chosen.output, ""]), new
        for each in (*graph.input, *graph.output, *graph.initializer):
            each.name = new if each.name == old else each.name
        for ends in [ends for node in graph.node for ends in (node.input, node.output)]:
            ends[:] = [new if name == old else name for name in ends]


_CHANGES = [change_attribute] * 5 + [change_constant] * 4 + [change_input] * 3 + [rewire] * 2
_CHANGES += [add_attribute, misdescribe_constant, add_output, change_operator, change_opset, rename]


def mutated(seed_model, rng):
    """The bytes of a model after one to three changes. One in ten has bytes overwritten instead."""
    if rng.random() < 0.1:
        data = bytearray(seed_model.SerializeToString())
        for _ in range(rng.randint(1, 3)):  # the nodes come first, and the weights after them
            data[int(rng.random() ** 3 * len(data))] = rng.randrange(256)
        return bytes(data)
    model = onnx.ModelProto()
    model.CopyFrom(seed_model)
    with np.errstate(all="ignore"):
        for _ in range(rng.choice([1, 1, 2, 3])):
            rng.choice(_CHANGES)(model, rng)
    return model.SerializeToString()
