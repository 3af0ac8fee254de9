"""Raises the error that a vectorized function's kernel has written to memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from registry.backends.interface import DeviceExecutor, Executor
from registry.backends.native import native
from registry.core import failures
from registry.core.dtypes import Array
from registry.tensor.site import Site


@contextmanager
def report_address(site: Site) -> Iterator[int]:
    """The address for the launches that are added inside. A later step waits, and checks it."""
    report = site.empty((1,), np.dtype("int32"))
    site.steps.append(site.copier.call(report, np.int32(0)))
    yield native().address(report)
    site.steps.append(partial(_check, site.executor, report))


def _check(executor: Executor, report: Array) -> None:
    if isinstance(executor, DeviceExecutor):
        executor.download(found := np.empty(1, report.dtype), report)
    else:
        found = report
    if found[0]:
        raise failures.error_for(int(found[0]))
