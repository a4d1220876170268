"""Strict folding mode, which is the default for kernels.

The constant folder needs the one result that TensorFlow gives on every platform, so a strict
kernel declines wherever there is none. An executor is a platform itself: within `relaxed()` the
same kernel skips those checks and computes in the operands' own precision.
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

_STRICT = ContextVar("strict", default=True)
is_strict = _STRICT.get


@contextmanager
def relaxed() -> Iterator[None]:
    """Leave strict mode, for the current thread only."""
    token = _STRICT.set(False)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        _STRICT.reset(token)


def decline(reason: str) -> None:
    """Refuse to fold. When relaxed, the kernel goes on to one of the results that are right."""
    if is_strict():
        raise Unsupported(reason)


def strict_only(check: Callable[P, None]) -> Callable[P, None]:
    """Make a check run in strict mode only."""

    @functools.wraps(check)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> None:
        if is_strict():
            check(*args, **kwargs)

    return guarded
