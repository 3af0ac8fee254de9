"""Hands the native runtime a traced formula's kernel, and how parameters feed it."""

from collections.abc import Callable, Sequence
from typing import Any

from registry.backends.native import native
from registry.backends.symbolic_array import SymbolicArray
from registry.backends.taped_launch import bind_frame
from registry.core.errors import ArgumentError, OutOfMemoryError, RangeError, RegistryError
from registry.formula.recorder.trace import Trace


def make_launcher(
    address: int,
    symbol: str,
    trace: Trace,
    parameters: int,
    captured: Sequence[Any] = (),
    check: Callable[[Sequence[Any]], None] | None = None,
    mutates: bool = False,
) -> Any:
    program = trace.program
    ports = (*program.inputs, *program.outputs, *program.scalars)
    scalars = [scalar.source for scalar in trace.scalars]
    sources = [*trace.sources, *[0] * len(program.outputs), *(each or 0 for each in scalars)]
    hosts = [scalar.host for scalar in trace.scalars]

    def derive(values: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple([host(values) for host in hosts])

    return native().Launcher(
        address,
        symbol,
        (parameters, len(program.inputs), len(program.outputs)),
        tuple(zip((port.dtype for port in ports), sources, strict=True)),
        tuple(captured),
        check,
        derive if None in scalars else None,
        program.summed,
        trace.returns_tuple,
        mutates,
        any(node.op == "loop" for node in program.nodes),
    )


def bind(launcher: Any, parameters: Sequence[Any], outs: Sequence[Any], device: Any) -> Any:
    """Bind a launcher to its arrays. `device` is an Executor's `native_device`."""
    if SymbolicArray in map(type, (*parameters, *outs)):
        return bind_frame(launcher, parameters, outs, device)
    call = as_in_numpy(launcher.bind, tuple(parameters), tuple(outs), device)
    if call is NotImplemented:
        raise ArgumentError("the result is too large, or has over 32 unmergeable axes")
    return call


def as_in_numpy(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function that converts or allocates, and raise NumPy's failures as our errors."""
    try:
        return function(*args)
    except RegistryError:
        raise
    except OverflowError as error:
        raise RangeError(f"{error}; convert the array to a wider dtype") from None
    except MemoryError as error:
        raise OutOfMemoryError(str(error)) from None
    except (ArithmeticError, TypeError, ValueError) as error:
        raise ArgumentError(f"the arguments cannot be used: {error}") from error
