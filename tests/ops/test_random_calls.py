"""The quick form of .ci/random_calls.py, and the message on a platform that is not supported."""

import pytest
from support.processes import ROOT, run


@pytest.mark.slow
def test_random_calls_are_right_or_refused(prebuilt):
    code = "from support import random_calls\nrandom_calls.main(500)"
    assert "'right': 500" in run(code, PYTHONPATH=ROOT / "tests", REGISTRY_NO_COMPILE=1)


def test_another_platform_is_told_so():
    code = """
        import importlib, sys
        sys.platform = "darwin"
        try:
            importlib.reload(registry.core)
        except ImportError as error:
            print(error)
    """
    assert "needs 64-bit little-endian Linux, and this is little-endian darwin" in run(code)
