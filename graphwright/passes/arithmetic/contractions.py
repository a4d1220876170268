"""Work that a matrix product or a convolution can absorb."""

from __future__ import annotations

import numpy as np

from graphwright.ir import Tensor, Value, dtypes
from graphwright.passes.arithmetic.layout import permutation
from graphwright.rewrite import EXACT, ROUNDING, Builder, Replacement, algebra, constant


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


@algebra("(MatMul | BatchMatMul | BatchMatMulV2)(x, y)", EXACT, floats=ROUNDING)
def transpose_into_matmul(b: Builder, x: Value, y: Value) -> Replacement:
    left, right = _untransposed(b, x), _untransposed(b, y)
    if left is None and right is None:
        return None
    op = b.root.op
    flags = ("transpose_a", "transpose_b") if op.name == "MatMul" else ("adj_x", "adj_y")
    flipped = {flag: not op.attr(flag) for flag, v in zip(flags, (left, right), strict=True) if v}
    return b.like(op, left or x, right or y, **flipped)


@algebra("(Conv2D | Conv3D)(once(Mul(x, const(scale))), once(const(weights)))", ROUNDING)
def input_scale_into_filter(b: Builder, x: Value, scale: Tensor, weights: Tensor) -> Replacement:
    if scale.shape or weights.dtype not in (dtypes.FLOAT32, dtypes.FLOAT64):
        return None
    assert weights.stored is not None
    if not 1e-6 < abs(scale.array) < 1e6:
        return None
    try:
        with np.errstate(all="ignore", over="raise"):
            scaled = Tensor(weights.dtype, weights.shape, weights.stored * scale.array)
    except FloatingPointError:
        return None
    return b.apply(b.root.op, x, b.const(scaled))
