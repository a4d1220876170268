"""Removes assertions, prints and numeric checks, keeping the order that they imposed."""

from __future__ import annotations

from graphwright.analysis.effects import mark_guards
from graphwright.ir import Role
from graphwright.rewrite import Context, edits
from graphwright.rewrite.builder import inherited_attrs

_WITHOUT_RESULT = frozenset(("Assert", "PrintV2"))
_PASSING_ON = frozenset(("CheckNumerics", "CheckNumericsV2", "Print"))


def run(context: Context) -> None:
    ops = context.workspace.ops
    for node in list(context.graph.nodes.values()):
        name = node.op.name
        if name not in _WITHOUT_RESULT and name not in _PASSING_ON:
            continue
        if not node.alive or node.op.signature is None or node.role & (Role.PINNED | Role.FED):
            continue
        if not context.allows(f"strip_{name}"):
            continue
        attrs = inherited_attrs(node.op)
        if name in _PASSING_ON:
            op, kept = ops.get("Identity", {**attrs, "T": node.outputs[0].dtype}), node.inputs[:1]
        else:
            op, kept = ops.get("NoOp", attrs), []
        edits.become(context, node, op, kept, edits.lost_dependencies(context, node, kept))
        context.record(f"strip_{name}", node)
    if context.fired and context.function:  # Its arguments may no longer come before any effect.
        mark_guards(context.graph, context.workspace.effects, context.function.arguments)
