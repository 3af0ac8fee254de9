"""Raises the errors, and gives the warnings, that a call's kernels have written to memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from registry.backends.interface import DeviceExecutor, Executor
from registry.backends.native import native
from registry.core import failures
from registry.core.dtypes import Array
from registry.formula.tracing import refusals
from registry.tensor.site import Site


@contextmanager
def report_address(site: Site) -> Iterator[int]:
    """The address for the launches that are added inside. A later step waits, and checks it."""
    report = site.empty((1,), np.dtype("int32"))
    site.steps.append(site.copier.call(report, np.int32(0)))
    yield native().address(report)
    site.steps.append(partial(_check, site.executor, report))


def report_flags(site: Site, flags: Array, problems: Sequence[Exception]) -> None:
    """Add a step that waits for some bools, and raises or warns for each that is true."""
    executor = site.executor
    site.check_flags(flags, lambda: refusals.report(_downloaded(executor, flags), problems))


def _check(executor: Executor, report: Array) -> None:
    if code := int(_downloaded(executor, report)[0]):
        raise failures.error_for(code)


def _downloaded(executor: Executor, array: Array) -> Any:
    if not isinstance(executor, DeviceExecutor):
        return array
    executor.download(found := np.empty(array.shape, array.dtype), array)
    return found
