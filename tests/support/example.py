"""The example package, and template ops that tests write for themselves."""

import importlib
import sys
import textwrap

import registry
from support.processes import ROOT

FOLDER = ROOT / "examples/package"
#: A loop over `args->n` elements, for a body to go in.
LOOP = """\
KR_EXPORT int {{ symbol }}(const arguments *args, const kr_context *context) {
%s
    return KR_OK;
}
"""


def boxnorm():
    sys.path.insert(0, str(FOLDER))
    try:
        return importlib.import_module("boxnorm")
    finally:
        sys.path.remove(str(FOLDER))


def declare(folder, body, reference, **details):
    """An op of one vector, unless `details` says otherwise, whose function's body is given."""
    path = folder / "the kernel.c.j2"
    path.write_text(LOOP % textwrap.dedent(body).strip("\n"))
    usual = {"inputs": {"x": ("n",)}, "outputs": {"y": ("n",)}, "dtypes": ["float32"]}
    return registry.template(cpu=path, **usual | details)(reference)
