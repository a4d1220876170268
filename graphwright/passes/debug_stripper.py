"""Removes assertions, prints and numeric checks, keeping the order that they imposed."""

from __future__ import annotations

from graphwright.analysis.effects import mark_taints
from graphwright.ir import Role
from graphwright.ops import names_of
from graphwright.ops.sources import Debugging
from graphwright.rewrite import EXACT, Context, declare, edits

_RULES = {
    name: declare(f"strip_{name}", EXACT, f"{name} becomes a NoOp, or an Identity of its operand.")
    for name in names_of(Debugging)
}


def run(context: Context) -> None:
    """Replace each debugging op by a NoOp or an Identity with the same dependencies."""
    for node in list(context.graph.nodes.values()):
        rule = _RULES.get(node.op.name)
        if rule and node.alive and not node.role & Role.OPAQUE and context.allows(rule):
            kept = node.inputs[: len(node.outputs)]
            controls = edits.lost_dependencies(context, node, kept)
            edits.replace_with_identity(context, node, kept, controls)
            context.record(rule, node)
    if context.fired and context.function:  # Its arguments may no longer come before any effect.
        mark_taints(context.graph, context.workspace.effects, context.function.arguments)
