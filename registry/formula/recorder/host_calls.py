"""NumPy calls on run-time numbers and constants alone, which Python can make without a kernel.

A Value that such calls made keeps them, in case the formula needs it as a real number or array.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from registry.formula.recorder.numbers import Host, Scalar, kind_of
from registry.formula.recorder.origins import origin_in
from registry.formula.recorder.recording import Recording
from registry.formula.recorder.values import Value
from registry.formula.structures import leaves_of, mapped


class HostCall:
    """A function and its arguments, among which are Scalars and other HostCalls."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._function, self._arguments = function, mapped(_kept, (args, kwargs))

    def __call__(self, parameters: Sequence[Any], done: dict[int, Any] | None = None) -> Any:
        made = {} if done is None else done

        def evaluated(given: Any) -> Any:
            if type(given) is HostCall:
                return given(parameters, made)
            return given.host(parameters) if type(given) is Scalar else given

        if id(self) not in made:
            args, kwargs = mapped(evaluated, self._arguments)
            with np.errstate(all="ignore"):
                made[id(self)] = self._function(*args, **kwargs)
        return made[id(self)]

    def scalars(self) -> Iterator[Scalar]:
        """The run-time numbers that it depends on."""
        seen, pending = {id(self)}, [self]
        while pending:
            for each in leaves_of(pending.pop()._arguments):  # noqa: SLF001
                if type(each) is Scalar:
                    yield each
                elif type(each) is HostCall and id(each) not in seen:
                    seen.add(id(each))
                    pending.append(each)

    def known(self, recording: Recording) -> Any:
        """The result in this call. The trace then serves only the present numbers."""
        for each in self.scalars():
            recording.known(each)
        return self(recording.given or ())


def _kept(given: Any) -> Any:
    """An argument as a HostCall holds it. The formula may yet write to an array."""
    if type(given) is Value:
        return given.host
    return given.copy() if type(given) is np.ndarray else given


def truth_of(operand: Any) -> Host:
    """The host for `bool(operand)`. Warm calls wait for it, so a number's goes straight."""
    if type(operand) is Scalar:
        host = operand.host
        return lambda parameters: bool(host(parameters))
    return HostCall(bool, [operand], {})


def is_on_host(arguments: Any) -> bool:
    """Whether no operand among the arguments depends on an array of the call."""
    return all(each.host for each in leaves_of(arguments) if type(each) is Value)


def called_on_host(
    function: Callable[..., Any], recording: Recording, *args: Any, **kwargs: Any
) -> Any:
    """The rule of any pure function of numbers. A number that it gives is found anew each call."""
    call = HostCall(function, args, kwargs)
    if next(call.scalars(), None) is None:
        return call(())
    sample = recording.sampled(call)
    if type(sample) not in (bool, int, float) and not isinstance(sample, np.number | np.bool_):
        return call.known(recording)
    name = f"{getattr(function, '__module__', '')}.{function.__name__}"
    origin = origin_in(recording, name, args, kwargs)
    return Scalar(recording, call, kind_of(sample), f"from_{function.__name__}", origin)
