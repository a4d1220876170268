"""Folds shape arithmetic by symbolic shapes, so also where the batch size is unknown."""

from __future__ import annotations

import sys

from graphwright.ir import Shape, ShapeError, Tensor, Value, shapes
from graphwright.ops.reductions import Reduction
from graphwright.ops.sources import constant
from graphwright.rewrite import EXACT, Builder, Context, Replacement, RuleSet, apply_rules, rule
from graphwright.rewrite.patterns import one_of

_REDUCTIONS = one_of(Reduction)


def run(context: Context) -> None:
    """Apply this module's rules."""
    apply_rules(context, RULES)


def static_target(shape: Shape | None) -> list[int] | None:
    """Spell a shape as Reshape's constant operand, where -1 can stand for one size if none is 0."""
    if shape is None:
        return None
    sizes = [dim if isinstance(dim, int) else -1 for dim in shape]
    if sizes.count(-1) > 1 or (-1 in sizes and 0 in sizes) or max(sizes, default=0) >= 2**31:
        return None
    return sizes


def _broadcasts_to(full: Shape, a: Shape, b: Shape | None) -> bool:
    try:
        return shapes.same(full, shapes.broadcast(a, b))
    except ShapeError:
        return False


@rule("Reshape(Sum(gradient, axes), shape)", EXACT)
def fix_broadcast_gradient_axes(
    b: Builder, gradient: Value, axes: Value, shape: Value
) -> Replacement:
    """The Sum in a broadcast's gradient gets constant axes.

    Whether BroadcastGradientArgs lists an axis of size 1 does not matter once it is reshaped.
    """
    arguments, full = axes.node, gradient.type.shape
    if arguments.op.name != "BroadcastGradientArgs" or not b.may_look_through(arguments):
        return None
    mine, other = (arguments.inputs[i].type.items for i in (axes.index, 1 - axes.index))
    if full is None or mine is None or not _broadcasts_to(full, mine, other):
        return None
    padded = (1,) * (len(full) - len(mine)) + mine
    differing = [axis for axis, dim in enumerate(padded) if dim != full[axis]]
    if any(padded[axis] != 1 for axis in differing):
        return None
    if differing:
        gradient = b.Sum(gradient, b.indices(differing), keep_dims=len(mine) == len(full))
    return b.Reshape(gradient, shape)


@rule(f"{_REDUCTIONS}(x, axes)", EXACT)
def reduce_all_axes(b: Builder, x: Value, axes: Value) -> Replacement:
    """A reduction over as many axes as its operand has gets constant axes.

    No axis may be listed twice, so such a list holds them all.
    """
    rank = x.type.rank
    if constant(axes) or rank is None or axes.type.size != rank:
        return None
    return b.like(b.root.op, x, b.indices(range(rank)))


@rule(f"Reshape(reduced := once({_REDUCTIONS}(x, axes)), shape)", EXACT)
def reduce_to_one_element(
    b: Builder, reduced: Value, x: Value, axes: Value, shape: Value
) -> Replacement:
    """A reduction that is reshaped to one element reduces all axes.

    Each axis was either reduced or of size 1.
    """
    rank = x.type.rank
    if constant(axes) or rank is None or b.type.size != 1:
        return None
    return b.Reshape(b.like(reduced.node.op, x, b.indices(range(rank))), shape)


@rule("Reshape(x, shape)", EXACT)
def reshape_to_constant(b: Builder, x: Value, shape: Value) -> Replacement:
    """A Reshape whose result has at most one unknown size gets a constant shape."""
    target = None if constant(shape) else static_target(b.type.shape)
    return None if target is None else b.Reshape(x, b.indices(target))


@rule("Prod(once(Shape(x)), const(axes))", EXACT)
def product_of_shape_is_size(b: Builder, x: Value, axes: Tensor) -> Replacement:
    """Prod(Shape(x)) -> Size(x)"""
    if b.attr("keep_dims") or axes.type.ints not in ((0,), (-1,)):
        return None
    return b.Size(x, out_type=b.type.dtype)


@rule("(Div | FloorDiv | TruncateDiv)(top, bottom)", EXACT)
def cancel_sizes(b: Builder, top: Value, bottom: Value) -> Replacement:
    """Size(a) / Size(b) -> a constant, where the unknown sizes cancel.

    Were they 0, the division would fail.
    """
    if top.type.items is None or bottom.type.items is None or b.type.shape != ():
        return None
    ratio = shapes.quotient(top.type.items[0], bottom.type.items[0])
    return Tensor.of(ratio, b.type.dtype) if isinstance(ratio, int) and ratio < 2**31 else None


RULES = RuleSet(sys.modules[__name__])
