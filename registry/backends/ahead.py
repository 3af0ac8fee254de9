"""Compiles the kernels of many calls side by side. Only planning a call finds its kernels."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from registry.backends import loader
from registry.core import forks

T = TypeVar("T")


def planned(tasks: Sequence[Callable[[], T]]) -> Iterator[T]:
    """The result of each task in turn. A task loads kernels, and may be stopped and run again.

    While one waits for the compiler, the later ones run, to find what else must be compiled.
    """
    for k, task in enumerate(tasks):
        try:
            with loader.not_compiling():
                result = task()
        except loader.MustCompile:
            yield from _with_compiles(tasks[k:])
            return
        yield result


def _with_compiles(tasks: Sequence[Callable[[], T]]) -> list[T]:
    with forks.postponed():
        from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

    results: dict[int, T] = {}
    compiles: dict[object, Future[loader.Code]] = {}
    #: For each task that is not done, the compiles that it waits for.
    waiting: dict[int, list[Future[loader.Code]]] = {k: [] for k in range(len(tasks))}
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        while waiting:
            running = [each for each in compiles.values() if not each.done()]
            ready = [k for k, own in waiting.items() if all(each.done() for each in own)]
            if not ready:
                wait(running, return_when=FIRST_COMPLETED)
            for k in ready:
                # After a compile that failed, the task meets the error itself, and explains it.
                has_failed = any(each.exception() for each in waiting.pop(k))
                try:
                    with loader.not_compiling(not has_failed):
                        results[k] = tasks[k]()
                except loader.MustCompile as stopped:
                    specs = {(each.symbol, each.program.digest): each for each in stopped.args}
                    for key in specs.keys() - compiles.keys():
                        compiles[key] = pool.submit(loader.load, specs[key])
                    waiting[k] = [compiles[key] for key in specs]
    finally:
        pool.shutdown(cancel_futures=True)
    return [results[k] for k in range(len(tasks))]
