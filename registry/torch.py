"""Ops as `torch.library` custom ops, which autograd and `torch.compile` can see through."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from numbers import Real
from typing import Any

import numpy as np
import torch

from registry.core import forks
from registry.core.dtypes import CODES, numpy_type
from registry.core.errors import DTypeError, SignatureError
from registry.core.keys import Place
from registry.dispatch import table
from registry.dispatch.op import Op, Transform
from registry.formula.expression import identifier

__all__ = ["custom_op"]

_exported: dict[Op, Any] = {}
_exporting = forks.lock()


def custom_op(op: Op | str) -> Any:
    """A transform, or prelu, as a differentiable torch op with the same parameters."""
    op = table.find(op)
    if not (isinstance(op, Transform) or op is table.find("prelu")):
        raise SignatureError(
            f"{op.name} has no gradient; only a transform or prelu can be exported"
        )
    with _exporting:
        if op not in _exported:
            _exported[op] = _Export(op, f"{identifier(op.name)}_{len(_exported)}").forward
        return _exported[op]


def _declared(parameter: inspect.Parameter) -> str:
    """A scalar or an option, in the language of torch's schemas."""
    name, default = parameter.name, parameter.default
    if default is parameter.empty:
        named = getattr(parameter.annotation, "__name__", parameter.annotation)
        return f"{({'bool': 'bool', 'str': 'str'}).get(named, 'Scalar')} {name}"
    if default is None or isinstance(default, bool):
        return f"{'Scalar?' if default is None else 'bool'} {name}={default}"
    if isinstance(default, str) and default.replace("-", "_").isidentifier():
        return f'str {name}="{default}"'
    if isinstance(default, Real):  # a schema cannot spell infinity, so None stands for the default
        return f"Scalar? {name}=None"
    raise SignatureError(
        f"torch cannot take the default of {parameter}; make it a number or a word"
    )


@cache
def _numpy_type(dtype: torch.dtype) -> Any:
    name = str(dtype).removeprefix("torch.")
    if name not in CODES:
        raise DTypeError(f"a kernel cannot compute in {dtype}; use a real type such as float32")
    return numpy_type(name)


def _shared(tensor: torch.Tensor) -> Any:
    """`numpy` is many times quicker than DLPack, where it works."""
    tensor = tensor.detach()
    return tensor.numpy() if tensor.is_cpu and tensor.dtype != torch.bfloat16 else tensor


def _run(op: Any, tensors: Sequence[torch.Tensor], scalars: dict[str, Any], outs: Any) -> None:
    if tensors[0].is_cuda:
        scalars = {**scalars, "stream": torch.cuda.current_stream(tensors[0].device)}
    out = tuple(None if each is None else _shared(each) for each in outs)
    op(*map(_shared, tensors), **scalars, out=out if len(out) > 1 else out[0])


class _Export:
    """Each op's results are allocated by its fake form, so the two cannot disagree."""

    def __init__(self, op: Op, name: str) -> None:
        self._op, self._types = op, cache(self._result_types)
        self._count = count = len(op._array_names())
        self._grad = op.grad if isinstance(op, Transform) else table.find("prelu_grad")
        self._results = len(self._grad._array_names()) - count
        scalars = self._scalars = op._parameters[count:]
        words = [_declared(each) for each in scalars]
        star = ["*"] * any(each.kind == each.KEYWORD_ONLY for each in scalars)
        arrays = [f"Tensor {each}" for each in op._array_names()]
        returns = "Tensor" if self._results == 1 else f"({', '.join(['Tensor'] * self._results)})"
        schema = f"({', '.join([*arrays, *star, *words])}) -> {returns}"
        self.forward = _define(name, schema, self._forward, self._outputs)
        schema = f"({', '.join(['Tensor[] _arrays', *['*'] * bool(words), *words])}) -> Tensor[]"
        self._backward_op = _define(f"{name}_grad", schema, self._backward, self._gradients)
        self.forward.register_autograd(self._differentiate, setup_context=self._remember)

    def _split(self, args: Sequence[Any], kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
        given = dict(zip((each.name for each in self._scalars), args[self._count :], strict=False))
        scalars = {name: each for name, each in (given | kwargs).items() if each is not None}
        return list(args[: self._count]), scalars

    def _result_types(self, definition: int, dtypes: Any, options: Any) -> list[Any]:
        """With any array that the formula closes over as their shapes."""
        phantoms = tuple(np.zeros((), _numpy_type(each)) for each in dtypes)
        scalars = {name: value if kind in (bool, str) else kind(1) for name, kind, value in options}
        types = self._op._engine(Place.cpu).infer(phantoms, scalars).types
        return [(shape, getattr(torch, dtype.name)) for shape, dtype in types]

    def _outputs(self, *args: Any, **kwargs: Any) -> Any:
        tensors, scalars = self._split(args, kwargs)
        first, dtypes = tensors[0], tuple(each.dtype for each in tensors)
        if not isinstance(self._op, Transform):
            return torch.empty_like(first, dtype=torch.promote_types(*dtypes))
        options: Any = tuple(
            (name, type(each), each)
            if isinstance(each, bool | str)
            else (name, int if isinstance(each, int | torch.SymInt) else float, None)
            for name, each in scalars.items()
        )
        types = self._types(id(self._op._current()), dtypes, options)
        shape = first.shape
        if types[0][0] or any(each.shape != shape for each in tensors):
            shape = torch.broadcast_tensors(*tensors, first.new_empty(types[0][0]))[0].shape
        made = [
            torch.empty_like(first, dtype=dtype)
            if shape == first.shape
            else first.new_empty(shape, dtype=dtype)
            for _, dtype in types
        ]
        return made[0] if len(made) == 1 else tuple(made)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        made = self._outputs(*args, **kwargs)
        _run(self._op, *self._split(args, kwargs), made if isinstance(made, tuple) else [made])
        return made

    def _gradients(self, _arrays: list[torch.Tensor], **scalars: Any) -> list[torch.Tensor]:
        """One for each float input."""
        inputs = _arrays[: self._count]
        if not isinstance(self._op, Transform):
            return [torch.empty_like(each, dtype=_arrays[-1].dtype) for each in inputs]
        return [torch.empty_like(each) for each in inputs if each.is_floating_point()]

    def _backward(self, _arrays: list[torch.Tensor], **scalars: Any) -> list[torch.Tensor]:
        made = self._gradients(_arrays)
        _run(self._grad, _arrays, self._split((), scalars)[1], self._placed(_arrays, made))
        return made

    def _placed(self, arrays: Sequence[torch.Tensor], gradients: list[torch.Tensor]) -> list[Any]:
        rest, every = iter(gradients), len(gradients) == self._count
        inputs = arrays[: self._count]
        return [next(rest) if every or each.is_floating_point() else None for each in inputs]

    def _remember(
        self, ctx: Any, inputs: Any, output: Any, keyword_only_inputs: Any = None
    ) -> None:
        tensors, ctx.scalars = self._split(inputs, keyword_only_inputs or {})
        ctx.save_for_backward(*tensors)

    def _differentiate(self, ctx: Any, *douts: torch.Tensor) -> tuple[Any, ...]:
        arrays = [*ctx.saved_tensors, *douts]
        gradients = self._placed(arrays, self._backward_op(arrays, **ctx.scalars))
        return (*gradients, *[None] * (len(ctx.needs_input_grad) - self._count))


def _define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    made = torch.library.custom_op(f"registry::op_{name}", real, mutates_args=(), schema=schema)
    made.register_fake(fake)
    return made
