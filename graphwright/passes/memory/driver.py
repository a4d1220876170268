"""Follows the graph's hints, and then searches for a plan under which the peak fits."""

from __future__ import annotations

from typing import NamedTuple

from graphwright.passes.memory import hints, steps, sums
from graphwright.passes.memory.budget import Budget
from graphwright.passes.memory.ordering import Schedule
from graphwright.passes.memory.simulation import Problem, Simulation
from graphwright.passes.memory.steps import Action, MemoryStep
from graphwright.passes.memory.techniques import Techniques
from graphwright.rewrite import Context

_MOST_ROUNDS = 3
_WORTHWHILE = 0.95
"""Without a limit to meet, the peak must fall to this share."""
_BISECTIONS = 7
_EXTRA_TIME_FOR_A_LIMIT, _EXTRA_TIME_UNPROMPTED = 3.0, 0.25
"""The most that a plan may add, as a multiple of the graph's own time."""


def save_memory(context: Context, techniques: Techniques, has_hints: bool) -> None:
    """Lower the graph's peak memory by the allowed techniques."""
    budget = Budget(context)
    if has_hints:
        schedule = Schedule(budget.estimate())
        steps.apply_plan(context, schedule, hints.plan(context, schedule, techniques))
        hints.clear(context)
    if techniques.lowers_peak:
        _lower_peak(context, budget, techniques)


def _lower_peak(context: Context, budget: Budget, techniques: Techniques) -> None:
    """Plan and estimate again in rounds, as control edges hold TensorFlow only loosely."""
    estimate = budget.estimate()
    for _ in range(_MOST_ROUNDS):
        before, limit = estimate.peak_bytes, budget.limit(estimate)
        if before <= limit and not techniques.unprompted:
            break
        if techniques.schedules and sums.split(context, Schedule(estimate)):
            estimate = budget.estimate()
        schedule = Schedule(estimate)
        plan = _plan(context, schedule, techniques, limit)
        is_better = plan.peak < (before if before > limit else _WORTHWHILE * before)
        if not is_better or not (techniques.schedules or plan.restores):
            break
        steps.apply_plan(context, schedule, plan.steps, tightly=True)
        estimate = budget.estimate()
        if plan.peak > limit or not limit < estimate.peak_bytes < before:
            break
    budget.pass_to_callees(estimate)


class _MemoryPlan(NamedTuple):
    """The steps of a run and their peak. `restores` says whether any tensor is evicted."""

    steps: list[MemoryStep]
    peak: int
    restores: bool = False


def _plan(context: Context, schedule: Schedule, techniques: Techniques, limit: int) -> _MemoryPlan:
    """Meet the limit if that is possible, and else bisect for the lowest peak."""
    plain = [MemoryStep(Action.RUN, node) for node in schedule.order]
    best = _MemoryPlan(plain, schedule.liveness.peak)
    is_needed = best.peak > limit
    swaps = techniques.swaps and is_needed
    if not (swaps or (techniques.recomputes and (is_needed or techniques.unprompted))):
        return best
    host_bandwidth = context.target.hardware.host_bandwidth if swaps else None
    problem = Problem(schedule, techniques, host_bandwidth)
    extra = _EXTRA_TIME_FOR_A_LIMIT if is_needed else _EXTRA_TIME_UNPROMPTED

    def attempt(peak: int) -> _MemoryPlan | None:
        context.check_time()
        run = Simulation(problem, peak - schedule.small_bytes, extra * problem.seconds)
        if not run.succeeds():
            return None
        return _MemoryPlan(run.steps, run.peak + schedule.small_bytes, restores=True)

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
