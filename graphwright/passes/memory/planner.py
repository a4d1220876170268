"""Finds the lowest peak that is called for, and a plan that keeps to it."""

from __future__ import annotations

from typing import NamedTuple

from graphwright.passes.memory.ordering import Schedule
from graphwright.passes.memory.simulation import Problem, Simulation
from graphwright.passes.memory.steps import Action, MemoryStep
from graphwright.passes.memory.techniques import Techniques
from graphwright.rewrite import Context

_BISECTIONS = 7
_EXTRA_TIME_FOR_A_LIMIT, _EXTRA_TIME_UNPROMPTED = 3.0, 0.25
"""The most that a plan may add, as a multiple of the graph's own time."""


class MemoryPlan(NamedTuple):
    """The steps of a run and their peak. `restores` says whether any tensor is evicted."""

    steps: list[MemoryStep]
    peak: int
    restores: bool = False


def plan(context: Context, schedule: Schedule, techniques: Techniques, limit: int) -> MemoryPlan:
    """Meet the limit if that is possible, and else bisect for the lowest peak."""
    best = MemoryPlan(
        [MemoryStep(Action.RUN, node) for node in schedule.order], schedule.liveness.peak
    )
    is_needed = best.peak > limit
    swaps = techniques.swaps and is_needed
    if not (swaps or (techniques.recomputes and (is_needed or techniques.unprompted))):
        return best
    host_bandwidth = context.target.hardware.host_bandwidth if swaps else None
    problem = Problem(schedule, techniques, host_bandwidth)
    extra = _EXTRA_TIME_FOR_A_LIMIT if is_needed else _EXTRA_TIME_UNPROMPTED

    def attempt(peak: int) -> MemoryPlan | None:
        context.check_time()
        run = Simulation(problem, peak - schedule.small_bytes, extra * problem.seconds)
        return (
            MemoryPlan(run.steps, run.peak + schedule.small_bytes, True) if run.succeeds() else None
        )

    if is_needed and (fitting := attempt(limit)):
        return fitting
    too_low = limit if is_needed else 0
    for _ in range(_BISECTIONS):
        middle = (too_low + best.peak) // 2
        if found := attempt(middle):
            best = found
        else:
            too_low = middle
    return best
