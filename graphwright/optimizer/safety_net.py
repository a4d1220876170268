"""Keeps a fault in advice, an estimate or a report from costing the user the optimized model."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_is_removed = ContextVar("is_removed", default=False)


@contextlib.contextmanager
def under(what: str, warnings: list[str]) -> Iterator[None]:
    """An exception ends the block, and adds a warning that `what` is missing."""
    try:
        yield
    except Exception as error:
        if _is_removed.get():
            raise
        cause = f"{type(error).__name__}: {error}"
        if (warning := f"{what} failed with {cause}; the model is not affected") not in warnings:
            warnings.append(warning)


@contextlib.contextmanager
def removed() -> Iterator[None]:
    """Lets those exceptions through, for whoever is looking for them."""
    token = _is_removed.set(True)
    try:
        yield
    finally:
        _is_removed.reset(token)
