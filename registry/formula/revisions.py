"""The revision of each tracing rule, which a pack stores beside each kernel.

To correct a rule, raise its revision here: stored kernels that used it are then passed over. A rule
is named for its NumPy function or built-in, or is "the gradient of" one. A pack in format 1 knows a
kernel by the program that revision 1 recorded, so keep that code behind `Recording.corrects`.
"""

from collections.abc import Iterable, Mapping

#: Any other rule is at revision 1.
_REVISIONS = {
    "SciPy's functions of small integers": 2,
    "asking for an argument's type": 2,
    "comparing uint64 with signed integers": 2,
    "loading and storing an array of fixed dtype": 2,
    "rounding halves before a comparison or step": 2,
    "the gradient after an overflow": 2,
    "the gradient of arctan2": 2,
    "the gradient of clip": 2,
    "the gradient of logaddexp": 2,
    "the gradient of logaddexp2": 2,
    "the gradient of maximum": 2,
    "the gradient of minimum": 2,
    "the gradient of modf": 2,
    "the gradient of remainder": 2,
    "the gradient of sign": 2,
    "the gradient of sinc": 2,
}


def current(rules: Iterable[str]) -> dict[str, int]:
    return {name: _REVISIONS.get(name, 1) for name in sorted(rules)}


def corrected_since(stored: Mapping[str, int], rules: Iterable[str]) -> list[str]:
    """Those of a kernel's rules that have changed since it was stored."""
    return [name for name, revision in current(rules).items() if revision > stored.get(name, 1)]
