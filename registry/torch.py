"""Ops as `torch.library` custom ops, which autograd and `torch.compile` can see through.

A torch op is named by a digest of its formula and outer values, and never computes anything else.
Once those values have changed, calls go to a second op, which takes a key to a snapshot of them.
"""

import inspect
import uuid
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from numbers import Real
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch._C import _len_torch_dispatch_stack
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import _disable_current_modes

from registry.backends.interface import HOST
from registry.core import forks
from registry.core.cached import cached_property
from registry.core.dtypes import CODES, numpy_type
from registry.core.errors import DTypeError, MissError, SignatureError
from registry.dispatch import table
from registry.dispatch.identity import deferred_digest, usual_trace
from registry.dispatch.op import Op, Transform, definition_of, dispatcher_of, gradient_of, traits_of
from registry.formula.expression import digest, identifier

__all__ = ["custom_op"]

_exported: dict[Op, Any] = {}
_defined: dict[str, "_Export"] = {}
_exporting = forks.lock()
#: By digest, the snapshots that programs were captured with. torch does not say when one is gone.
_kept: dict[str, "_Snapshot"] = {}
#: By token, the snapshots that an eager call or its backward pass still holds.
_in_use: "weakref.WeakValueDictionary[str, _Snapshot]" = weakref.WeakValueDictionary()


def custom_op(op: Op | str) -> Any:
    """A transform, or prelu, as a differentiable torch op with the same parameters."""
    op = table.find(op)
    if not (isinstance(op, Transform) or traits_of(op).gradient):
        raise SignatureError(
            f"{op.name} has no gradient; only a transform or prelu can be exported"
        )
    with _exporting, _outside_capture():
        if op not in _exported:
            first = _Snapshot(dispatcher_of(op).frozen())
            fixed = _export(first, takes_key=False).forward
            _exported[op] = fixed if first.op is op else _Follower(op, first, fixed)
        return _exported[op]


def _outside_capture() -> Any:
    """A context in which an outer tensor has its real values, though torch may be faking them."""
    is_capturing = _len_torch_dispatch_stack() or get_proxy_mode() is not None
    return _disable_current_modes() if is_capturing else nullcontext()


def _export(snapshot: "_Snapshot", takes_key: bool) -> "_Export":
    """Equal formulas share one, since defining a name again would break what was captured."""
    label = identifier(snapshot.op.name.rpartition(".")[2])  # a script may be imported as well
    forward, backward = _schemas(snapshot, takes_key)
    name = f"{label}_{digest(forward, '' if takes_key else snapshot.digest)}"
    if name not in _defined:
        _defined[name] = _Export(name, forward, backward, snapshot)
    return _defined[name]


class _Snapshot:
    """An op whose outer values will not change."""

    def __init__(self, op: Op) -> None:
        self.op, self.result_types = op, cache(self._result_types)
        self._digest, self._token = deferred_digest(op), uuid.uuid4().hex
        _in_use[self._token] = self

    @cached_property
    def digest(self) -> str:
        with _outside_capture():
            return self._digest()

    @cached_property
    def grad(self) -> Op:
        with _outside_capture():
            return gradient_of(self.op)

    @property
    def result_count(self) -> int:
        return len(traits_of(self.grad).arrays) - len(traits_of(self.op).arrays)

    def key(self, args: Sequence[Any]) -> str:
        """What a call with these arguments names it by. If torch records the call, it is kept."""
        is_symbolic = any(isinstance(each, torch.fx.Proxy) for each in args)
        if is_symbolic or torch.jit.is_tracing() or get_proxy_mode() is not None:
            _kept.setdefault(self.digest, self)
            return self.digest
        return self._token

    def _result_types(self, dtypes: Any, options: Any) -> list[Any] | None:
        """With the shape of any outer array that the formula reads. None for an array formula."""
        phantoms = tuple(np.zeros((), _numpy_type(each)) for each in dtypes)
        scalars = {name: value if kind in (bool, str) else kind(1) for name, kind, value in options}
        with _outside_capture():
            if dispatcher_of(self.op).runner(HOST.place).needs_shapes(phantoms, scalars):
                return None
        return self._inferred(phantoms, scalars)

    def shaped_types(self, tensors: Sequence[torch.Tensor], scalars: dict[str, Any]) -> list[Any]:
        """The shapes and dtypes of an array formula's results. It fixes any symbolic size."""
        phantoms = tuple(
            np.broadcast_to(np.zeros((), _numpy_type(x.dtype)), tuple(map(int, x.shape)))
            for x in tensors
        )
        numbers = {torch.SymInt: int, torch.SymFloat: float}
        own = {k: numbers[type(v)](v) if type(v) in numbers else v for k, v in scalars.items()}
        return self._inferred(phantoms, own)

    def _inferred(self, phantoms: tuple[Any, ...], scalars: dict[str, Any]) -> list[Any]:
        with _outside_capture():
            inferred = dispatcher_of(self.op).runner(HOST.place).infer(phantoms, scalars).types
        return [(shape, getattr(torch, dtype.name)) for shape, dtype in inferred]


