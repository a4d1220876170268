"""Ops that measure, reshape, cut and join."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterator

from graphwright.ir import Node, Value, shapes
from graphwright.ops import indices
from graphwright.ops.joining import Concatenation, Splitting
from graphwright.ops.random import Sample
from graphwright.ops.registry import names_of
from graphwright.ops.slicing import Masked
from graphwright.passes.sharding.blocks import Blocks, whole_shape
from graphwright.passes.sharding.replica import Extent, ReplicaBuilder
from graphwright.passes.sharding.rules import table
from graphwright.passes.sharding.rules.table import ShapeOf, along, axes, ints, rule, shape, without
from graphwright.passes.sharding.shardings import (
    PARTIAL_SUM,
    REPLICATED,
    Sharded,
    ShardShape,
    Strategy,
)


@rule("Shape", "ShapeN", "VariableShape")
def _measure(node: Node) -> Iterator[Strategy]:
    whole = [(REPLICATED, REPLICATED), (PARTIAL_SUM, REPLICATED)]
    ranks = [len(shape(x)) for x in node.inputs]
    options = [[*whole, *((Sharded(a), ShardShape(a)) for a in range(r))] for r in ranks]
    # A gradient measures an image and its filter together; longer lists are of like tensors.
    choices = itertools.product(*options) if len(ranks) <= 2 else zip(*options, strict=False)
    for choice in choices:
        yield Strategy([taken for taken, _ in choice], [given for _, given in choice])


@rule("Size", "Rank")
def _count(node: Node) -> Iterator[Strategy]:
    def of_all(axis: int, b: ReplicaBuilder, x: Value) -> Value:
        whole = whole_shape(b, node.inputs[0], axis, x)
        return b.Prod(b.cast(whole, b.type.dtype), b.indices(0))

    yield Strategy([PARTIAL_SUM], [REPLICATED])
    for axis in range(len(shape(node.inputs[0]))):
        build = functools.partial(of_all, axis) if node.op.name == "Size" else None
        yield Strategy([Sharded(axis)], [REPLICATED], build)


@rule("Fill", *names_of(Sample))
def _generate(node: Node) -> Iterator[Strategy]:
    labels = axes(node.outputs[0])
    return along(node, [ShapeOf(labels)], [labels])


@rule("BroadcastTo")
def _broadcast(node: Node) -> Iterator[Strategy]:
    labels = axes(node.outputs[0])
    own = labels[len(labels) - len(shape(node.inputs[0])) :]
    return along(node, [own, ShapeOf(labels)], [labels])


@rule("Tile")
def _tile(node: Node) -> Iterator[Strategy]:
    x, multiples = node.inputs
    for axis, dim in enumerate(shape(x)):
        if dim == 1:
            yield Strategy([REPLICATED, ShardShape(axis)], [Sharded(axis)])
        elif multiples.type.items and multiples.type.items[axis] == 1:
            yield Strategy([Sharded(axis), REPLICATED], [Sharded(axis)])


@rule("Reshape")
def _reshape(node: Node) -> Iterator[Strategy]:
    """A shard stays a shard where as many elements come before the axis in both shapes."""
    yield table.linear(node)
    before, after = shape(node.inputs[0]), shape(node.outputs[0])
    stated = node.inputs[1].type.items or [None] * len(after)
    for old, new in itertools.product(range(len(before)), range(len(after))):
        outer = shapes.product(before[:old])
        if outer is not None and outer == shapes.product(after[:new]):
            is_open = any(size in (-1, None) for axis, size in enumerate(stated) if axis != new)
            build = functools.partial(_reshape_in_full, old, new) if is_open else None
            yield Strategy([Sharded(old), ShardShape(new)], [Sharded(new)], build)


def _reshape_in_full(old: int, new: int, b: ReplicaBuilder, x: Value, own: Value) -> Value:
    """Spell a -1 out, as an empty block would take it for another size than the others do."""
    after = shape(b.root.outputs[0])
    blocks, one = Blocks(b, after[new], new, lambda: own, is_local=True), b.const(1, own.dtype)
    if blocks.are_equal:
        return b.same(x, own)
    if known := shapes.all_ints(indices.resized(after, new, 0)):
        return b.same(x, blocks.resized(b.const(known, own.dtype), blocks.size(Extent.OWN)))
    source = b.cast(whole_shape(b, b.root.inputs[0], old, x), own.dtype)
    target, first = blocks.resized(own, blocks.whole), b.indices(0)
    # If the target has a 0, TensorFlow leaves the zeros out of both products.
    least = b.Sub(one, b.Minimum(b.Min(b.Abs(target), first), one))
    top, bottom = (b.Prod(b.Maximum(*pair), first) for pair in ((source, least), (target, one)))
    return b.same(x, b.SelectV2(b.Equal(own, b.Neg(one)), b.FloorDiv(top, bottom), own))


@rule("ExpandDims", "Squeeze")
def _add_or_drop_ones(node: Node) -> Iterator[Strategy]:
    def numbered(value: Value) -> list[Hashable]:
        numbers = itertools.count()
        return [None if dim == 1 else next(numbers) for dim in shape(value)]

    before, after = numbered(node.inputs[0]), numbered(node.outputs[0])
    # Without a list, Squeeze would also drop an axis of which each replica has one element.
    may_drop_more = node.op.name == "Squeeze" and not node.op.attr("squeeze_dims")
    if not may_drop_more and set(before) - {None} == set(after) - {None}:
        yield table.linear(node)
        yield from along(node, [before], [after])


@rule("Transpose")
def _transpose(node: Node) -> Iterator[Strategy]:
    labels = axes(node.inputs[0])
    yield table.linear(node)
    yield from along(node, [labels], [[labels[axis] for axis in ints(node.inputs[1])]])


@rule(*names_of(Concatenation))
def _concatenate(node: Node) -> Iterator[Strategy]:
    assert isinstance(node.op, Concatenation)
    position = node.op.axis_operand % len(node.inputs)
    labels = axes(node.outputs[0])
    labels = without(labels, table.axis_in(node.inputs[position], len(labels)))
    parts = [i != position for i in range(len(node.inputs))]
    yield Strategy([PARTIAL_SUM if is_part else REPLICATED for is_part in parts], [PARTIAL_SUM])
    yield from along(node, [labels if is_part else () for is_part in parts], [labels])


@rule(*names_of(Splitting))
def _split(node: Node) -> Iterator[Strategy]:
    assert isinstance(node.op, Splitting)
    labels = axes(node.inputs[node.op.data_operand])
    labels = without(labels, table.axis_in(node.inputs[node.op.axis_operand], len(labels)))
    return along(node, [*[()] * node.op.data_operand, labels], [labels] * len(node.outputs))


@rule("Pack", "Unpack")
def _stack(node: Node) -> Iterator[Strategy]:
    is_packing = node.op.name == "Pack"
    labels = axes((node.outputs if is_packing else node.inputs)[0])
    stacked = without(labels, shapes.normalize_axis(node.op.attr("axis"), len(labels)))
    each = [label for label in stacked if label is not None]
    if is_packing:
        return along(node, [each] * len(node.inputs), [stacked])
    return along(node, [stacked], [each] * len(node.outputs))


@rule("Pad", "PadV2", "MirrorPad", "MirrorPadGrad")
def _pad(node: Node) -> Iterator[Strategy]:
    def in_full(axis: int, b: ReplicaBuilder, x: Value, paddings: Value) -> Value:
        """TensorFlow refuses to mirror an empty axis, even by nothing."""
        blocks = Blocks.of_own(b, node.inputs[0], axis, x)
        return blocks.trimmed(b.same(blocks.padded(x, rank), paddings), rank, Extent.OWN)

    paddings, rank = ints(node.inputs[1]), len(shape(node.inputs[0]))
    for axis in (axis for axis in range(rank) if not any(paddings[2 * axis : 2 * axis + 2])):
        build = functools.partial(in_full, axis) if node.op.attr("mode") else None
        takes = [Sharded(axis), *[REPLICATED] * (len(node.inputs) - 1)]
        yield Strategy(takes, [Sharded(axis)], build)


@rule("ReverseV2", "Cumsum", "Cumprod", "Roll")
def _within_axes(node: Node) -> Iterator[Strategy]:
    labels, named = axes(node.inputs[0]), ints(node.inputs[-1])
    labels = without(labels, *(shapes.normalize_axis(axis, len(labels)) for axis in named))
    return along(node, [labels], [labels])


@rule("ReverseSequence")
def _reverse_each(node: Node) -> Iterator[Strategy]:
    labels = [*"." * node.op.attr("batch_dim"), "b"]
    return along(node, [labels, "b"], [labels])


@rule("Slice")
def _cut_box(node: Node) -> Iterator[Strategy]:
    x, begin, _ = node.inputs
    for axis, (old, new) in enumerate(zip(shape(x), shape(node.outputs[0]), strict=True)):
        if old == new and begin.type.items and begin.type.items[axis] == 0:
            yield Strategy([Sharded(axis), REPLICATED, ShardShape(axis)], [Sharded(axis)])


@rule("StridedSlice", "StridedSliceGrad")
def _subscript(node: Node) -> Iterator[Strategy]:
    assert isinstance(node.op, Masked)
    is_gradient, bounds = node.op.is_backward, [x.type for x in node.inputs[1:4]]
    whole = shape((node.outputs if is_gradient else node.inputs)[0])
    if is_gradient:
        yield Strategy([*[REPLICATED] * 4, PARTIAL_SUM], [PARTIAL_SUM])
    for old, new in node.op.uncut_axes(whole, *bounds):
        if is_gradient:
            yield Strategy([ShardShape(old), *[REPLICATED] * 3, Sharded(new)], [Sharded(old)])
        else:
            yield Strategy([Sharded(old), *[REPLICATED] * 3], [Sharded(new)])


@rule("OneHot")
def _one_hot(node: Node) -> Iterator[Strategy]:
    labels = axes(node.inputs[0])
    axis = shapes.normalize_axis(node.op.attr("axis"), len(labels) + 1)
    return along(node, [labels], [[*labels[:axis], None, *labels[axis:]]])
