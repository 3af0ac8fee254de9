"""The functions of scipy.special, as formulas of the primitives, so that they serve every place.

Importing this folder adds their rules and derivatives. `docs/math.md` has the error of each.
"""

from registry.formula.rules.special import bessel, elementary, gamma, normal
from registry.formula.rules.special.parts import RULES

__all__ = ["RULES", "bessel", "elementary", "gamma", "normal"]
