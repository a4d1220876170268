"""Decides which loop-invariant nodes may be hoisted, and hoists them out of Switch/Merge loops."""

from __future__ import annotations

from collections.abc import Sequence

from graphwright.analysis.effects import reads_mutable
from graphwright.ir import Node, Taint, TensorType, Value, shapes
from graphwright.ops.control_flow import Enter
from graphwright.rewrite import EXACT, Context, constant, declare, edits

HOIST_INVARIANT = declare(
    "hoist_invariant", EXACT, "Work that is the same in every iteration moves out of its loop."
)
_SMALL_BYTES = 1024


def is_movable(context: Context, node: Node) -> bool:
    """Whether the node is pure float work that may leave its loop."""
    op = node.op
    if op.effect or op.functions or op.name == "Identity" or "_class" in op.attrs:
        return False
    if node.role or context.workspace.role_of(op) or not node.inputs or len(node.outputs) != 1:
        return False
    # Index arithmetic costs less than carrying its result, and compilers need to see it.
    return op.output_dtypes[0].is_float


def is_small_constant(value: Value) -> bool:
    """Whether the value is a constant that is cheap to clone along with its reader."""
    tensor = constant(value)
    return tensor is not None and tensor.stored_bytes <= _SMALL_BYTES and not value.node.role


def is_plain_identity(node: Node) -> bool:
    """Whether the node is an Identity without an effect or a role."""
    return node.op.name == "Identity" and not node.op.effect and not node.role


def cannot_fail(node: Node, operands: Sequence[TensorType]) -> bool:
    """Whether the node is safe to speculate: hoisted work also runs when the loop does not."""
    op = node.op
    if not all(operand.dtype.is_float for operand in operands):
        return False
    if op.name == "MatMul":
        a, b = (operand.shape or () for operand in operands)
        if (len(a), len(b)) != (2, 2):
            return False
        return shapes.same((a[not op.attr("transpose_a")],), (b[op.attr("transpose_b")],))
    if op.elementwise and len(operands) == 2:
        left, right = (operand.shape for operand in operands)
        return () in (left, right) or shapes.same(left, right)
    return op.elementwise and len(operands) == 1


def hoist_from_frames(context: Context) -> None:
    """Move each node that reads only loop constants, and cannot fail, into the outer frame.

    `Mul(Enter(a), Enter(b))` becomes `Identity(Enter(Mul(a, b)))`. The Identity keeps the name,
    and the control inputs that tie the value to an iteration.
    """
    for node in [node for node in context.graph.ordered() if node.taints & Taint.FRAME]:
        if not node.alive or not is_movable(context, node) or reads_mutable(node):
            continue
        context.check_time()
        origins = [x.node.inputs[0] if is_plain_identity(x.node) else x for x in node.inputs]
        enters = [value.node for value in origins if _is_constant_enter(value.node)]
        is_invariant = enters and all(x.node in enters or is_small_constant(x) for x in origins)
        if is_invariant and cannot_fail(node, [value.type for value in node.inputs]):
            _move_out(context, node, origins, enters)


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
    context.record(HOIST_INVARIANT, node)
