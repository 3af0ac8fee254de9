"""A function's bytecode as a graph of a few kinds of step, the same on each version of Python.

Bytecode is read rather than source, because a function from the REPL or from a pickle has none.
"""

import dis
import sys
from collections.abc import Iterable
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

#: Where a step that returns leads.
RETURN = -1
#: Fills the stack entry that a call keeps for `self`.
NULL = object()
_VERSION = sys.version_info[:2]

_IGNORED = """
    NOP RESUME PRECALL EXTENDED_ARG MAKE_CELL COPY_FREE_VARS TO_BOOL NOT_TAKEN KW_NAMES
    JUMP_FORWARD JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT
""".split()
#: The instructions that are one step with a fixed argument.
_FIXED: dict[str, tuple[str, Any]] = {
    "PUSH_NULL": ("constant", NULL),
    "RETURN_GENERATOR": ("constant", None),
    "LOAD_ASSERTION_ERROR": ("constant", AssertionError),
    "POP_TOP": ("pop", None),
    "POP_ITER": ("pop", None),
    "UNARY_NOT": ("unary", "not"),
    "UNARY_NEGATIVE": ("unary", "-"),
    "UNARY_POSITIVE": ("unary", "+"),
    "INTRINSIC_UNARY_POSITIVE": ("unary", "+"),
    "UNARY_INVERT": ("unary", "~"),
    "BINARY_SUBSCR": ("binary", "[]"),
    "LIST_TO_TUPLE": ("as_tuple", None),
    "INTRINSIC_LIST_TO_TUPLE": ("as_tuple", None),
    "GET_ITER": ("iterate", None),
    "RETURN_VALUE": ("return", None),
    "YIELD_VALUE": ("yield", None),
    "FORMAT_SIMPLE": ("format", (format, 1)),
    "FORMAT_WITH_SPEC": ("format", (format, 2)),
}
#: The functions of `!s`, `!r` and `!a` in an f-string, by an instruction's flags.
_CONVERSIONS = {1: str, 2: repr, 3: ascii}
#: The instructions that are one step with their own argument.
_PLAIN = {
    **dict.fromkeys(("LOAD_CONST", "LOAD_SMALL_INT"), "constant"),
    **dict.fromkeys(("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_DEREF"), "load"),
    **dict.fromkeys(("STORE_FAST", "STORE_DEREF"), "store"),
    **dict.fromkeys(("DELETE_FAST", "DELETE_DEREF"), "delete"),
    "LOAD_FAST_AND_CLEAR": "set_aside",
    "COPY": "copy",
    "SWAP": "swap",
    "BUILD_TUPLE": "tuple",
    "BUILD_LIST": "list",
    "BUILD_SET": "set",
    "BUILD_SLICE": "slice",
    "BUILD_STRING": "join",
    "LIST_APPEND": "append",
    "LIST_EXTEND": "extend",
    "UNPACK_SEQUENCE": "unpack",
    "RAISE_VARARGS": "raise",
    "IMPORT_NAME": "import",
    "IMPORT_FROM": "import_from",
}
#: Steps that two expressions may not share, since their operands must be the same on every path.
_OWN = "call call_with_tuple function equip import slice format join binary augmented unary".split()
_ADVICE = {
    ("PUSH_EXC_INFO", "BEFORE_WITH", "LOAD_SPECIAL"): (
        "`try` or `with`",
        "test for the case with `if`",
    ),
    ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"): (
        "assignment to an item",
        "keep each number in a variable, or build a new tuple",
    ),
    ("STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL"): (
        "assignment to an attribute or a global",
        "return the value instead",
    ),
    ("BUILD_MAP", "BUILD_CONST_KEY_MAP", "DICT_MERGE", "MAP_ADD"): (
        "making a dict",
        "define it outside the function",
    ),
    ("UNPACK_EX",): ("a starred target", "take a slice"),
}


class Step(NamedTuple):
    """One operation. A `branch` or `next` goes to the first of `then` if true, or with an item."""

    op: str
    argument: Any
    line: int
    then: tuple[Any, ...] = ()
    #: Tells it from a like step of another expression, but not from the compiler's copies of it.
    source: Any = None


class Flow(NamedTuple):
    """A function's steps. Each comes after all that lead to it, but for the ends of loops."""

    steps: tuple[Step, ...]
    #: The steps of each loop, by its first.
    loops: dict[int, frozenset[int]]
    #: For each step, the variables whose present value may still be read.
    live: tuple[frozenset[str], ...]
    #: The steps from which every path leads to a `raise`.
    doomed: frozenset[int]


