"""Complex numbers, as pairs of reals, so that kernels and derivatives see only real arithmetic.

A complex Value is a `complex` node that joins two real ones. A rule here takes and gives `Pair`s.
"""

from collections.abc import Callable
from typing import Any

from registry.formula.recorder.values import Value
from registry.formula.rules.complex import transcendental
from registry.formula.rules.complex.arithmetic import RULES, Pair

__all__ = ["RULES", "rule_for", "transcendental"]


def rule_for(name: str) -> Callable[..., Value]:
    """The rule of a ufunc, as a function of complex Values."""

    def rule(*operands: Value) -> Any:
        made = RULES[name](*(Pair(*each.parts()) for each in operands))
        return made.re.joined(made.im) if isinstance(made, Pair) else made

    return rule
