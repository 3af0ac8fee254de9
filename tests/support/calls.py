"""Tells a call that C serves from one that runs Python."""

import sys


def python_calls(function):
    """The result, and how many Python functions ran inside."""
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        result = function()
    finally:
        sys.setprofile(None)
    return result, events.count("call") - 1


def warmed(op, *args, **kwargs):
    for _ in range(2):
        op(*args, **kwargs)
    result, calls = python_calls(lambda: op(*args, **kwargs))
    assert calls == 0
    return result
