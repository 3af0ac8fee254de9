"""Keeps a forked child from waiting on a lock whose holder stayed behind in the parent."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakSet

#: A thread that a fork waits for may itself be waiting for the thread that forks.
_PATIENCE_SECONDS = 5

_Lock = TypeVar("_Lock")
_locks: WeakSet[Any] = WeakSet()
_gate = threading.Condition()
_postponing: set[int] = set()


def _watched(made: _Lock) -> _Lock:
    with _gate:
        _locks.add(made)
    return made


def lock() -> threading.Lock:
    """A lock that is free in a forked child. What it guards must be usable at any point."""
    return _watched(threading.Lock())


def reentrant_lock() -> "threading.RLock":
    """The same, but if the thread that forks holds it, it still does in the child."""
    return _watched(threading.RLock())


def _mark(postpones: bool) -> None:
    with _gate:
        (_postponing.add if postpones else _postponing.discard)(threading.get_ident())
        _gate.notify_all()


@contextmanager
def postponed(postpones: bool = True) -> Iterator[None]:
    """Other threads' forks wait for this block, which takes locks that are not ours to free.

    Imports, Jinja and cffi all do. A long wait inside it goes under `postponed(False)`.
    """
    before = threading.get_ident() in _postponing
    try:
        _mark(postpones)
        yield
    finally:
        _mark(before)


def _close_gate() -> None:
    _gate.acquire()
    _gate.wait_for(lambda: _postponing <= {threading.get_ident()}, _PATIENCE_SECONDS)


def _start_afresh() -> None:
    global _gate
    _gate = threading.Condition()
    _postponing.intersection_update({threading.get_ident()})
    for each in _locks:
        if each.acquire(blocking=False):
            each.release()
        else:  # only its holder may release a reentrant lock; this is how `logging` frees its own
            each._at_fork_reinit()


os.register_at_fork(
    before=_close_gate, after_in_parent=lambda: _gate.release(), after_in_child=_start_afresh
)
