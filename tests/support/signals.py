"""An interrupt in the middle of a kernel."""

import contextlib
import signal


@contextlib.contextmanager
def signalled(handler=signal.default_int_handler):
    """The signal comes once the process has computed for 20 ms, however busy the machine is."""
    before = signal.signal(signal.SIGPROF, handler)
    signal.setitimer(signal.ITIMER_PROF, 0.02)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
