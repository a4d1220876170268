"""Kernels serve two callers.

The constant folder needs the one result that TensorFlow gives on every platform, so by default a
kernel declines wherever there is none. An executor is a platform itself: within `relaxed()` the
same kernel skips those precautions and computes in the operands' own precision.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import ParamSpec

import numpy as np

from graphwright.ir import Unsupported

P = ParamSpec("P")

_CAREFUL = ContextVar("careful", default=True)
is_careful = _CAREFUL.get


@contextmanager
def relaxed() -> Iterator[None]:
    """Holds for the current thread only."""
    token = _CAREFUL.set(False)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        _CAREFUL.reset(token)


def decline(reason: str) -> None:
    """Refuse to fold. When relaxed, the kernel goes on to one of the results that are right."""
    if is_careful():
        raise Unsupported(reason)


def precaution(check: Callable[P, None]) -> Callable[P, None]:
    """Marks a check that only folding needs."""

    @functools.wraps(check)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> None:
        if is_careful():
            check(*args, **kwargs)

    return guarded
