"""Which ops the ONNX back end has a form for. Loading it to ask would double a small run's time."""

from __future__ import annotations

import functools
from pathlib import Path

FILE = Path(__file__).with_suffix(".txt")


@functools.cache
def lowered() -> frozenset[str]:
    """The names of those ops. One may still be refused for its types or attributes."""
    return frozenset(FILE.read_text(encoding="utf-8").partition("\n")[2].split())