def _refusal(name: str) -> tuple[str, Any]:
    what, instead = next(
        (advice for names, advice in _ADVICE.items() if name in names),
        (f"this construct (the instruction {name})", "write it with plain statements"),
    )
    return "refuse", f"{what} cannot be vectorized; {instead}"


def _steps_without_branch(
    each: dis.Instruction, code: CodeType, keywords: Any
) -> list[tuple[str, Any]]:
    """Translate an instruction that does not branch into steps, each an op and its argument."""
    name, value, number = each.opname, each.argval, each.arg or 0
    name = each.argrepr if name == "CALL_INTRINSIC_1" else name.replace("_BORROW", "")
    null = [("constant", NULL)]
    if name in _IGNORED:
        return []
    if name in _FIXED:
        return [_FIXED[name]]
    if name == "LOAD_CLOSURE" or (name == "LOAD_FAST" and value in _cells(code)):
        return [("cell", value)]
    if name in _PLAIN:
        return [(_PLAIN[name], value)]
    match name:
        case "LOAD_FAST_LOAD_FAST" | "STORE_FAST_LOAD_FAST" | "STORE_FAST_STORE_FAST":
            ops = name.lower().split("_")[::2]
            return [
                ("cell" if op == "load" and own in _cells(code) else op, own)
                for op, own in zip(ops, value, strict=True)
            ]
        case "LOAD_GLOBAL":
            return [*null[: number & 1], ("global", value)]
        case "LOAD_METHOD" | "LOAD_ATTR":
            is_method = name == "LOAD_METHOD" or (_VERSION >= (3, 12) and number & 1)
            return [("attribute", value), *null[: bool(is_method)]]
        case "LOAD_COMMON_CONSTANT":  # any but the errors only guards a shortcut, which we decline
            return [("constant", {0: AssertionError, 1: NotImplementedError}.get(number, NULL))]
        case "RETURN_CONST":
            return [("constant", value), ("return", None)]
        case "BINARY_OP":
            return [("augmented" if "=" in each.argrepr else "binary", each.argrepr.rstrip("="))]
        case "COMPARE_OP":
            return [("binary", value)]
        case "IS_OP" | "CONTAINS_OP":
            return [("binary", "is" if name == "IS_OP" else "in"), *[("unary", "not")][:number]]
        case "BINARY_SLICE":
            return [("slice", 2), ("binary", "[]")]
        case "CALL":
            return [("constant", keywords), ("call", number)]
        case "CALL_KW":
            return [("call", number)]
        case "CALL_FUNCTION_EX":
            return [*null[: _VERSION < (3, 14) and not number & 1], ("call_with_tuple", None)]
        case "MAKE_FUNCTION":
            flags = [flag for flag in (8, 4, 2, 1) if number & flag]
            return [("function", None), *(("equip", flag) for flag in flags)]
        case "SET_FUNCTION_ATTRIBUTE":
            return [("equip", number)]
        case "FORMAT_VALUE":
            converts = [("format", (_CONVERSIONS[number & 3], 1))] if number & 3 else []
            if not number & 4:
                return [*converts, ("format", (format, 1))]
            return [("swap", 2), *converts, ("swap", 2), ("format", (format, 2))]
        case "CONVERT_VALUE":
            return [("format", (_CONVERSIONS[number], 1))]
        case "END_FOR":
            return [("pop", None)] if _VERSION == (3, 12) else []
    return [_refusal(name)]


def _cells(code: CodeType) -> tuple[str, ...]:
    return code.co_cellvars + code.co_freevars


def _translated(code: CodeType) -> dict[Any, Step]:
    """The steps by a label, which is an instruction's offset and a position among its steps."""
    steps: dict[Any, Step] = {}
    listed = list(dis.get_instructions(code))
    line, keywords = code.co_firstlineno, ()
    for each, after in zip(listed, [*listed[1:], listed[-1]], strict=True):
        name, line = each.opname, (each.positions and each.positions.lineno) or line
        onward, target, aside = (after.offset, 0), (each.argval, 0), (each.offset, -1)
        then: tuple[Any, ...] = (onward,)
        own: list[tuple[str, Any]]
        if name == "FOR_ITER":
            own, then = [("next", None)], (onward, aside if _VERSION == (3, 11) else target)
            steps[aside] = Step("pop", None, line, (target,))
        elif "JUMP" in name and "_IF_" in name:
            own, then = [("branch", None)], (target, onward)
            if name.endswith("OR_POP"):
                own, then = [("copy", 1), *own], (target, aside)
                steps[aside] = Step("pop", None, line, (onward,))
            elif name.endswith("NONE"):
                own = [("constant", None), ("binary", "is"), *own]
            then = then[::-1] if "FALSE" in name or "NOT_NONE" in name else then
        else:
            own = _steps_without_branch(each, code, keywords) or [("nothing", None)]
            keywords = () if name == "CALL" else keywords
            keywords = code.co_consts[each.arg or 0] if name == "KW_NAMES" else keywords
            then = (target,) if name.startswith("JUMP") else then
            then = () if own[-1][0] in ("return", "raise") else then
        has_columns = each.positions and each.positions.col_offset is not None
        for k, (op, argument) in enumerate(own):
            following = then if k == len(own) - 1 else ((each.offset, k + 1),)
            source = (each.positions if has_columns else each.offset) if op in _OWN else None
            steps[each.offset, k] = Step(op, argument, line, following, source)
    handlers = {each.offset for each in listed if each.opname == "PUSH_EXC_INFO"}
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        if entry.target in handlers:
            steps[entry.start, 0] = Step(*_refusal("PUSH_EXC_INFO"), steps[entry.start, 0].line)
    return steps


