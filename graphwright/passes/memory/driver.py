"""Follows the graph's hints, and then plans and estimates in rounds until the peak fits."""

from __future__ import annotations

from graphwright.passes.memory import marks, planner, steps, sums
from graphwright.passes.memory.goals import Goal
from graphwright.passes.memory.ordering import Schedule
from graphwright.passes.memory.techniques import Means
from graphwright.rewrite import Context

_MOST_ROUNDS = 3
_WORTHWHILE = 0.95
"""Without a limit to meet, the peak must fall to this share."""


def save_memory(context: Context, means: Means, has_hints: bool) -> None:
    """Lower the graph's peak memory by the allowed techniques."""
    goal = Goal(context)
    if has_hints:
        schedule = Schedule(goal.estimate())
        steps.carry_out(context, schedule, marks.plan(context, schedule, means))
        marks.clear(context)
    if means.looks_at_the_peak:
        _lower_peak(context, goal, means)


def _lower_peak(context: Context, goal: Goal, means: Means) -> None:
    """Control edges hold TensorFlow only loosely to a plan, so the result is estimated again."""
    estimate = goal.estimate()
    for _ in range(_MOST_ROUNDS):
        before, limit = estimate.peak_bytes, goal.limit(estimate)
        if before <= limit and not means.unprompted:
            break
        if means.schedules and sums.split(context, Schedule(estimate)):
            estimate = goal.estimate()
        schedule = Schedule(estimate)
        plan = planner.plan(context, schedule, means, limit)
        is_better = plan.peak < (before if before > limit else _WORTHWHILE * before)
        if not is_better or not (means.schedules or plan.recalls):
            break
        steps.carry_out(context, schedule, plan.steps, tightly=True)
        estimate = goal.estimate()
        if plan.peak > limit or not limit < estimate.peak_bytes < before:
            break
    goal.share_with_functions(estimate)
