"""Ops as torch's own: for autograd, `torch.func`, `torch.compile` and `torch.export`.

| File | Job |
|---|---|
| `exported.py` | The callable that `custom_op` returns |
| `forms.py` | Splits a call into tensors, numbers and a text for all else |
| `nests.py` | Puts the results in the containers that the formula returns |
| `snapshots.py` | An op with its outer values fixed, and the keys that programs name it by |
| `operators.py` | One form of call, or a derivative or batch of it, and its results' types |
| `launches.py` | Allocates the results in torch, and runs the kernel |
| `eager.py` | The short way for a call, and for its backward pass, past the dispatcher |
| `autograd.py`, `vmap.py`, `in_place.py` | The rules for derivatives, batches and mutated tensors |
| `symbolic.py`, `sharded.py` | The rules for symbolic sizes and for DTensors |
| `supplied.py` | The call of a backward op that the user has supplied |
| `schemas.py`, `library.py` | The ops that torch's dispatcher knows |
"""

from typing import Any

from registry.core import forks
from registry.dispatch import table
from registry.dispatch.op import Op, traits_of
from registry.torch.exported import ExportedOp
from registry.torch.snapshots import outside_capture

__all__ = ["custom_op"]

_exported: dict[tuple[Op, ExportedOp | None], ExportedOp] = {}
_exporting = forks.lock()


def custom_op(op: Op | str, backward: Op | str | None = None) -> Any:
    """Any op as a differentiable torch op with the same parameters.

    `backward` replaces the derived gradient. Like `op.grad`, it takes the arrays, a `dout` for each
    result and the scalars, and returns a gradient for each array.
    """
    op = op.op if isinstance(op, ExportedOp) else table.find(op)
    backward = backward or traits_of(op).gradient
    gradient = None if backward is None else custom_op(backward)
    with _exporting, outside_capture():
        if (op, gradient) not in _exported:
            _exported[op, gradient] = ExportedOp(op, gradient, custom_op)
        return _exported[op, gradient]
