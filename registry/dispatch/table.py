"""The table of ops, by name."""

from functools import partial

from registry.core import forks
from registry.core.errors import MissError, SignatureError
from registry.dispatch.op import Op, Transform, definition_of, dispatcher_of

_ops: dict[str, Op] = {}


def register(op: Op) -> None:
    """Add an op. A user's replaces an earlier one of its name, which keeps the formula it had."""
    earlier = _ops.get(op.name)
    if earlier and definition_of(earlier).builtin:
        raise SignatureError(f"{op.name} is already a built-in op; choose another name")
    if earlier:
        dispatcher_of(earlier).keep_names()
    _ops[op.name] = op
    adopt(op)


def adopt(op: Op) -> None:
    """Let an op find its kernel packs. An unpickled one must not displace a namesake here."""
    if not definition_of(op).builtin:
        with forks.postponed():
            from registry.store import packs

        _ops.setdefault(op.name, op)
        packs.watch(op.name, home_of(op))


def home_of(op: Op) -> str:
    """The name of the module that declared an op."""
    return origin_of(getattr(op, "__wrapped__", op))[0]


def origin_of(function: object) -> tuple[str, str]:
    """The module and name of a function, or of the one inside a partial."""
    while isinstance(function, partial):
        function = function.func
    module = getattr(function, "__module__", None) or "__main__"
    return module, getattr(function, "__name__", type(function).__name__)


def builtins() -> dict[str, Op]:
    return {name: op for name, op in sorted(_ops.items()) if definition_of(op).builtin}


def all_ops() -> list[Op]:
    return [op for _, op in sorted(_ops.items())]


def find(op: Op | str) -> Op:
    """The op of this name, or else the only one whose name ends that way."""
    if isinstance(op, Op):
        return op
    if not isinstance(op, str):
        raise SignatureError(f"expected an op or its name, not {op!r}; see registry.transform")
    if op in _ops:
        return _ops[op]
    names = sorted(_ops)
    matches = [name for name in names if name.endswith(f".{op}")]
    if len(matches) == 1:
        return _ops[matches[0]]
    if matches:
        raise MissError(f"the op name {op!r} is ambiguous; use one of {', '.join(matches)}")
    if op.endswith(".grad") and isinstance(forward := find(op.removesuffix(".grad")), Transform):
        return forward.grad
    import difflib

    close = difflib.get_close_matches(op, {name.rpartition(".")[2] for name in names})
    hint = (
        f"did you mean {' or '.join(close)}?" if close else f"the ops are {', '.join(builtins())}."
    )
    raise MissError(
        f"there is no op {op!r}; {hint} Your own ops exist once their module is imported"
    )
