"""A tape gives what its planner would, or declines; and a stand-in's views are NumPy's."""

import operator

import numpy as np
import pytest
from support.targets import pick

from registry.backends.playback import Playback
from registry.backends.symbolic_array import Memory, SymbolicArray
from registry.core import tape as taping
from registry.core.tape import CannotTape, Tape, greatest, least, one_step, same, with_taped


def recorded(planner, inputs):
    """A function from other inputs to the planner's result, or to None."""
    tape = Tape(inputs)
    result, playback = planner(*tape.inputs), Playback(tape)

    def play(inputs):
        registers = playback.played(inputs)
        return registers and with_taped(lambda each: registers[each.register], result)

    return play


@one_step
def _cut(size, window):
    return (size // 3, (size % 2 == 0, size / 4), "long" if size + window[1] > 9 else None)


def random_planner(rng):
    steps = [(rng.integers(12), *rng.integers(1, 5, 2).tolist()) for _ in range(12)]
    simple = [operator.add, operator.sub, operator.mul, operator.mul, greatest, least, min]

    def planner(*inputs):
        numbers = [2, 1, *inputs]
        for kind, i, j in steps:
            a, b = numbers[-i], numbers[-j]
            if kind < len(simple):
                numbers.append(simple[kind](a, b))
            elif kind == 7:
                numbers.append(a * b // b + a % b if b else a - 1)
            elif kind == 8:
                numbers.append(a + 1 if a == b else taping.total([a, b, a, 3]))
            elif kind == 9:
                third, (is_even, quarter), word = _cut(a, (1, b))
                numbers.append(third + is_even + (quarter > 1) + len(word or ""))
            else:
                numbers.append(len(range(a % 3)) if kind == 10 else -(-a // 4) + (a != b))
        return numbers

    return planner


def test_random_planners_give_the_same_on_a_tape():
    played = 0
    for rng in map(np.random.default_rng, range(300)):
        planner = random_planner(rng)
        first, *others = rng.integers(0, 5, (12, 3)).tolist()
        play = recorded(planner, first)
        assert play(first) == planner(*first)
        for inputs in others:
            if (result := play(inputs)) is not None:
                assert result == planner(*inputs)
                played += 1
    assert played > 500


def test_equal_sizes_are_known_for_equal_without_a_branch():
    tape = Tape([6, 6, 5])
    a, b, c = tape.inputs
    assert same(a * (c * 4), 2 * c * a * 2)
    assert same((a - 3) // 1 + 3, a)
    assert not same(a, b)
    assert all(function for function, *_ in tape.steps)
    assert a == b
    assert same((a * c, 1), (c * b, 1))
    assert Playback(tape).played([7, 8, 5]) is None


def test_what_a_tape_cannot_repeat_is_refused():
    tape = Tape([3])
    [size], array = tape.inputs, SymbolicArray(Memory(), 0, tape.inputs, np.dtype("f4"))
    for misuse in (lambda: {size}, lambda: np.asarray(array), lambda: np.sum(array)):
        with pytest.raises(CannotTape):
            misuse()
    Playback(tape)
    with pytest.raises(CannotTape, match="outlived"):
        size + 1


def random_view(rng):
    """A function that takes some views of a 3-d array, in turn."""
    ends = [None, None, 0, 1, 2, -1, -3, 99]
    index = [slice(pick(rng, ends), pick(rng, ends), pick(rng, [None, 1, 2, -1])) for _ in range(3)]
    index = tuple(each if rng.random() < 0.4 else slice(None) for each in index)
    order, kind = rng.permutation(3).tolist() if rng.random() < 0.4 else [0, 1, 2], rng.integers(5)

    def view(array):
        array = array[index].transpose(order)
        a, b, c = array.shape
        if kind == 0:
            return np.broadcast_to(array[:, None, ..., :1], (2, a, 3, b, c), subok=True)
        shape = [(a * b, c), (a, 1, b * c), (b, a, c), (a * b * c,)][kind - 1]
        try:
            return array.reshape(shape, copy=False)
        except ValueError:
            return array.swapaxes(0, -1)

    return view


def test_a_stand_ins_views_are_those_of_an_array():
    played = 0
    for rng in map(np.random.default_rng, range(400)):
        view = random_view(rng)

        def planner(*shape, view=view):
            made = view(SymbolicArray(Memory(), 0, shape, np.dtype("i8")))
            return made.offset, made.shape, made.strides, made.flags.c_contiguous

        shapes = rng.integers(1, 6, (6, 3)).tolist()
        play = recorded(planner, shapes[0])
        for shape in shapes:
            if found := play(shape):
                array = np.arange(np.prod(shape)).reshape(shape)
                (offset, sizes, strides, is_contiguous), exact = found, view(array)
                positions = offset + np.tensordot(strides, np.indices(sizes), 1)
                np.testing.assert_array_equal(positions // 8, exact, strict=True)
                assert is_contiguous == exact.flags.c_contiguous
                played += 1
    assert played > 1000