class _Follower(torch.library.CustomOpDef):  # type: ignore[misc]
    """A torch op whose calls take the outer values as they are at the time.

    In all else it is the op for the first values, with which it shares its attributes.
    """

    __slots__ = ("_first", "_first_digest", "_guarded", "_keyed", "_latest", "_op")

    def __init__(self, op: Op, first: _Snapshot, fixed: Any) -> None:
        self.__dict__ = vars(fixed)  # type: ignore[misc]
        self._op, self._first, self._first_digest, self._latest = op, first, first.digest, first
        export = _export(first, takes_key=True)
        export.followers.append(self)
        self._keyed = export.forward
        # Dynamo would trace into a property, but it reads a module's attribute and guards on it.
        self._guarded = ModuleType("outer_values")
        vars(self._guarded)["__getattr__"] = self._read_for_dynamo

    def snapshot(self) -> _Snapshot:
        with _outside_capture():
            latest, frozen = self._latest, dispatcher_of(self._op).frozen()
        if frozen is not latest.op:
            latest = self._latest = _Snapshot(frozen)
        return latest

    def _read_for_dynamo(self, name: str) -> str:
        if name != "digest":
            raise AttributeError(name)
        return self.snapshot().digest

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            key = self._guarded.digest
            is_first = key == self._first_digest
        else:
            snapshot = self.snapshot()
            key = snapshot.key((*args, *kwargs.values()))
            is_first = snapshot is self._first or key == self._first_digest
            self._advance_generators()
        if is_first:
            return self._opoverload(*args, **kwargs)
        return self._keyed(*args, **kwargs, _values=key)

    def _advance_generators(self) -> None:
        """Trace a volatile formula itself, since a snapshot advances only a copy of a generator."""
        definition: Any = definition_of(self._op)
        if definition.formula.closure.volatile:
            with _outside_capture():
                usual_trace(definition)


