"""The cores and memory that this process may use, which in a container are not the machine's."""

import contextlib
import ctypes
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

MEMBERSHIP = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")
# From glibc's malloc.h.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4


def usable_threads() -> int:
    """A quota is rounded down, since threads that wait for each other suffer from throttling."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    cores = len(allowed) if allowed else os.cpu_count() or 1
    for folder in _groups("cpu"):
        for files in (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")):
            if len(numbers := _numbers(folder, *files)) == 2:
                cores = min(cores, math.floor(numbers[0] / numbers[1]))
    return max(cores, 1)


def usable_memory_bytes() -> int:
    """The least of the machine's memory and every limit on it; `sys.maxsize` if none is known."""
    limits = [sys.maxsize]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for folder in _groups("memory"):
        limits += _numbers(folder, "memory.max", "memory.high", "memory.limit_in_bytes")
    return min(limits)


def return_freed_memory() -> None:
    """glibc keeps what threads have freed, where the next phase's large arrays cannot use it."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """For work that makes the same large arrays over and over.

    glibc would return each to the system, and fault its pages in again. Afterwards the limits are
    those to which it adapts by itself.
    """

    def limit(mapped_from: int, trimmed_from: int, most_mapped: int) -> None:
        with contextlib.suppress(AttributeError, OSError, TypeError):
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(M_MMAP_THRESHOLD, mapped_from)
            mallopt(M_TRIM_THRESHOLD, trimmed_from)
            mallopt(M_MMAP_MAX, most_mapped)

    limit(2**25, 2**31 - 1, 0)
    try:
        yield
    finally:
        limit(2**25, 2**26, 2**16)
        return_freed_memory()


def _groups(controller: str) -> Iterator[Path]:
    """Our control group and those above it, in version 1 and 2.

    A container may see its own group mounted as the root, so some of these may not exist.
    """
    for line in _text(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = CGROUPS / controller if controllers else CGROUPS
            group = PurePosixPath(path.lstrip("/"))
            yield from (mount / level for level in (group, *group.parents))


def _numbers(folder: Path, *files: str) -> list[int]:
    """The kernel writes "max" or -1 for no limit."""
    words = [word for name in files for word in _text(folder / name).split()]
    return [int(word) for word in words if word.isdecimal()]


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""
