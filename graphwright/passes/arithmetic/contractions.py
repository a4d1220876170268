"""Transposes that a matrix product can absorb."""

from __future__ import annotations

from graphwright.ir import Value
from graphwright.passes.arithmetic.layout import permutation
from graphwright.rewrite import EXACT, ROUNDING, Builder, Replacement, algebra, constant

_PRODUCT = "(MatMul | BatchMatMul)"


def _untransposed(b: Builder, value: Value) -> Value | None:
    """x, if the value is x with its last two axes swapped."""
    node = value.node
    if node.op.name != "Transpose" or not b.may_look_through(node):
        return None
    order = constant(node.inputs[1])
    axes = None if order is None else permutation(order)
    if axes is None or axes != (*range(len(axes) - 2), len(axes) - 1, len(axes) - 2):
        return None
    return node.inputs[0]


@algebra(
    f"{_PRODUCT}(x := Transpose(*_), y) | {_PRODUCT}(x, y := Transpose(*_))", EXACT, floats=ROUNDING
)
def transpose_into_matmul(b: Builder, x: Value, y: Value) -> Replacement:
    """A Transpose of an operand's last two axes becomes the product's flag."""
    left, right = _untransposed(b, x), _untransposed(b, y)
    if left is None and right is None:
        return None
    op = b.root.op
    flags = ("transpose_a", "transpose_b") if op.name == "MatMul" else ("adj_x", "adj_y")
    flipped = {flag: not op.attr(flag) for flag, v in zip(flags, (left, right), strict=True) if v}
    return b.like(op, left or x, right or y, **flipped)
