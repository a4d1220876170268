"""Lowers a graph's peak memory by scheduling, recomputing and swapping to the host.

`ordering` finds a frugal order for the nodes. `planner` or `marks` add the steps that bring
back what was let go, `steps` builds those, and `waits` holds TensorFlow to the order.
"""

from __future__ import annotations

from graphwright.ir import Node
from graphwright.ops.traits import costs, kernels
from graphwright.passes.memory import marks, planner, steps, sums
from graphwright.passes.memory.goals import Goal, Means
from graphwright.passes.memory.ordering import Schedule
from graphwright.rewrite import EXACT, Context, declare, edits

REMOVE_SWAP = declare("remove_swap", EXACT, "A swap goes on a CPU, which has no kernel for it.")
_MOST_ROUNDS = 3
_WORTHWHILE = 0.95
"""Without a limit to meet, the peak must fall to this share."""


def run(context: Context) -> None:
    means, nodes = Means.of(context), context.graph.nodes.values()
    ops = {node.op for node in nodes}
    if any(op.name in (costs.SWAP_OUT, costs.SWAP_IN) for op in ops):
        _drop_swaps_on_cpu(context, list(nodes))
    is_annotated = any(map(marks.is_annotated, ops))
    if not is_annotated and not means.looks_at_the_peak:
        return
    goal = Goal(context)
    if is_annotated:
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


def _drop_swaps_on_cpu(context: Context, nodes: list[Node]) -> None:
    """A CPU has no kernels for them."""
    for node in nodes:
        is_swap = node.op.name in (costs.SWAP_OUT, costs.SWAP_IN) and node.op.signature
        is_on_cpu = "cpu" in (context.target.device, kernels.kind_of(node.device))
        if is_swap and is_on_cpu and node.alive and context.allows(REMOVE_SWAP):
            edits.replace_with_value(context, node, node.inputs[0])
            context.record(REMOVE_SWAP, node)
