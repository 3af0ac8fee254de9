"""ONNX's standard interface for a runtime."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx.backend import base

from registry.backends.interface import backend_for
from registry.core.errors import ArgumentError, UnsupportedError
from registry.core.keys import Place
from registry.graph.plan import Plan, compile
from registry.graph.source import source_of
from registry.onnx.model import load
from registry.tensor import intake


class _Prepared(base.BackendRep):
    def __init__(self, plan: Plan, names: list[str], outputs: list[str]) -> None:
        self._plan, self._names, self._outputs = plan, names, outputs

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(given) != len(self._names):
                raise ArgumentError(
                    f"there are {len(given)} inputs, but the model takes {self._names}"
                )
            inputs = dict(zip(self._names, given, strict=True))
        results = self._plan.run(inputs)
        outputs: Any = base.namedtupledict("Outputs", self._outputs)
        return outputs(*map(results.get, self._outputs))  # type: ignore[no-any-return]


class Backend(base.Backend):
    """Runs models on the device "CPU", or "CUDA" if there is a GPU."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return any(device == each.upper() and backend_for(each).is_present() for each in Place)

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            load(model)
        except UnsupportedError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> _Prepared:
        graph = load(model)
        plan = compile(graph, device.lower(), kwargs.get("passes"))
        return _Prepared(
            plan, list(source_of(graph).inputs), [each.name for each in model.graph.output]
        )

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        helper = onnx.helper
        named = (
            inputs
            if isinstance(inputs, Mapping)
            else zip(filter(None, node.input), inputs, strict=False)
        )
        arrays = {name: intake.host_array(each, name) for name, each in dict(named).items()}
        declared = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(each.dtype), each.shape
            )
            for name, each in arrays.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(
            helper.make_graph([node], "node", declared, results), opset_imports=[opset]
        )
        return cls.prepare(model, device).run(arrays)