def _schemas(snapshot: _Snapshot, takes_key: bool) -> tuple[str, str]:
    """Those of the op and of its gradient."""
    arrays, results = traits_of(snapshot.op).arrays, snapshot.result_count
    scalars = definition_of(snapshot.op).parameters[len(arrays) :]
    words = [*map(_declared, scalars), *["str _values"] * takes_key]
    star = ["*"] * (takes_key or any(each.kind == each.KEYWORD_ONLY for each in scalars))
    returns = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
    return (
        f"({', '.join([*(f'Tensor {each}' for each in arrays), *star, *words])}) -> {returns}",
        f"({', '.join(['Tensor[] _arrays', *['*'] * bool(words), *words])}) -> Tensor[]",
    )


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

    def __init__(self, name: str, forward: str, backward: str, first: _Snapshot) -> None:
        self._name, self._first = first.op.name, first
        self._count, self._results = len(traits_of(first.op).arrays), first.result_count
        self._scalars = definition_of(first.op).parameters[self._count :]
        self._is_formula = isinstance(first.op, Transform)
        #: The ops whose present values a key may name.
        self.followers: list[_Follower] = []
        self.forward = _define(name, forward, self._forward, self._outputs)
        self._backward_op = _define(f"{name}_grad", backward, self._backward, self._gradients)
        self.forward.register_autograd(self._differentiate, setup_context=self._remember)

    def _snapshot(self, key: str | None) -> _Snapshot:
        if key is None:
            return self._first
        if found := _in_use.get(key) or _kept.get(key):
            return found
        for each in self.followers:  # Dynamo is capturing the call, or it was saved elsewhere
            if (present := each.snapshot()).digest == key:
                return _kept.setdefault(key, present)
        raise MissError(
            f"this program was captured when {self._name} had another formula or other outer "
            "values; restore them, or capture the program again"
        )

    def _split(self, args: Sequence[Any], kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
        given = dict(zip((each.name for each in self._scalars), args[self._count :], strict=False))
        scalars = {name: each for name, each in (given | kwargs).items() if each is not None}
        return list(args[: self._count]), scalars

    def _outputs(self, *args: Any, _values: str | None = None, **kwargs: Any) -> Any:
        return self._allocate(self._snapshot(_values), *self._split(args, kwargs))

    def _allocate(self, snapshot: _Snapshot, tensors: list[Any], scalars: dict[str, Any]) -> Any:
        first, dtypes = tensors[0], tuple(each.dtype for each in tensors)
        if not self._is_formula:
            return torch.empty_like(first, dtype=torch.promote_types(*dtypes))
        options: Any = tuple(
            (name, type(each), each)
            if isinstance(each, bool | str)
            else (name, int if isinstance(each, int | torch.SymInt) else float, None)
            for name, each in scalars.items()
        )
        types = snapshot.result_types(dtypes, options)
        is_elementwise = types is not None
        types = types or snapshot.shaped_types(tensors, scalars)
        if len(types) != self._results:
            raise SignatureError(
                f"{self._name} now has {len(types)} results, but was exported with "
                f"{self._results}; make a transform for each case"
            )
        if not is_elementwise:
            made = [first.new_empty(shape, dtype=dtype) for shape, dtype in types]
            return made[0] if len(made) == 1 else tuple(made)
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

    def _forward(self, *args: Any, _values: str | None = None, **kwargs: Any) -> Any:
        snapshot, (tensors, scalars) = self._snapshot(_values), self._split(args, kwargs)
        made = self._allocate(snapshot, tensors, scalars)
        _run(snapshot.op, tensors, scalars, made if isinstance(made, tuple) else [made])
        return made

    def _gradients(self, _arrays: list[torch.Tensor], **scalars: Any) -> list[torch.Tensor]:
        """Allocate an empty gradient for each float input."""
        inputs = _arrays[: self._count]
        if not self._is_formula:
            return [torch.empty_like(each, dtype=_arrays[-1].dtype) for each in inputs]
        return [torch.empty_like(each) for each in inputs if each.is_floating_point()]

    def _backward(self, _arrays: list[torch.Tensor], **scalars: Any) -> list[torch.Tensor]:
        made, grad = self._gradients(_arrays), self._snapshot(scalars.pop("_values", None)).grad
        _run(grad, _arrays, self._split((), scalars)[1], self._placed(_arrays, made))
        return made

    def _placed(self, arrays: Sequence[torch.Tensor], gradients: list[torch.Tensor]) -> list[Any]:
        rest, every = iter(gradients), len(gradients) == self._count
        inputs = arrays[: self._count]
        return [next(rest) if every or each.is_floating_point() else None for each in inputs]

    def _remember(
        self, ctx: Any, inputs: Any, output: Any, keyword_only_inputs: Any = None
    ) -> None:
        tensors, ctx.scalars = self._split(inputs, keyword_only_inputs or {})
        ctx.snapshot = self._snapshot(ctx.scalars.get("_values"))
        ctx.save_for_backward(*tensors)

    def _differentiate(self, ctx: Any, *douts: torch.Tensor) -> tuple[Any, ...]:
        arrays, scalars = [*ctx.saved_tensors, *douts], ctx.scalars
        if "_values" in scalars and not torch.compiler.is_dynamo_compiling():
            scalars = {**scalars, "_values": ctx.snapshot.key(arrays)}
        gradients = self._placed(arrays, self._backward_op(arrays, **scalars))
        return (*gradients, *[None] * (len(ctx.needs_input_grad) - self._count))


def _define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    made = torch.library.custom_op(f"registry::op_{name}", real, mutates_args=(), schema=schema)
    made.register_fake(fake)
    return made
