"""The cores and the memory that this process may use: the machine's, within its cgroup's limits."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_ROOT = Path("/")


def core_count(root: Path = _ROOT) -> int:
    """Counts the cores that this process may run on, or has a CPU quota for, if fewer."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for group in _cgroups("cpu", root):
        numbers = _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(numbers) == 2:  # A period without a quota is no limit.
            limits.append(math.ceil(numbers[0] / numbers[1]))
    return min(limits)


def memory_bytes(root: Path = _ROOT) -> int:
    """Returns the physical memory, or the tightest limit on this process's cgroup, if lower."""
    limits = [psutil.virtual_memory().total]
    for group in _cgroups("memory", root):
        limits += _numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes")
    return min(limits)


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """Yields this process's cgroup and those above it, whose limits hold too, in v1 and v2.

    A container may see its own cgroup at the top, and the folders below it then do not exist.
    """
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(name.lstrip("/"))
            yield from (top / folder for folder in (group, *group.parents))


def _numbers(group: Path, *files: str) -> list[int]:
    """Leaves out `max` and -1, which stand for no limit."""
    return [int(word) for name in files for word in _text(group / name).split() if word.isdigit()]


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""
