"""The errors of tracing as users get them: with their own line, and of a class that they expect."""

import contextlib
import copy
import dis
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from functools import lru_cache
from inspect import unwrap
from types import CodeType, FrameType
from typing import Any

import numpy as np

from registry.core.errors import (
    ArgumentError,
    BoundsError,
    RegistryError,
    TraceError,
    error_of_both,
)
from registry.core.settings import PACKAGE


def _lines_of(frames: Sequence[traceback.FrameSummary]) -> str:
    """The formula's own line, and the line of the innermost helper if that is another."""
    hidden = f"{PACKAGE}/", f"{np.__path__[0]}/", contextlib.__file__
    own = [each for each in frames if not each.filename.startswith(hidden)]
    shown = own[:1] + own[1:][-1:]
    return "".join(f'\n  File "{k.filename}", line {k.lineno}\n    {k.line}' for k in shown)


def located(error: Exception, has_shapes: bool, function: Any) -> RegistryError:
    """The error again, with the lines of the user's code that caused it."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = isinstance(error, RegistryError)
    message = str(error) if ours else f"the formula raised {type(error).__name__}: {error}"
    lines, code = _lines_of(frames), getattr(unwrap(function), "__code__", None)
    if code and "\n  File " not in message + lines:
        lines = _lines_of([traceback.FrameSummary(code.co_filename, code.co_firstlineno, "")])
    message += lines
    if isinstance(error, RegistryError):
        return type(error)(message)
    base: type[RegistryError] = TraceError
    if has_shapes and isinstance(error, IndexError | ValueError):  # the call's fault, as in NumPy
        base = BoundsError if isinstance(error, IndexError) else ArgumentError
    return error_of_both(base, type(error), message)


def _frames_inside(outermost: FrameType) -> Iterator[FrameType]:
    """The running frames that one has called, innermost first."""
    frame: FrameType | None = sys._getframe(1)  # noqa: SLF001
    while frame and frame is not outermost:
        yield frame
        frame = frame.f_back


def may_be_caught(outermost: FrameType) -> bool:
    """Whether the user's code that a frame has called is now inside a `try`."""
    frames = _frames_inside(outermost)
    own = (each for each in frames if not each.f_code.co_filename.startswith(f"{PACKAGE}/"))
    return any(_is_in_try(each.f_code, each.f_lasti) for each in own)


@lru_cache(4096)
def _is_in_try(code: CodeType, offset: int) -> bool:
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        if entry.start <= offset < entry.end:
            first, second = (dis.opname[code.co_code[entry.target + k]] for k in (0, 2))
            is_handler = first == "PUSH_EXC_INFO" and second != "WITH_EXCEPT_START"
            return is_handler or _is_in_try(code, entry.target)
    return False


def present_lines(outermost: FrameType) -> str:
    """For a message: where the user's code that a frame has called now is."""
    frames = [(each, each.f_lineno) for each in _frames_inside(outermost)]
    return _lines_of(traceback.StackSummary.extract(frames[::-1], lookup_lines=False))


def is_deliberate(error: Exception) -> bool:
    """Whether a `raise` statement of the user's code made it."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or (code := last.tb_frame.f_code).co_filename.startswith(f"{PACKAGE}/"):
        return False
    return dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def for_calls(error: Exception) -> Exception:
    """What a call gives when its data takes the branch on which tracing met this."""
    if isinstance(error, Warning) and not error.__traceback__:
        return error
    message = f"{error}{_lines_of(traceback.extract_tb(error.__traceback__))}"
    if isinstance(error, RegistryError):
        return type(error)(message)
    return error_of_both(RegistryError, type(error), message)


def report(flags: Sequence[Any], failures: Sequence[Exception]) -> None:
    """Give each warning whose flag a call has set, and raise the first such error."""
    for flag, failure in zip(flags, failures, strict=True):
        if flag:
            if isinstance(failure, RegistryError):
                raise copy.copy(failure)
            warnings.warn(failure, stacklevel=2)  # type: ignore[call-overload]
