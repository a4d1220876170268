"""Finds the lowest peak that is called for, and a plan that keeps to it."""

from __future__ import annotations

from typing import NamedTuple

from graphwright.passes.memory.ordering import Schedule
from graphwright.passes.memory.simulation import Simulation, Terms
from graphwright.passes.memory.steps import Action, Step
from graphwright.passes.memory.techniques import Means
from graphwright.rewrite import Context

_BISECTIONS = 7
_EXTRA_TIME_FOR_A_LIMIT, _EXTRA_TIME_UNPROMPTED = 3.0, 0.25
"""The most that a plan may add, as a multiple of the graph's own time."""


class Plan(NamedTuple):
    steps: list[Step]
    peak: int
    recalls: bool = False


def plan(context: Context, schedule: Schedule, means: Means, limit: int) -> Plan:
    best = Plan([Step(Action.RUN, node) for node in schedule.order], schedule.liveness.peak)
    is_needed = best.peak > limit
    swaps = means.swaps and is_needed
    if not (swaps or (means.recomputes and (is_needed or means.unprompted))):
        return best
    host_bandwidth = context.target.hardware.host_bandwidth if swaps else None
    terms = Terms(schedule, means, host_bandwidth)
    extra = _EXTRA_TIME_FOR_A_LIMIT if is_needed else _EXTRA_TIME_UNPROMPTED

    def attempt(peak: int) -> Plan | None:
        context.check_time()
        run = Simulation(terms, peak - schedule.small_bytes, extra * terms.seconds)
        return Plan(run.steps, run.peak + schedule.small_bytes, True) if run.succeeds() else None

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
