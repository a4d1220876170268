"""Loop-invariant code motion for Switch/Merge loops.

    Enter(a), Enter(b) -> Mul      becomes      Mul(a, b) -> Enter -> Identity

The Identity keeps the name, and the control inputs that tie the value to an iteration.
"""

from __future__ import annotations

from graphwright.analysis.effects import reads_mutable
from graphwright.ir import Node, Taint, Value
from graphwright.ops.control_flow import Enter
from graphwright.passes.loops import hoisting
from graphwright.rewrite import Context, edits


def hoist(context: Context) -> None:
    """Move each node that reads only loop constants, and cannot fail, into the outer frame."""
    for node in [node for node in context.graph.ordered() if node.taints & Taint.FRAME]:
        if not node.alive or not hoisting.is_movable(context, node) or reads_mutable(node):
            continue
        context.check_time()
        origins = [_skip_plain_identity(value) for value in node.inputs]
        enters = [value.node for value in origins if _is_constant_enter(value.node)]
        if (
            enters
            and all(value.node in enters or hoisting.is_small_constant(value) for value in origins)
            and hoisting.cannot_fail(node, [value.type for value in node.inputs])
        ):
            _move_out(context, node, origins, enters)


def _skip_plain_identity(value: Value) -> Value:
    return value.node.inputs[0] if hoisting.is_plain_identity(value.node) else value


def _is_constant_enter(node: Node) -> bool:
    op = node.op
    return isinstance(op, Enter) and op.is_constant and not op.is_ref_form and not node.role


def _move_out(context: Context, node: Node, origins: list[Value], enters: list[Node]) -> None:
    outer_frame = edits.anchors(context, enters[0].inputs)
    operands = [
        value.node.inputs[0]
        if value.node in enters
        else edits.add(context, value.node.name, value.node.op, (), outer_frame).outputs[0]
        for value in origins
    ]
    controls = [control for enter in enters for control in enter.controls]
    moved = edits.add(context, f"{node.name}/hoisted", node.op, operands, controls, node.device)
    attrs = {key: value for key, value in enters[0].op.attrs.items() if key != "_class"}
    op = context.workspace.ops.get("Enter", {**attrs, "T": node.outputs[0].dtype})
    entered = edits.add(context, f"{node.name}/Enter", op, moved.outputs, (), node.device)

    inside = [node, *(value.node for value in (*node.inputs, *origins) if value.node not in enters)]
    pivots = [control for source in inside for control in source.controls]
    edits.replace_with_identity(context, node, entered.outputs, pivots)
    for enter in enters:
        if enter.alive and not enter.has_readers and not enter.control_successors:
            context.graph.remove(enter)
    context.record(hoisting.HOIST_INVARIANT, node)
