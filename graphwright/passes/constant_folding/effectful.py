"""Simplifies ops with effects, which the driver never offers to rules."""

from __future__ import annotations

from collections.abc import Callable

from graphwright.analysis.effects import reads_mutable
from graphwright.ir import Node, Role
from graphwright.passes.constant_folding.neutral import is_signed_zero
from graphwright.rewrite import Context, constant, edits
from graphwright.rewrite.builder import inherited_attrs

_MAX_COPIED_ELEMENTS = 1024


def move_constant_into_loop(context: Context, enter: Node) -> bool:
    """Readers of a small constant through an Enter get a copy inside the frame, which can fold."""
    tensor, (entered,) = constant(enter.inputs[0]), enter.outputs
    if tensor is None or tensor.size > _MAX_COPIED_ELEMENTS or not enter.op.attr("is_constant"):
        return False
    if not entered.users or any(reader.op.effect for reader in entered.users):
        return False
    op = context.workspace.ops.constant(tensor)
    copy = edits.add(context, f"{enter.name}/Const", op, (), [enter], enter.device)
    context.graph.replace_uses(entered, copy.outputs[0])
    return True


def shuffle_one_row(context: Context, shuffle: Node) -> bool:
    """Each random op has a generator of its own, so no other draw changes."""
    (x,) = shuffle.inputs
    if x.type.shape is None or x.type.shape[:1] not in ((), (0,), (1,)):
        return False
    op = context.workspace.ops.get("Identity", {**inherited_attrs(shuffle.op), "T": x.dtype})
    edits.become(context, shuffle, op, [x], list(shuffle.controls))
    return True


def update_by_zero(context: Context, update: Node) -> bool:
    """Among floats, only adding -0.0 and subtracting 0.0 leave every value as it is."""
    step = constant(update.inputs[1])
    if step is None or not is_signed_zero(step, negative=update.op.name == "AssignAddVariableOp"):
        return False
    op = context.workspace.ops.get("NoOp", inherited_attrs(update.op))
    edits.become(context, update, op, (), edits.lost_dependencies(context, update, ()))
    return True


REWRITES: dict[str, Callable[[Context, Node], bool]] = {
    "Enter": move_constant_into_loop,
    "RandomShuffle": shuffle_one_row,
    "AssignAddVariableOp": update_by_zero,
    "AssignSubVariableOp": update_by_zero,
}


def simplify(context: Context) -> bool:
    """Returns whether anything changed."""
    changed = False
    for node in [node for node in context.graph.nodes.values() if node.op.name in REWRITES]:
        is_free = node.alive and node.op.signature and not node.role & (Role.PINNED | Role.FED)
        rewrite = REWRITES[node.op.name]
        is_open = is_free and not reads_mutable(node) and context.allows(rewrite.__name__)
        if is_open and rewrite(context, node):
            context.record(rewrite.__name__, node)
            changed = True
    return changed
