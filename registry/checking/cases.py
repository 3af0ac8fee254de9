"""The cases of one key, and the running of each."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from registry.checking import expectation, library, subjects
from registry.checking.expectation import as_list, mapped
from registry.checking.memory import Buffer, poison
from registry.core.dtypes import Array, DType
from registry.core.errors import ArgumentError, BuildError, CheckError, RegistryError
from registry.core.keys import Isa, Key, Layout, Place
from registry.dispatch.custom import Custom
from registry.dispatch.op import Op, Transform
from registry.dispatch.runner import Args, Kwargs
from registry.tensor.asarray import asarray
from registry.tensor.tensor import Tensor

#: Below, at and above each vector width and its unrolled multiples; the last two use threads.
_LENGTHS = (
    0,
    1,
    2,
    3,
    4,
    5,
    7,
    8,
    9,
    15,
    16,
    17,
    31,
    32,
    33,
    63,
    64,
    65,
    127,
    129,
    257,
    1031,
    8209,
)
_IMAGE_LENGTHS = (0, 1, 7, 8, 9, 16, 17, 35)
_KINDS = {
    "end": "each array ends at a guard page",
    "start": "each array starts at a guard page",
    "strided": "the arrays are transposed, reversed and have gaps",
    "overlap": "the output is an input",
    "special": "the inputs hold NaN, infinities and zeros",
}
_POISONS = (0x7B, 0xEC)  # large and finite in every float type


class Case(NamedTuple):
    key: Key
    kind: str
    length: int
    turn: int

    def __str__(self) -> str:
        key = self.key
        parts = key.place, key.dtype, key.layout, key.isa or "", self.kind, self.length, self.turn
        return ":".join(map(str, parts))

    @classmethod
    def parse(cls, op: str, text: str) -> "Case":
        try:
            place, dtype, layout, isa, kind, length, turn = text.split(":")
            if kind in _KINDS and int(length) in (*_LENGTHS, *_IMAGE_LENGTHS) and int(turn) >= 0:
                key = Key(op, Place(place), DType(dtype), Layout(layout), Isa(isa) if isa else None)
                return cls(key, kind, int(length), int(turn))
        except (ValueError, AttributeError):
            pass
        raise ArgumentError(f"{text!r} is not a case; copy one from a failure's replay line")


class Checker:
    def __init__(self, op: Op) -> None:
        self._op = op
        if isinstance(op, Transform):
            self._subject = subjects.of_transform(op)
        elif isinstance(op, Custom):
            self._subject = subjects.of_custom(op)
        elif op._definition.builtin:
            self._subject = library.SUBJECTS[op.name]
        else:
            raise ArgumentError(f"{op.name} has no reference; check the transform that it is of")
        self._engine, self._scales = cache(op._make_engine), cache(self._typical)

    def cases(self, key: Key) -> Iterator[Case]:
        plain, turns = key.layout == Layout.plain, self._subject.turns
        for step, length in enumerate(_LENGTHS if plain else _IMAGE_LENGTHS):
            for kind in _KINDS if plain else ["end"]:
                for turn in range(turns if plain else 1):
                    yield Case(key, kind, length, turn + step * (turns if plain else 1))

    def draw(self, case: Case) -> tuple[Args, Kwargs]:
        rng = np.random.default_rng([list(_KINDS).index(case.kind), case.length, case.turn])
        special, image = case.kind == "special", case.key.layout != Layout.plain
        return self._subject.draw(
            subjects.Draw(rng, case.key.dtype, case.length, case.turn, special, image)
        )

    def described(self, case: Case) -> str:
        args, kwargs = mapped(lambda x: f"{x.dtype}{list(x.shape)}", self.draw(case))
        words = [*map(str, args), *(f"{name}={value}" for name, value in kwargs.items())]
        return f"({', '.join(words)}); {_KINDS[case.kind]}"

    def _typical(self, dtype: DType, turn: int) -> list[float]:
        """A lone small result says little about the size of the terms that cancelled in it."""
        key = Key("", Place.cpu, dtype, Layout.plain, None)
        try:
            args, kwargs = self.draw(Case(key, "end", 33, turn))
            exact = expectation.references(self._subject.reference, args, kwargs)[0]
        except Exception:
            return []
        return list(map(expectation.typical, exact))

    def run(self, case: Case) -> bool:
        """Whether the case applied. It raises CheckError if the kernel is wrong."""
        engine = self._engine(case.key.place, case.key.isa)
        try:
            args, kwargs = self.draw(case)
            types, many = self._engine(Place.cpu, Isa.baseline).infer(args, kwargs)
        except RegistryError as error:  # the op takes no such arguments
            if isinstance(error, BuildError):
                raise
            return False
        try:
            versions = expectation.references(self._subject.reference, args, kwargs)
        except Exception as error:
            if case.length == 0:
                return False  # NumPy refuses the maximum of nothing, for one
            raise CheckError(f"the reference raised {type(error).__name__}: {error}") from error
        shapes, expected = [shape for shape, _ in types], [each.shape for each in versions[0]]
        if len(shapes) != len(expected) or (shapes != expected and isinstance(self._op, Custom)):
            raise CheckError(f"the op gives shapes {shapes}, but the reference {expected}")
        unwritten = [poison(*each, _POISONS[case.kind == "start"]) for each in types]
        if case.key.layout == Layout.plain:
            results = _call_in_buffers(engine, case, (args, kwargs), unwritten, many)
        else:
            results = _call_in_layout(engine, case.key, args, kwargs)
        if results is None:
            return False
        scales = self._scales(case.key.dtype, case.turn % self._subject.turns)
        for k, (got, *exact) in enumerate(zip(results, *versions, strict=True)):
            scale = max([expectation.typical(exact[0]), *scales[k : k + 1]])
            computing = expectation.precision((args, kwargs), got.dtype)
            if (wrong := expectation.wrong(got, exact, scale, computing)).any():
                name = f"output {k}" if many else "the output"
                raise CheckError(_explained(name, got, exact[0], wrong, unwritten[k]))
        return True


def _explained(name: str, got: Array, exact: Array, wrong: Array, unwritten: Array) -> str:
    at = tuple(map(int, np.argwhere(wrong)[0]))
    wanted = np.broadcast_to(exact, got.shape)[at]
    found = "was never written" if got[at] == unwritten[at] else f"is {got[at]}"
    return (
        f"{name} {found} at {list(at)}, and should be {wanted}; "
        f"{wrong.sum()} of {wrong.size} elements are wrong"
    )


def _call_in_buffers(
    engine: Any, case: Case, given: Any, unwritten: list[Array], many: bool
) -> list[Array] | None:
    inputs: list[Buffer] = []

    def placed(array: Array) -> Buffer:
        return Buffer(array, case.key.place, case.kind == "strided", case.kind != "start")

    def argument(array: Array) -> Any:
        inputs.append(placed(array))
        return inputs[-1].argument

    args, kwargs = mapped(argument, given)
    outputs = list(map(placed, unwritten))
    if case.kind == "overlap":
        wanted = unwritten[0].shape, unwritten[0].dtype
        alike = [each for each in inputs if (each.values().shape, each.values().dtype) == wanted]
        if not alike:
            return None
        inputs.remove(shared := alike[case.turn % len(alike)])
        outputs[0] = shared
    outs = tuple(each.argument for each in outputs)
    engine.call(args, {**kwargs, "out": outs if many else outs[0]})
    if any(each.was_written(inside=True) for each in inputs):
        raise CheckError("an input was written to")
    if any(each.was_written(inside=False) for each in outputs):
        raise CheckError("memory beside an output was written to")
    return [each.values() for each in outputs]


def _call_in_layout(engine: Any, key: Key, args: Args, kwargs: Kwargs) -> list[Array] | None:
    def placed(x: Array) -> Tensor:
        return asarray(x, key.place, key.layout if x.ndim == 4 else None)

    if np.ndim(as_list(args[0])[0]) != 4:
        return None
    return [each.numpy() for each in as_list(engine.call(*mapped(placed, (args, kwargs))))]
