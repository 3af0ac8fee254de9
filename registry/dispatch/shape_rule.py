"""The shapes that a template op declares: from its inputs' to named sizes and its outputs'."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Integral
from types import EllipsisType, MappingProxyType
from typing import Any, TypeAlias

from registry.core.dtypes import Shape
from registry.core.errors import ArgumentError, SignatureError
from registry.core.tape import Taped, one_step, present

Axis: TypeAlias = str | int | EllipsisType | Callable[..., int]
Patterns: TypeAlias = Mapping[str, Sequence[Axis]]
#: The size that counts the positions along `...`.
BATCH = "batch"


def _shown(pattern: Sequence[Axis]) -> str:
    return f"({', '.join('...' if axis is ... else str(axis) for axis in pattern)})"


@one_step
def _called(function: Callable[..., int], *named: tuple[str, Any]) -> int:
    """Call a user's function on plain numbers, even while a graph is planned on a tape."""
    return function(**dict(named))


def _plain(size: Any) -> Any:
    """A size as an int, unless a tape follows it."""
    return size if type(size) is Taped else int(size)


class ShapeRule:
    """The axes that `registry.template` was given for each array, checked once."""

    #: Temporary arrays, whose axes are given as an output's are. An old pickle has none.
    scratch: Patterns = MappingProxyType({})

    def __init__(
        self, inputs: Patterns, outputs: Patterns, scratch: Patterns, scalars: Collection[str]
    ) -> None:
        for what, patterns in ("inputs", inputs), ("outputs", outputs), ("scratch", scratch):
            valid = isinstance(patterns, Mapping) and (patterns or what == "scratch")
            if not valid or not all(isinstance(each, tuple | list) for each in patterns.values()):
                raise SignatureError(
                    f'{what} must give each array\'s axes, as in {{"x": (..., "n")}}, '
                    f"not {patterns!r}"
                )
        self.inputs = {name: tuple(pattern) for name, pattern in inputs.items()}
        self.outputs = {name: tuple(pattern) for name, pattern in outputs.items()}
        self.scratch = {name: tuple(pattern) for name, pattern in scratch.items()}
        axes = [axis for pattern in self.inputs.values() for axis in pattern]
        self.batched = ... in axes
        self.named = list(dict.fromkeys(axis for axis in axes if isinstance(axis, str)))
        #: An output's axis that a function computes is the size `{output}_{position}`.
        self._computed: dict[str, tuple[Callable[..., int], list[str]]] = {}
        for name, pattern in (*self.inputs.items(), *self.written.items()):
            for position, axis in enumerate(pattern):
                if callable(axis) and name in self.written:
                    needs = list(inspect.signature(axis).parameters)
                    self._check_known(name, needs, [*self.named, *scalars, *[BATCH] * self.batched])
                    self._computed[f"{name}_{position}"] = axis, needs
                elif isinstance(axis, str):
                    self._check_known(name, [axis], [*self.named, *scalars])
                elif axis is ... and (position or not self.batched):
                    raise SignatureError(f"{name}: `...` must come first, and be in an input")
                elif axis is not ... and not (type(axis) is int and axis >= 0):
                    raise SignatureError(
                        f"{name}: an axis is a name, a size or `...`, not {axis!r}"
                    )
        self.sizes = [*[BATCH] * self.batched, *self.named, *self._computed]

    @property
    def written(self) -> Patterns:
        """The outputs, and then the scratch arrays."""
        return {**self.outputs, **self.scratch}

    @staticmethod
    def _check_known(array: str, names: Sequence[str], known: Sequence[str]) -> None:
        if unknown := [name for name in names if name not in known]:
            raise SignatureError(
                f"the shape of {array} uses {unknown[0]!r}, which is neither an axis of an input "
                f"nor a scalar; there are {', '.join(known) or 'none'}"
            )

    def uses(self, scalar: str) -> bool:
        """Whether any shape depends on a scalar."""
        patterns = [*self.inputs.values(), *self.written.values()]
        return any(scalar in each for each in patterns + [n for _, n in self._computed.values()])

    def apply(
        self, shapes: Sequence[Shape], scalars: Mapping[str, Any]
    ) -> tuple[list[int], list[Shape]]:
        """The value of each of `sizes`, and the shape of each of `written`."""
        sizes, results = self.follow(shapes, scalars)
        for name, shape in zip(self.written, results, strict=True):
            if not all(isinstance(size, Integral) and size >= 0 for size in shape):
                raise ArgumentError(f"with these arguments, {name} would have shape {shape}")
        return sizes, [tuple(map(_plain, own)) for own in results]

    def follow(
        self, shapes: Sequence[Shape], scalars: Mapping[str, Any]
    ) -> tuple[list[Any], list[Shape]]:
        """The sizes and shapes that `apply` gives, but unchecked, so that they may be symbols."""
        found = self._matched(shapes)
        leading = found.pop(..., ())
        known = {**scalars, **found} | ({BATCH: math.prod(leading)} if self.batched else {})
        for name, (function, needs) in self._computed.items():
            try:
                known[name] = _called(function, *((each, known[each]) for each in needs))
            except (ArithmeticError, ValueError) as error:
                raise ArgumentError(f"the size {name} cannot be computed: {error}") from error
        results = []
        for name, pattern in self.written.items():
            shape: list[Any] = []
            for position, axis in enumerate(pattern):
                own = f"{name}_{position}" if callable(axis) else axis
                shape += leading if own is ... else [known.get(own, own)]
            results.append(tuple(shape))
        return [known[name] for name in self.sizes], results

    def _matched(self, shapes: Sequence[Shape]) -> dict[Any, Any]:
        found: dict[Any, Any] = {}
        for (name, pattern), shape in zip(self.inputs.items(), shapes, strict=True):
            split = max(0, len(shape) - len(pattern) + 1)
            sizes = (shape[:split], *shape[split:]) if ... in pattern else shape
            problem = f"{name} has shape {present(shape)}, but must be {_shown(pattern)}"
            if len(sizes) != len(pattern):
                raise ArgumentError(problem)
            for axis, size in zip(pattern, sizes, strict=True):
                if type(axis) is int and size != axis:
                    raise ArgumentError(problem)
                if found.setdefault(axis, size) != size:
                    raise ArgumentError(f"{problem}, where {_shown([axis])[1:-1]} is {found[axis]}")
        return {axis: size for axis, size in found.items() if type(axis) is not int}
