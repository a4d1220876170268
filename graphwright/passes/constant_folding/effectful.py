"""Simplifies ops with effects, which the driver never offers to rules."""

from __future__ import annotations

import functools
from collections.abc import Callable

from graphwright.analysis.effects import reads_mutable
from graphwright.ir import Node, Op, Role
from graphwright.ops.families import UPDATE
from graphwright.ops.state import Assignment
from graphwright.passes.constant_folding.neutral import is_signed_zero
from graphwright.rewrite import EXACT, Context, Rule, constant, declare, edits

MOVE_CONSTANT_INTO_LOOP = declare(
    "move_constant_into_loop",
    EXACT,
    "A small constant that enters a loop is copied into it, to fold there.",
)
SHUFFLE_ONE_ROW = declare("shuffle_one_row", EXACT, "A shuffle of at most one row goes.")
UPDATE_BY_ZERO = declare("update_by_zero", EXACT, "An update that leaves a variable as it is goes.")
_MAX_COPIED_ELEMENTS = 1024


def _move_constant_into_loop(context: Context, enter: Node) -> bool:
    tensor, (entered,) = constant(enter.inputs[0]), enter.outputs
    if tensor is None or tensor.size > _MAX_COPIED_ELEMENTS or not enter.op.attr("is_constant"):
        return False
    if not entered.users or any(reader.op.effect for reader in entered.users):
        return False
    op = context.workspace.ops.constant(tensor)
    copy = edits.add(context, f"{enter.name}/Const", op, (), [enter], enter.device)
    context.graph.replace_uses(entered, copy.outputs[0])
    return True


def _shuffle_one_row(context: Context, shuffle: Node) -> bool:
    """Each random op has a generator of its own, so no other draw changes."""
    (x,) = shuffle.inputs
    if x.type.shape is None or x.type.shape[:1] not in ((), (0,), (1,)):
        return False
    edits.replace_with_identity(context, shuffle, [x], list(shuffle.controls))
    return True


def _update_by_zero(context: Context, update: Node) -> bool:
    """Among floats, only adding -0.0 and subtracting 0.0 leave every value as it is."""
    step = constant(update.inputs[1])
    if step is None or not is_signed_zero(step, negative=update.op.name == "AssignAddVariableOp"):
        return False
    edits.replace_with_identity(context, update, (), edits.lost_dependencies(context, update, ()))
    return True


def _rewrite_for(op: Op) -> tuple[Rule, Callable[[Context, Node], bool]] | None:
    if op.name == "Enter":
        return MOVE_CONSTANT_INTO_LOOP, _move_constant_into_loop
    if op.name == "RandomShuffle":
        return SHUFFLE_ONE_ROW, _shuffle_one_row
    is_step = isinstance(op, Assignment) and op.combiner is not UPDATE and not op.output_dtypes
    return (UPDATE_BY_ZERO, _update_by_zero) if is_step else None


def simplify(context: Context) -> bool:
    """Apply these rules once, and return whether anything changed."""
    changed = False
    rewrite_for = functools.cache(_rewrite_for)
    for node in [n for n in context.graph.nodes.values() if n.op.effect and rewrite_for(n.op)]:
        found = rewrite_for(node.op)
        if not (found and node.alive) or node.role & Role.OPAQUE or reads_mutable(node):
            continue
        rule, rewrite = found
        if context.allows(rule) and rewrite(context, node):
            context.record(rule, node)
            changed = True
    return changed
