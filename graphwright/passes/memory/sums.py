"""Splits an AddN, which holds all operands at once, into a chain that takes each as it comes."""

from __future__ import annotations

from graphwright.analysis.effects import reads_mutable
from graphwright.ir import Node, Role
from graphwright.passes.memory.ordering import Schedule
from graphwright.rewrite import EXACT, ROUNDING, Builder, Context, declare, edits

SPLIT_SUM = declare(
    "split_sum",
    EXACT,
    "An AddN adds its terms as they arrive, so that fewer are alive.",
    floats=ROUNDING,
)
_WORTHWHILE = 0.1
"""The share of the peak that the operands must make up."""


def split(context: Context, schedule: Schedule) -> bool:
    """Split the sums that matter to the peak, and say whether there were any."""
    position = {node: index for index, node in enumerate(schedule.order)}
    chosen = [node for node in schedule.order if _is_worth_splitting(context, schedule, node)]
    for node in chosen:
        b = Builder(context, node)
        total, *middle, last = sorted(node.inputs, key=lambda value: position[value.node])
        for term in middle:
            total = b.AddV2(total, term)
        edits.replace_op(context, node, total.node.op, [total, last], list(node.controls))
        context.record(SPLIT_SUM, node)
    return bool(chosen)


def _is_worth_splitting(context: Context, schedule: Schedule, node: Node) -> bool:
    if node.op.name != "AddN" or len(node.inputs) < 3:
        return False
    dtype = node.outputs[0].dtype
    if not (dtype.is_float or dtype.is_integer) or reads_mutable(node) or node.role & Role.OPAQUE:
        return False
    buffers = {schedule.large[value] for value in node.inputs if value in schedule.large}
    total_bytes = sum(buffer.size for buffer in buffers if buffer.last < len(schedule.order))
    if len(buffers) < 3 or total_bytes < _WORTHWHILE * schedule.estimate.peak_bytes:
        return False
    return context.allows(SPLIT_SUM, [] if dtype.is_integer else [node])
