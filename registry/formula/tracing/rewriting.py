"""Copies of code objects in which every call and subscript goes through a hook.

NumPy tells a tracer only of the calls that it dispatches. It says nothing of `np.asarray(x)`,
`np.float64(x)`, `float(x)` or `table[x]`. The copies see them all, and since nothing is patched,
no other code or thread is affected. This is the only module that knows CPython's instructions.
"""

import sys
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import CodeType
from typing import Any

from bytecode import BinaryOp, Bytecode, Instr

#: From this version on, the slot for a method's `self` is above the callable on the stack.
_SELF_IS_ABOVE = sys.version_info >= (3, 13)
#: How deep in the stack the subscripted object is.
_SUBSCRIPTS = {"BINARY_SUBSCR": 2, "STORE_SUBSCR": 2, "STORE_SLICE": 3}
#: Before 3.13, a comprehension or a decorator is called just after one of these, in another form.
_BEFORE_IMPLICIT_CALLS = ("GET_ITER", "MAKE_FUNCTION", "CALL")


class Hook:
    """A function that rewritten code applies with `@`, which is one instruction in any version."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __matmul__(self, value: Any) -> Any:
        return self._function(value)


def rewritten(code: CodeType, callee: Hook, container: Hook) -> CodeType:
    """Code that calls `callee @ f` in the place of f, and subscripts `container @ a` for a."""
    # Code objects from different files can be equal.
    return _rewritten(code, code.co_filename, callee, container)


@lru_cache(maxsize=4096)
def _rewritten(code: CodeType, _file: str, callee: Hook, container: Hook) -> CodeType:
    if any(type(each) is Hook for each in code.co_consts):
        return code
    listing = Bytecode.from_code(code, conserve_exception_block_stackdepth=True)
    made: list[Any] = []
    for each in listing:
        if not isinstance(each, Instr):
            made.append(each)
            continue
        if isinstance(each.arg, CodeType):
            each.arg = rewritten(each.arg, callee, container)
        if depth := _depth_of_callable(each, made[-1] if made else None):
            at = len(made) - (getattr(made[-1], "name", "") == "KW_NAMES")
            made[at:at] = _hooking(callee, depth, each)
        elif depth := _depth_of_container(each):
            made += _hooking(container, depth, each)
        made += _as_bound_method(each)
    listing[:] = made
    return listing.to_code(stacksize=code.co_stacksize + 2, compute_exception_stack_depths=False)


def _hooking(hook: Hook, depth: int, reader: Instr) -> list[Instr]:
    """Instructions that apply a hook to the value at a depth of the stack."""
    swap: list[Any] = [("SWAP", depth)] * (depth > 1)
    applied = ("LOAD_CONST", hook), ("SWAP", 2), ("BINARY_OP", BinaryOp.MATRIX_MULTIPLY)
    return [Instr(*each, location=reader.location) for each in (*swap, *applied, *swap)]


def _depth_of_callable(own: Any, previous: Any) -> int:
    """How deep in the stack the function that an instruction calls is, or 0 if it calls none."""
    if own.name == "CALL_FUNCTION_EX":
        has_keywords = sys.version_info >= (3, 14) or own.arg & 1
        return 2 + int(has_keywords) + _SELF_IS_ABOVE
    if own.name == "CALL_KW":
        return int(own.arg) + 3
    if own.name != ("PRECALL" if sys.version_info < (3, 12) else "CALL"):
        return 0
    is_implicit = not own.arg and getattr(previous, "name", "") in _BEFORE_IMPLICIT_CALLS
    return 0 if is_implicit and not _SELF_IS_ABOVE else int(own.arg) + 1 + _SELF_IS_ABOVE


def _depth_of_container(own: Any) -> int:
    if own.name == "BINARY_OP" and getattr(own.arg, "name", "") == "SUBSCR":
        return 2
    return _SUBSCRIPTS.get(own.name, 0)


def _as_bound_method(own: Any) -> Iterator[Instr]:
    """The instruction, but with a bound method for one that loads a function and `self` apart."""
    if own.name == "LOAD_METHOD":
        yield Instr("LOAD_ATTR", own.arg, location=own.location)
    elif own.name in ("LOAD_ATTR", "LOAD_SUPER_ATTR") and own.arg[0] is True:
        yield Instr(own.name, (False, *own.arg[1:]), location=own.location)
    else:
        yield own
        return
    yield Instr("PUSH_NULL", location=own.location)
    if not _SELF_IS_ABOVE:
        yield Instr("SWAP", 2, location=own.location)
