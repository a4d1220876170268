"""Decides which loop-invariant nodes are worth hoisting, and safe to run speculatively."""

from __future__ import annotations

from collections.abc import Sequence

from graphwright.ir import Node, TensorType, Value, shapes
from graphwright.rewrite import EXACT, Context, constant, declare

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
