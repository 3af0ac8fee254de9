import os
import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import settings
from support import cuda as cuda_support
from support.sanitizers import SANITIZED
from support.targets import Target

import registry
from registry import Place
from registry.backends.cpu.features import usable_isas
from registry.backends.cuda.gpu import gpu_names
from registry.backends.cuda.toolchain import NVCC
from registry.backends.interface import toolchain_for
from registry.backends.native import built, native
from registry.codegen import fingerprint

TARGETS = [*toolchain_for(Place.cpu).isas, pytest.param("cuda", marks=pytest.mark.cuda)]
_SLOW = "needs --slow: "
_FLOAT32 = ("f4", "float32", np.float32)
settings.register_profile("quick", deadline=None, derandomize=True, database=None, max_examples=150)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """One for the run, which xdist's workers share."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REGISTRY_CACHE_DIR", str(base / "kernel cache"))
        yield


@pytest.fixture(params=toolchain_for(Place.cpu).isas, ids=str)
def isa(request):
    if request.param not in usable_isas():
        pytest.skip(f"this CPU cannot run {request.param}")
    return request.param


@pytest.fixture
def cuda(cxx, monkeypatch):
    """The GPU, or with none, the host emulation. `-m cuda` selects the tests that use it."""
    if cuda_support.is_emulated() and not cuda_support.header_folder():
        _missing("the stand-in driver needs cuda.h, from the package nvidia-cuda-runtime")
    cuda_support.install(monkeypatch.setattr)


def _prepare(request):
    if request.param == "cuda":
        request.getfixturevalue("cuda")
    elif request.param not in usable_isas():
        pytest.skip(f"this CPU cannot run {request.param}")


@pytest.fixture(params=TARGETS, ids=str)
def find(request):
    """Looks up an op's kernel for each ISA and for CUDA, as a function of host arrays."""
    _prepare(request)
    if request.param == "cuda":
        return lambda op, dtype="f4": cuda_support.on_device(registry.lookup(op, "cuda", dtype))
    return lambda op, dtype="f4": registry.lookup(op, dtype=dtype, isa=request.param)


def _is_wide(params):
    """On a CPU that lacks AVX-512, its float32 sources run on the portable primitives."""
    lacks = params.get("target") == "avx512" and "avx512" not in usable_isas()
    return lacks and params.get("dtype", "float32") == "float32"


@pytest.fixture(params=TARGETS, ids=str)
def target(request):
    if _is_wide(request.node.callspec.params):
        return Target("wide")
    _prepare(request)
    return Target(request.param)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def place(request):
    if request.param == "cuda":
        request.getfixturevalue("cuda")
    return request.param


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slow and exhaustive tests")


def _why_slow(item):
    """The reason to leave a test to `--slow`, if there is one."""
    case = getattr(item, "callspec", None)
    mark = item.get_closest_marker("slow")
    if mark and not (case and case.id in mark.kwargs.get("but", ())):
        return item.nodeid.partition("[")[0]
    params = case.params if case else {}
    if _is_wide(params):
        return "each op's AVX-512 sources on portable primitives"
    where = next((params[k] for k in ("target", "find", "isa", "place") if k in params), None)
    if where in ("cuda", *usable_isas()[:-1]) and params.get("dtype", "f4") not in _FLOAT32:
        return "each op's dtypes other than float32, on CUDA and on all ISAs but the best"
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "cuda" in item.fixturenames:
            item.add_marker("cuda")
        if reason := _why_slow(item):
            item.add_marker("slow")
            if not config.getoption("slow"):
                item.add_marker(pytest.mark.skip(reason=_SLOW + reason))


def pytest_report_teststatus(report):
    """Count these apart from the tests that this machine cannot run."""
    if report.skipped and _SLOW in str(report.longrepr):
        return "slow and skipped", "s", "SLOW"
    return None


def pytest_terminal_summary(terminalreporter):
    left_out = terminalreporter.stats.get("slow and skipped", [])
    reasons = Counter(report.longrepr[2].partition(_SLOW)[2] for report in left_out)
    if reasons:
        terminalreporter.section("skipped without --slow")
    for reason, count in sorted(reasons.items()):
        terminalreporter.write_line(f"{count:5}  {reason}")
    where = "a host emulation, not a GPU" if cuda_support.is_emulated() else gpu_names()[0]
    terminalreporter.write_line(f"CUDA tests run on {where}")


@pytest.fixture
def threads():
    """Sets the thread count for one test."""
    before = native().threads()
    yield registry.set_num_threads
    registry.set_num_threads(before)


def _missing(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(what)


@pytest.fixture
def nvcc():
    if SANITIZED:
        pytest.skip("nvcc crashes under ASan, and its output is not run")
    try:
        return NVCC.find_compiler()
    except registry.RegistryError:
        _missing("nvcc is not installed")


@pytest.fixture
def nvrtc():
    if SANITIZED:
        pytest.skip("NVRTC's output is not run")
    try:
        return toolchain_for(Place.cuda).find_compiler()
    except registry.RegistryError:
        _missing("NVRTC is not installed")


@pytest.fixture
def cxx():
    return shutil.which("c++") or _missing("no C++ compiler is installed")


@pytest.fixture
def prebuilt():
    manifest = built()
    if not manifest or manifest.generator != fingerprint.of_generator():
        _missing("the built-in kernels are not built; run `python build.py`")
    return manifest
