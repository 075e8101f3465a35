"""How many of this machine's cores, and how much of its memory, the process may use."""

import math
import os
from pathlib import Path

import psutil

THREADS = "OMP_NUM_THREADS"
_CGROUP = Path("/sys/fs/cgroup")


def usable_cores(*, shared_by: int = 1) -> int:
    """Return one process's share of the cores that the affinity and a container allow, up to `OMP_NUM_THREADS`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _numbers_in("cpu.max") or _numbers_in("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    # With no quota there is only the period.
    if len(quota) == 2:
        cores = min(cores, math.ceil(quota[0] / quota[1]))
    share = max(cores // shared_by, 1)
    # The variable may list a number for each level of nesting.
    threads = os.environ.get(THREADS, "").partition(",")[0].strip()
    return min(share, int(threads) or share) if threads.isdecimal() else share


def usable_memory() -> int:
    """Return the machine's memory in bytes, or its container's limit."""
    return min([psutil.virtual_memory().total, *_numbers_in("memory.max", "memory/memory.limit_in_bytes")])


def _numbers_in(*names: str) -> list[int]:
    """Return the limits in the control group's files. "max" and -1, which stand for no limit, are left out."""
    words = [word for name in names if (_CGROUP / name).exists() for word in (_CGROUP / name).read_text().split()]
    return [int(word) for word in words if word.isdigit()]
