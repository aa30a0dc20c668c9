import os
import subprocess
import sys

import pytest

from onnxprune import limits

V1 = "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/"
CASES = {
    "no control groups": ("", {}, 16, None),
    "version 2, no limit": ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 16, None),
    "version 2": ("0::/", {"cpu.max": "250000 100000", "memory.max": "4096"}, 2, 4096),
    "under a core": ("0::/", {"cpu.max": "50000 100000"}, 1, None),
    "more than the affinity": ("0::/", {"cpu.max": "6400000 100000"}, 16, None),
    "a stricter parent": (
        "0::/pod/job",
        {"pod/cpu.max": "3000 1000", "pod/job/cpu.max": "8000 1000", "pod/memory.high": "512"},
        3,
        512,
    ),
    "version 1, mounted as the root": (
        V1,
        {
            "cpu/cpu.cfs_quota_us": "400000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "2048",
        },
        4,
        2048,
    ),
    "version 1, no limit": (
        V1,
        {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"},
        16,
        None,
    ),
}


@pytest.mark.skipif(not hasattr(os, "sysconf"), reason="control groups are Linux's")
@pytest.mark.parametrize(("groups", "files", "threads", "memory"), CASES.values(), ids=CASES)
def test_the_strictest_limit_applies(tmp_path, monkeypatch, groups, files, threads, memory):
    for name, text in (files | {"membership": groups} if groups else {}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(limits, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert (limits.usable_threads(), limits.usable_memory_bytes()) == (threads, memory or machine)


def test_blas_threads_are_told_not_to_spin_before_numpy_loads(monkeypatch):
    monkeypatch.delenv("OPENBLAS_THREAD_TIMEOUT", raising=False)
    code = "import os, sys, onnxprune"
    code += "; print(os.getenv('OPENBLAS_THREAD_TIMEOUT'), 'numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "16 False\n"
