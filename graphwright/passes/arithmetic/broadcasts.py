"""Gradients spread small tensors out and sum them up again. This keeps them small for longer."""

from __future__ import annotations

from graphwright.ir import Tensor, Value, shapes
from graphwright.ops.numeric import FULL_FLOAT
from graphwright.passes.arithmetic import sums
from graphwright.rewrite import EXACT, ROUNDING, Builder, Replacement, algebra, constant, rule


@algebra("(Mul | RealDiv)(once(BroadcastTo(x, shape)), number)", EXACT)
def scale_before_broadcast(b: Builder, x: Value, shape: Value, number: Value) -> Replacement:
    """A scalar factor is applied before a BroadcastTo."""
    # An integer that is broadcast to no elements is not divided, not even by zero.
    is_safe = number.type.shape == () and (x.dtype.is_inexact or b.root.op.name == "Mul")
    return b.BroadcastTo(b.apply(b.root.op, x, number), shape) if is_safe else None


def _compact(b: Builder, value: Value) -> Value | None:
    is_spread = value.node.op.name == "BroadcastTo" and b.may_look_through(value.node)
    return value.node.inputs[0] if is_spread else None


def _keeps_shape(b: Builder, x: Value, y: Value) -> bool:
    """Kernels broadcast over at most five axes."""
    try:
        shape = shapes.broadcast(x.type.shape, y.type.shape)
    except shapes.ShapeError:
        return False
    return shapes.same(shape, b.type.shape) and len(shape or ()) <= 5


@algebra(
    "(Mul | Add | Sub | RealDiv)(BroadcastTo(x, _), y) | (Sub | RealDiv)(x, BroadcastTo(y, _))",
    EXACT,
)
def broadcast_implicitly(b: Builder, x: Value, y: Value) -> Replacement:
    """A BroadcastTo goes where its reader would broadcast anyway."""
    is_swapped = b.root.inputs[0] is y and b.root.op.commutative
    operands = (y, x) if is_swapped else (x, y)
    return b.apply(b.root.op, *operands) if _keeps_shape(b, x, y) else None


@algebra("AddN(*terms)", EXACT, floats=ROUNDING)
def add_compact_terms(b: Builder, terms: list[Value]) -> Replacement:
    """The broadcast terms of an AddN are added while they are small."""
    small = [x for term in terms if (x := _compact(b, term))]
    full = [term for term in terms if _compact(b, term) is None]
    if not (small and full) or b.type.dtype not in FULL_FLOAT or any(map(constant, small)):
        return None
    if not all(shapes.same(x.type.shape, small[0].type.shape) for x in small[1:]):
        return None
    if not (_keeps_shape(b, full[0], small[0]) and sums.may_reorder_sum(b)):
        return None
    return b.AddV2(*(group[0] if len(group) == 1 else b.AddN(group) for group in (full, small)))


@algebra("Sum(once(Neg(x)), axes)", EXACT, floats=ROUNDING)
def negate_after_sum(b: Builder, x: Value, axes: Value) -> Replacement:
    """Sum(-x)  ->  -Sum(x)"""
    return b.Neg(b.apply(b.root.op, x, axes)) if axes.type.ints else None


@rule("SelectV2(condition, x, once(ZerosLike(x)))", EXACT)
def select_one_zero(b: Builder, condition: Value, x: Value) -> Replacement:
    """A SelectV2 takes a scalar 0 for a ZerosLike."""
    return b.SelectV2(condition, x, b.const(0)) if x.dtype in FULL_FLOAT else None


@algebra("Reshape(total := once((Sum | Mean)(x, const(axes))), _)", EXACT)
def reduce_to_shape(b: Builder, total: Value, x: Value, axes: Tensor) -> Replacement:
    """A Reshape that drops or restores the reduced axes becomes the reduction's `keep_dims`."""
    op = total.node.op
    other = b.context.workspace.op_like(op, keep_dims=not op.attr("keep_dims"))
    (result,) = b.context.workspace.inference.output_types(other, (x.type, axes.type))
    return b.apply(other, *total.node.inputs) if shapes.same(result.shape, b.type.shape) else None