def _without_copies(steps: dict[Any, Step]) -> tuple[dict[int, Step], int]:
    """The steps, and the first, without jumps and with one of any that the compiler duplicated."""

    def past_jumps(label: Any) -> Any:
        seen = set()
        while steps[label].op == "nothing" and label not in seen:  # `while True: pass` keeps one
            seen.add(label)
            label = steps[label].then[0]
        return label

    def numbered(keys: Iterable[Any]) -> dict[Any, int]:
        numbers: dict[Any, int] = {}
        return dict(zip(steps, [numbers.setdefault(k, len(numbers)) for k in keys], strict=True))

    def spelled(given: Any) -> Any:
        return id(given) if isinstance(given, CodeType) else repr(given)

    order, _ = _reverse_postorder({label: each.then for label, each in steps.items()}, (0, 0))
    steps = {label: steps[label] for label in order}
    then = {label: [past_jumps(k) for k in each.then] for label, each in steps.items()}
    groups = numbered((k.op, spelled(k.argument), k.line, k.source) for k in steps.values())
    while groups != (finer := numbered((groups[k], *map(groups.get, then[k])) for k in steps)):
        groups = finer
    merged = {
        groups[label]: each._replace(then=tuple(groups[k] for k in then[label]))
        for label, each in steps.items()
    }
    return merged, groups[past_jumps((0, 0))]


def _reverse_postorder(
    then: dict[Any, tuple[Any, ...]], first: Any
) -> tuple[list[Any], dict[Any, int]]:
    """What can be reached, in reverse postorder, and the position of each in that order."""
    order, seen, pending = [], {first}, [(first, list(then[first]))]
    while pending:
        if not (waiting := pending[-1][1]):
            order.append(pending.pop()[0])
        elif (following := waiting.pop()) not in seen:
            seen.add(following)
            pending.append((following, list(then[following])))
    order.reverse()
    return order, {label: k for k, label in enumerate(order)}


def _loops(steps: tuple[Step, ...]) -> dict[int, frozenset[int]]:
    before: list[list[int]] = [[] for _ in steps]
    for k, each in enumerate(steps):
        for following in each.then:
            before[following].append(k)
    loops = {}
    for first in range(len(steps)):
        inside, pending = {first}, [k for k in before[first] if k >= first]
        if pending:
            while pending:
                if (k := pending.pop()) not in inside:
                    inside.add(k)
                    pending += before[k]
            loops[first] = frozenset(inside)
    return loops


def _liveness(steps: tuple[Step, ...]) -> tuple[frozenset[str], ...]:
    live: list[frozenset[str]] = [frozenset()] * len(steps)
    previous = None
    while live != previous:
        previous = list(live)
        for k, (op, name, _, then, _) in reversed(list(enumerate(steps))):
            after = frozenset[str]().union(*(live[each] for each in then))
            live[k] = after | {name} if op in ("load", "set_aside") else after
            live[k] -= {name} if op in ("store", "delete") else set()
    return tuple(live)


@lru_cache(maxsize=1024)
def flow_of(code: CodeType) -> Flow:
    merged, first = _without_copies(_translated(code))
    order, position = _reverse_postorder({k: each.then for k, each in merged.items()}, first)
    steps = tuple(
        merged[k]._replace(then=tuple(position[each] for each in merged[k].then)) for k in order
    )
    doomed: set[int] = set()
    for k, each in reversed(list(enumerate(steps))):
        if each.op == "raise" or (each.then and doomed.issuperset(each.then)):
            doomed.add(k)
    return Flow(steps, _loops(steps), _liveness(steps), frozenset(doomed))
