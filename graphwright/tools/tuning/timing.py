"""Times two graphs alternately, so that both meet the same noise."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

_LEAST_ROUNDS = 7


class Race(NamedTuple):
    """Medians, and whether the speedup is significant."""

    speedup: float
    is_won: bool
    old_seconds: float
    new_seconds: float


def race(old: Callable[[], object], new: Callable[[], object], seconds: float) -> Race:
    """Time `new` against `old`."""
    for step in (old, new, old, new):  # The first runs compile.
        step()
    ratios, end = list[float](), time.monotonic() + seconds
    rounds = []
    while len(ratios) < _LEAST_ROUNDS or time.monotonic() < end:
        # Each goes first as often, as the second finds the caches warm.
        pair = (old, new) if len(ratios) % 2 else (new, old)
        times = dict(zip(pair, map(timed, pair), strict=True))
        rounds.append((times[old], times[new]))
        ratios.append(times[old] / times[new])
        if len(ratios) >= 3 and max(ratios) < 0.7:
            break
    wins, median = sum(ratio > 1 for ratio in ratios), statistics.median(ratios)
    # A sign test at 95%: by chance, the wins stay within sqrt(n) of n / 2.
    is_won = median > 1.02 and wins - len(ratios) / 2 >= len(ratios) ** 0.5
    return Race(median, is_won, *map(statistics.median, zip(*rounds, strict=True)))


def timed(step: Callable[[], object]) -> float:
    """Return the seconds that a call takes."""
    start = time.perf_counter()
    step()
    return time.perf_counter() - start
