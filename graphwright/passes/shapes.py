"""Folds shape arithmetic by symbolic shapes, so also where the batch size is unknown."""

from __future__ import annotations

import sys
from collections.abc import Iterable

from graphwright.ir import Node, Role, Shape, ShapeError, Taint, Tensor, Value, shapes
from graphwright.ir.dtypes import INT32, INT64
from graphwright.ops.reductions import Reduction
from graphwright.ops.sources import constant
from graphwright.rewrite import (
    EXACT,
    Builder,
    Context,
    Replacement,
    RuleSet,
    apply_rules,
    commit,
    declare,
    edits,
    rule,
)
from graphwright.rewrite.patterns import one_of
from graphwright.rewrite.sizes import Sizes, static_target

_REDUCTIONS = one_of(Reduction)


SHARE_SIZES = declare(
    "share_sizes", EXACT, "Each unknown size is read once, from the first tensor that has it."
)


def run(context: Context) -> None:
    """Apply this module's rules, and share what is left of the shape arithmetic."""
    apply_rules(context, RULES)
    if context.allows(SHARE_SIZES):
        _share_sizes(context)


def _sizes_in(node: Node) -> Shape | None:
    """The sizes that a node computes, if that is all that it does and some are unknown."""
    if len(node.outputs) != 1 or node.role or node.op.effect or node.op.functions:
        return None
    known = node.outputs[0].type
    is_unknown = known.items and known.ints is None and known.dtype in (INT32, INT64)
    return known.items if is_unknown and known.rank in (0, 1) else None


def _resolved_target(node: Node) -> Shape | None:
    """The result of a Reshape that could skip the reshape before it, were it not for a -1."""
    if node.op.name != "Reshape" or node.role & Role.OPAQUE:
        return None
    if node.taints & (Taint.MUTABLE | Taint.FLOW):
        return None
    x, shape = node.inputs
    is_open = shape.type.ints is None and -1 in (shape.type.items or ())
    return node.outputs[0].type.shape if is_open and x.node.op.name == "Reshape" else None


def _share_sizes(context: Context) -> None:
    """Spell all sizes anew, and keep that if it takes fewer nodes."""
    graph = context.graph
    if sum(node.op.name == "Shape" for node in graph.nodes.values()) < 2:
        return
    sizes, order, start = Sizes(graph), graph.ordered(), len(graph.log)
    old = {n: dims for n in order if (dims := _sizes_in(n)) and sizes.knows(dims, n)}
    targets = {n: dims for n in order if (dims := _resolved_target(n)) and sizes.knows(dims, n)}
    wanted = {n: d for n, d in old.items() if any(x not in old for x in n.readers())} | targets
    spelled, created = dict[Node, Value](), list[Node]()
    for node, dims in wanted.items():
        b, result = Builder(context, node), node.outputs[0]
        if node in targets:
            spelled[node] = sizes.target(b, dims)
        else:
            spell = sizes.vector(b, dims, result.dtype) if result.type.rank else None
            spelled[node] = spell or sizes.scalar(b, dims[0], result.dtype)
        created += b.created
    needed = _size_nodes(spelled.values())
    if len(needed) >= len(old) + len(targets):
        graph.retract(created, start)
        return
    # Until all are replaced, a node that has lost its readers may be about to get others.
    for node in needed:
        node.role |= Role.KEPT
    changed = [node for node in wanted if node not in needed]
    for node in (node for node in changed if node.alive):
        if node in targets:
            b = Builder(context, node)
            commit(b, b.Reshape(node.inputs[0], spelled[node]))
        else:
            edits.replace_with_value(context, node, spelled[node])
    for node in needed:
        node.role &= ~Role.KEPT
    edits.remove_unused(context, needed)
    context.record(SHARE_SIZES, *changed)


def _size_nodes(values: Iterable[Value]) -> dict[Node, None]:
    """The nodes from these values back to the Shapes that they come from."""
    found: dict[Node, None] = {}
    for node in (pending := [value.node for value in values]):
        if node not in found and node.inputs:
            found[node] = None
            pending += () if node.op.name == "Shape" else (x.node for x in node.inputs)
    return found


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
    if full is None or mine is None or other is None:
        return None
    full = full[: max(len(mine), len(other))]  # A batched product broadcasts its leading axes.
    if not _broadcasts_to(full, mine, other):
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
