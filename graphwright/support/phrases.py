"""Lists and amounts, as messages spell them."""

from __future__ import annotations

from collections.abc import Sequence


def listing(names: Sequence[str], most: int = 5) -> str:
    """Joins the first few names with commas, and counts the rest."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def scaled(amount: float, unit: str = "") -> str:
    """Formats an amount to three digits, in powers of 1000, such as 1.29 GB."""
    for prefix in ("", "k", "M", "G", "T", "P", "E"):
        if amount < 999.5 or prefix == "E":
            break
        amount /= 1000
    return f"{amount:.3g} {prefix}{unit}".rstrip()


class Step(str):
    """What a progress line says of a step whose length is known."""

    done: int
    total: int

    def __new__(cls, title: str, done: int, total: int) -> Step:
        step = super().__new__(cls, f"{title}, {done + 1:,} of {total:,}")
        step.done, step.total = done, total
        return step
