"""How many threads the pool has, and where. The control groups here are folders of our own."""

import ctypes.util
import os

import pytest
from support.processes import run

from registry.core import cgroups, settings

V2 = "30 24 0:26 {} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "31 24 0:27 {0} /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
    "32 24 0:28 {0} /sys/fs/cgroup/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n"
)


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


QUOTAS = {
    "no files": ("", "", {}, None),
    "v2": ("0::/\n", V2.format("/"), {"cpu.max": "200000 100000"}, 2),
    "v2 unlimited": ("0::/\n", V2.format("/"), {"cpu.max": "max 100000"}, None),
    "a fraction": ("0::/\n", V2.format("/"), {"cpu.max": "125000 50000"}, 3),
    "under one core": ("0::/\n", V2.format("/"), {"cpu.max": "1000 100000"}, 1),
    "damaged": ("0::/\n", V2.format("/"), {"cpu.max": "100000 0"}, None),
    "v2 nested": (
        "0::/a/b:1/c\n",
        V2.format("/"),
        {
            "a/cpu.max": "800000 100000",
            "a/b:1/cpu.max": "300000 100000",
            "a/b:1/c/cpu.max": "max 100000",
            "a/other/cpu.max": "100000 100000",
        },
        3,
    ),
    "outside its namespace": ("0::/../a\n", V2.format("/"), {"cpu.max": "1000 1000"}, None),
    "mounted elsewhere": (
        "0::/a\n",
        "30 24 0:26 / /sys/fs/cgroup/my\\040groups rw - cgroup2 none rw\n",
        {"my groups/a/cpu.max": "500000 100000"},
        5,
    ),
    "v1 nested": (
        "3:cpuset:/other\n2:cpu,cpuacct:/a/b\n0::/\n",
        V1.format("/"),
        v1("cpu,cpuacct", -1) | v1("cpu,cpuacct/a", 400000) | v1("cpu,cpuacct/a/b", -1),
        4,
    ),
    "v1 in a container": (
        "2:cpu,cpuacct:/docker/1/job\n",
        V1.format("/docker/1"),
        v1("cpu,cpuacct", 600000) | v1("cpu,cpuacct/job", 150000),
        2,
    ),
    "v1 unlimited": ("2:cpu,cpuacct:/\n", V1.format("/"), v1("cpu,cpuacct", -1), None),
}


@pytest.mark.parametrize(("groups", "mounts", "files", "cores"), QUOTAS.values(), ids=QUOTAS)
def test_the_least_quota_is_found(tmp_path, groups, mounts, files, cores):
    texts = {f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in files.items()}
    for name, text in (texts | {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts}).items():
        if text:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
    assert min(cgroups.cpu_quotas(tmp_path), default=None) == cores


def test_a_quota_caps_only_the_default(monkeypatch):
    monkeypatch.setattr(cgroups, "cpu_quotas", lambda: [6, 4])
    monkeypatch.delenv("REGISTRY_NUM_THREADS", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "32")
    assert (settings.default_threads(64), settings.default_threads(2)) == (4, 2)
    monkeypatch.setenv("REGISTRY_NUM_THREADS", "9")
    assert settings.default_threads(64) == 9


CORES = sorted(os.sched_getaffinity(0))[:2]
STEPS = {
    "openmp": "ctypes.CDLL(ctypes.util.find_library('gomp'))",
    "small": "ops.exp(np.ones(2))",
    "first": f"os.sched_setaffinity(0, {CORES[:1]})",
    "second": f"os.sched_setaffinity(0, {CORES[1:]})",
}


@pytest.mark.skipif(not ctypes.util.find_library("gomp"), reason="there is no libgomp")
@pytest.mark.skipif(min(len(CORES), 2, *cgroups.cpu_quotas()) < 2, reason="it needs two cores")
@pytest.mark.parametrize(
    ("steps", "caller", "workers"),
    [
        ("openmp", CORES[:1], CORES),
        ("small openmp", CORES[:1], CORES),
        ("first", CORES[:1], CORES[:1]),
        ("first openmp", CORES[:1], CORES[:1]),
        ("openmp second", CORES[1:], CORES[1:]),
    ],
)
def test_only_openmps_pin_is_looked_past(steps, caller, workers):
    code = f"""
        import ctypes.util, os, pathlib, time
        from registry.backends.native import native
        os.sched_setaffinity(0, {CORES})
        os.environ.update(OMP_PROC_BIND="true", OMP_PLACES="threads")
        {"; ".join(STEPS[each] for each in steps.split())}
        default, before = native().threads(), set(os.listdir("/proc/self/task"))
        registry.set_num_threads(2)
        ops.exp(np.ones(10**6))
        [worker] = set(os.listdir("/proc/self/task")) - before
        while ") S " not in pathlib.Path(f"/proc/self/task/{{worker}}/stat").read_text():
            time.sleep(0.01)  # it narrows its affinity for a moment as it wakes
        print(default, *(sorted(os.sched_getaffinity(each)) for each in (0, int(worker))))
    """
    output = run(code, REGISTRY_NUM_THREADS="", OMP_NUM_THREADS=8)
    assert output == f"{len(workers)} {caller} {workers}\n"
