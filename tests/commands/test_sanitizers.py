"""A clean run of `.ci/sanitize` means something only if it reports the faults planted here."""

import pytest
from support.processes import ROOT, start
from support.sanitizers import SANITIZED

pytestmark = pytest.mark.skipif(not SANITIZED, reason="runs only under .ci/sanitize")

CODE = """
    import pathlib
    from support.example import declare
    declare(pathlib.Path({folder!r}), {body!r}, lambda x: x)(np.ones(1000, "f4"))
"""


@pytest.mark.parametrize(
    ("body", "report"),
    [
        ("args->y[0] = args->x[args->n];", "AddressSanitizer: heap-buffer-overflow"),
        ("args->y[0] = (int)args->n * 0x1000000;", "runtime error: signed integer overflow"),
    ],
    ids=["overrun", "overflow"],
)
def test_a_planted_fault_stops_the_process(body, report, tmp_path):
    code = CODE.format(folder=str(tmp_path), body=body)
    process = start(code, PYTHONPATH=f"{ROOT}:{ROOT / 'tests'}")
    assert report in process.communicate()[0]
    assert process.returncode
