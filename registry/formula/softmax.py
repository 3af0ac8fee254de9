"""The rules of SciPy's softmax, log_softmax and logsumexp."""

import math
from typing import Any

import numpy as np

from registry.formula.functions import as_value, fixed
from registry.formula.recording import Recording
from registry.formula.reductions import Terms, float_type_of


def _shifted(
    recording: Recording, a: Any, axis: Any, may_be_empty: bool = False
) -> tuple[Terms, Any]:
    """The terms as floats, and their maximum, which keeps `exp` from overflowing."""
    x = as_value(recording, a)
    terms = Terms(x.converted(float_type_of(x.dtype)), axis)
    return terms, (terms.fold if may_be_empty else terms.extreme)("maximum", terms.x, detached=True)


def softmax(recording: Recording, x: Any, axis: Any = None) -> Any:
    terms, top = _shifted(recording, x, axis)
    powers = np.exp(terms.x - top)
    return powers * (1 / terms.fold("add", powers))


def log_softmax(recording: Recording, x: Any, axis: Any = None) -> Any:
    terms, top = _shifted(recording, x, axis)
    shifted = terms.x - np.where(np.isfinite(top), top, 0)
    return shifted - np.log(terms.fold("add", np.exp(shifted)))


def logsumexp(
    recording: Recording,
    a: Any,
    axis: Any = None,
    b: Any = None,
    keepdims: Any = False,
    return_sign: Any = False,
) -> Any:
    a = as_value(recording, a)
    if b is not None:
        b = recording.operand(b)
        a = np.where(b == 0, -math.inf, a.converted(float_type_of(np.result_type(a, b))))
    terms, top = _shifted(recording, a, axis, may_be_empty=True)
    top = np.where(np.isfinite(top), top, 0)
    powers = np.exp(terms.x - top)
    total = terms.fold("add", powers if b is None else powers * b)
    if not fixed(return_sign):
        return terms.ended(np.log(total) + top, keepdims)
    return tuple(terms.ended(each, keepdims) for each in (np.log(abs(total)) + top, np.sign(total)))


#: The functions of scipy.special that have rules, by name.
SCIPY = {each.__name__: each for each in (softmax, log_softmax, logsumexp)}
