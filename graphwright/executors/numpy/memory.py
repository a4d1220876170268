"""Tracks who holds an array, and how much memory a session's arrays take."""

from __future__ import annotations

import functools
import sys
import weakref
from typing import Any

import numpy as np

from graphwright.executors.setup import MemoryStats

_NEGLIGIBLE_BYTES = 256


def _holders(items: list[Any], index: int) -> tuple[int, int]:
    base = items[index].base
    return sys.getrefcount(items[index]), sys.getrefcount(base)


# Measured, because how many references a call itself adds depends on the interpreter.
_ALONE, _BASE_ALONE = _holders([np.empty(1)[:]], 0)


def is_exclusive(items: list[Any], index: int) -> bool:
    """Whether `items` alone can see this array's memory, so that it may be overwritten."""
    holders, base_holders = _holders(items, index)
    x = items[index]
    if holders != _ALONE or not x.flags.writeable or not x.flags.c_contiguous:
        return False
    if x.base is None:
        return True
    return base_holders == _BASE_ALONE and type(x.base) is np.ndarray and x.base.flags.owndata


class MemoryTracker:
    """Counts each buffer that a kernel allocates until its last view is gone.

    Constants and feeds are read-only, and are not counted; nor is a kernel's scratch space.
    """

    def __init__(self) -> None:
        self._buffers: dict[int, weakref.ref[Any]] = {}
        self._current = self._peak = 0

    def enter(self, x: Any) -> None:
        """Count an array's buffer, unless it is counted already."""
        if x.nbytes < _NEGLIGIBLE_BYTES or not x.flags.writeable:
            return
        owner = x.base if type(x.base) is np.ndarray else x
        if (key := id(owner)) not in self._buffers:
            release = functools.partial(self._release, key, owner.nbytes)
            self._buffers[key] = weakref.ref(owner, release)
            self._current += owner.nbytes
            self._peak = max(self._peak, self._current)

    def _release(self, key: int, size: int, _: object) -> None:
        del self._buffers[key]
        self._current -= size

    def stats(self) -> MemoryStats:
        """Report the current and the peak total."""
        return MemoryStats(self._current, self._peak)
