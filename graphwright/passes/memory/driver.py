"""Follows the graph's hints, and then plans and estimates in rounds until the peak fits."""

from __future__ import annotations

from graphwright.passes.memory import hints, planner, steps, sums
from graphwright.passes.memory.budget import Budget
from graphwright.passes.memory.ordering import Schedule
from graphwright.passes.memory.techniques import Techniques
from graphwright.rewrite import Context

_MOST_ROUNDS = 3
_WORTHWHILE = 0.95
"""Without a limit to meet, the peak must fall to this share."""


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
        plan = planner.plan(context, schedule, techniques, limit)
        is_better = plan.peak < (before if before > limit else _WORTHWHILE * before)
        if not is_better or not (techniques.schedules or plan.restores):
            break
        steps.apply_plan(context, schedule, plan.steps, tightly=True)
        estimate = budget.estimate()
        if plan.peak > limit or not limit < estimate.peak_bytes < before:
            break
    budget.pass_to_callees(estimate)
