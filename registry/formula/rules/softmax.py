"""The rules of SciPy's softmax, log_softmax and logsumexp."""

import math
from typing import Any

import numpy as np

from registry.formula.recorder.recording import Recording
from registry.formula.rules.functions import as_value, fixed
from registry.formula.rules.reductions import Terms, float_type_of


def _less_maximum(recording: Recording, a: Any, axis: Any, if_finite: bool) -> tuple[Terms, Any]:
    """The terms, and each less their maximum. As in SciPy, integers subtract in their own dtype."""
    terms = Terms(as_value(recording, a), axis)
    top = terms.extreme("maximum", terms.x, detached=True)
    return terms, terms.x - (np.where(np.isfinite(top), top, 0) if if_finite else top)


def softmax(recording: Recording, x: Any, axis: Any = None) -> Any:
    terms, shifted = _less_maximum(recording, x, axis, if_finite=False)
    powers = np.exp(shifted)
    return powers * (1 / terms.fold("add", powers))


def log_softmax(recording: Recording, x: Any, axis: Any = None) -> Any:
    terms, shifted = _less_maximum(recording, x, axis, if_finite=True)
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
    terms = Terms(a.converted(float_type_of(a.dtype)), axis)
    top = terms.fold("maximum", terms.x, detached=True)  # it keeps `exp` from overflowing
    top = np.where(np.isfinite(top), top, 0)
    powers = np.exp(terms.x - top)
    total = terms.fold("add", powers if b is None else powers * b)
    if not fixed(return_sign):
        return terms.ended(np.log(total) + top, keepdims)
    return tuple(terms.ended(each, keepdims) for each in (np.log(abs(total)) + top, np.sign(total)))


#: The functions of scipy.special that have rules, by name.
SCIPY = {each.__name__: each for each in (softmax, log_softmax, logsumexp)}
