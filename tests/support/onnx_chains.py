"""Builds an ONNX model a node at a time, to test the passes on what exporters write."""

import numpy as np
from onnx import helper

import registry
import registry.onnx
from support.graphs import assert_same_values
from support.onnx_nodes import typed_model


class Nodes:
    """Calling it adds a node. An operand is a name, or else a constant."""

    def __init__(self):
        self.nodes, self.constants, self.inputs = [], {}, {}

    def __call__(self, kind, *operands, **attributes):
        names = [each if isinstance(each, str) else self.constant(each) for each in operands]
        self.nodes.append(helper.make_node(kind, names, [f"n{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, value):
        name = f"c{len(self.constants)}"
        self.constants[name] = np.float32(value) if isinstance(value, float) else np.asarray(value)
        return name

    def input(self, array):
        self.inputs[name := f"x{len(self.inputs)}"] = array
        return name

    def graph(self, y, opset=20):
        return registry.onnx.load(
            typed_model(self.nodes, self.inputs, [y], self.constants, opset, is_open=True)
        )

    def check(self, y, place="cpu", opset=20):
        """The plan, after comparing it with the one that has no passes."""
        graph = self.graph(y, opset)
        plan = registry.compile(graph, place)
        expected = registry.compile(graph, passes=[]).run(self.inputs)[y]
        assert_same_values(plan.run(self.inputs)[y], expected)
        return plan
