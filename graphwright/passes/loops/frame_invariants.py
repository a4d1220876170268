"""Moves work that is the same in every iteration out of a Switch/Merge loop's frame.

    Enter(a), Enter(b) -> Mul      becomes      Mul(a, b) -> Enter -> Identity

The Identity keeps the name, and the control inputs that tie the value to an iteration.
"""

from __future__ import annotations

from graphwright.analysis.effects import reads_mutable
from graphwright.ir import Node, Taint, Value
from graphwright.ops.control_flow import Enter
from graphwright.passes.loops import movable
from graphwright.rewrite import Context, edits


def hoist(context: Context) -> None:
    for node in [node for node in context.graph.ordered() if node.taints & Taint.FRAME]:
        if not node.alive or not movable.is_movable(context, node) or reads_mutable(node):
            continue
        context.check_time()
        origins = [_behind_identity(value) for value in node.inputs]
        enters = [value.node for value in origins if _is_constant_enter(value.node)]
        if (
            enters
            and all(value.node in enters or movable.is_small_constant(value) for value in origins)
            and movable.cannot_fail(node, [value.type for value in node.inputs])
        ):
            _move_out(context, node, origins, enters)


def _behind_identity(value: Value) -> Value:
    return value.node.inputs[0] if movable.is_plain_identity(value.node) else value


def _is_constant_enter(node: Node) -> bool:
    op = node.op
    return isinstance(op, Enter) and op.name == "Enter" and op.is_constant and not node.role


def _move_out(context: Context, node: Node, origins: list[Value], enters: list[Node]) -> None:
    outer_frame = edits.anchors(context, enters[0].inputs)
    operands = [
        value.node.inputs[0]
        if value.node in enters
        else edits.add(context, value.node.name, value.node.op, (), outer_frame).outputs[0]
        for value in origins
    ]
    waits = [control for enter in enters for control in enter.controls]
    moved = edits.add(context, f"{node.name}/hoisted", node.op, operands, waits, node.device)
    attrs = {key: value for key, value in enters[0].op.attrs.items() if key != "_class"}
    op = context.workspace.ops.get("Enter", {**attrs, "T": node.outputs[0].dtype})
    entered = edits.add(context, f"{node.name}/Enter", op, moved.outputs, (), node.device)

    inside = [node, *(value.node for value in (*node.inputs, *origins) if value.node not in enters)]
    pivots = [control for source in inside for control in source.controls]
    edits.replace_with_identity(context, node, entered.outputs, pivots)
    for enter in enters:
        if enter.alive and not enter.has_readers and not enter.control_successors:
            context.graph.remove(enter)
    context.record(movable.HOIST_INVARIANT, node)
