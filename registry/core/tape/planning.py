"""What planners use in place of `==`, `max`, `min` and `sum`, to take fewer branches."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from registry.core.tape.calls import call_on_tape, one_step
from registry.core.tape.numbers import Taped, factors_of, pinned, present, simplest
from registry.core.tape.steps import Refusal


def same(a: Any, b: Any) -> bool:
    """Whether two numbers, or tuples of them, are known to be equal. It takes no branch."""
    if isinstance(a, tuple):
        return isinstance(b, tuple) and len(a) == len(b) and all(map(same, a, b))
    if type(a) is not Taped and type(b) is not Taped:
        return bool(a == b)
    return factors_of(simplest(a)) == factors_of(simplest(b))


def stays_equal(a: Any, b: Any) -> bool:
    """Whether `a == b`, for a use where False is always safe. It branches only if they are."""
    return bool(present(a) == present(b) and a == b)


def greatest(*numbers: Any) -> Any:
    """The largest of some numbers, with no branch."""
    plain, taped = [], {}
    for each in map(simplest, numbers):
        if type(each) is Taped:
            taped[each.register] = each
        else:
            plain.append(each)
    first, *rest = [taped[k] for k in sorted(taped)] + ([max(plain)] if plain else [])
    for each in rest:
        first = first.tape.apply(max, first, each)
    return first


def least(*numbers: Any) -> Any:
    """The smallest of some numbers, with no branch."""
    return -greatest(*(-each for each in numbers))


def total(numbers: Iterable[Any]) -> Any:
    """The sum of some ints, in as few steps as there are unlike terms."""
    terms: dict[tuple[int, ...], Any] = {}
    factors: Counter[tuple[int, ...]] = Counter()
    for each in map(simplest, numbers):
        factor, atoms = factors_of(each)
        terms[atoms] = each
        factors[atoms] += factor
    return sum(terms[k].tape.product(factors[k], k) if k else factors[k] for k in sorted(terms))


def hold_magnitude(number: Any, small: int, bits: int = 1) -> None:
    """Hold the tape to numbers of about this one's size, or to any that are no more than `small`.

    A choice that was made from `present` sizes is then made again when those have changed much.
    """
    pinned(_magnitude(number, small, bits))


@one_step
def _magnitude(number: int, small: int, bits: int) -> int:
    return -(-(max(number - 1, 0) // max(small, 1)).bit_length() // bits)


def refuse_if(condition: Any, error: Callable[..., Exception], *args: Any) -> None:
    """Have a play of the tape raise `error(*args)` if a condition, which is false now, holds."""
    assert not present(condition)
    if type(condition := simplest(condition)) is Taped:
        call_on_tape(_refuse_if, condition, error, *args)
        condition.tape.branch_on(condition)


def _refuse_if(condition: bool, error: Callable[..., Exception], *args: Any) -> None:
    if condition:
        raise Refusal(error(*args))
