"""Reductions, products and lookups: the ops that give partial results."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator

from graphwright.ir import Node, Value, dtypes, shapes
from graphwright.ops.reductions import Reduction
from graphwright.ops.registry import names_of, versions
from graphwright.passes.sharding.blocks import Blocks
from graphwright.passes.sharding.replica import Extent, ReplicaBuilder
from graphwright.passes.sharding.rules import table
from graphwright.passes.sharding.rules.table import along, axes, ints, rule, shape, without
from graphwright.passes.sharding.shardings import (
    PARTIAL_SUM,
    REPLICATED,
    Partial,
    Sharded,
    Strategy,
)


@rule(*names_of(Reduction))
def _reduce(node: Node) -> Iterator[Strategy]:
    def share_of_mean(axis: int, b: ReplicaBuilder, x: Value, axes: Value) -> Value:
        blocks, mean = Blocks.of_own(b, node.inputs[0], axis, x), b.same(x, axes)
        if blocks.are_equal:
            return b.RealDiv(mean, b.const(b.count))
        wide = dtypes.FLOAT64 if mean.dtype is dtypes.FLOAT64 else dtypes.FLOAT32
        own, whole = (
            b.cast(blocks.value(n), wide) for n in (blocks.size(Extent.OWN), blocks.whole)
        )
        # The mean of an empty block is NaN.
        return b.MulNoNan(mean, b.cast(b.RealDiv(own, whole), mean.dtype))

    op, rank = node.op, len(shape(node.inputs[0]))
    assert isinstance(op, Reduction)
    reduced = {shapes.normalize_axis(axis, rank) for axis in ints(node.inputs[1])}
    kept = [axis for axis in range(rank) if axis not in reduced or node.op.attr("keep_dims")]
    if op.name == "Sum":
        yield table.linear(node)
    for axis in range(rank):
        if axis not in reduced:
            yield Strategy([Sharded(axis), REPLICATED], [Sharded(kept.index(axis))])
        elif not op.is_average:
            yield Strategy([Sharded(axis), REPLICATED], [Partial(op.combiner)])
        elif node.outputs[0].dtype.is_float:
            build = functools.partial(share_of_mean, axis)
            yield Strategy([Sharded(axis), REPLICATED], [PARTIAL_SUM], build)


@rule("L2Loss")
def _sum_squares(node: Node) -> Iterator[Strategy]:
    return along(node, [axes(node.inputs[0])], [()])


@rule("ArgMax", "ArgMin")
def _find_extreme(node: Node) -> Iterator[Strategy]:
    labels = axes(node.inputs[0])
    labels = without(labels, table.axis_in(node.inputs[1], len(labels)))
    return along(node, [labels], [[label for label in labels if label is not None]])


@rule("MatMul", *versions("BatchMatMul"))
def _multiply(node: Node) -> Iterator[Strategy]:
    op, batch = node.op, axes(node.outputs[0])[:-2]
    left = "ki" if op.attr("transpose_a") or op.attr("adj_x") else "ik"
    right = "jk" if op.attr("transpose_b") or op.attr("adj_y") else "kj"
    a, b = (batch[len(batch) + 2 - len(shape(x)) :] for x in node.inputs)
    return along(node, [[*a, *left], [*b, *right]], [[*batch, *"ij"]])


@rule("Einsum")
def _einsum(node: Node) -> Iterator[Strategy]:
    def labels(term: str, value: Value) -> list[Hashable]:
        before, _, after = term.partition("...")
        count = len(shape(value)) - len(before) - len(after)
        return [*before, *range(-count, 0), *after]

    terms, _, result = node.op.attr("equation").partition("->")
    operands = list(map(labels, terms.split(","), node.inputs))
    results = [labels(result, node.outputs[0])]
    is_plain = all(len(set(each)) == len(each) for each in (*operands, *results))
    return along(node, operands, results) if is_plain else iter(())


@rule("GatherV2", "Gather", "ResourceGather")
def _gather(node: Node) -> Iterator[Strategy]:
    def from_own_rows(b: ReplicaBuilder, params: Value, where: Value, *rest: Value) -> Value:
        """Other replicas' rows count as zeros. An index that no replica has still fails."""
        assert isinstance(rows, int)
        zero, size = b.const(0, where.dtype), b.const(rows, where.dtype)
        own = b.const(rows // b.count, where.dtype)
        local = b.Sub(where, b.Mul(b.cast(b.number(), where.dtype), own))
        is_own = b.LogicalAnd(b.GreaterEqual(local, zero), b.Less(local, own))
        exists = b.LogicalAnd(b.GreaterEqual(where, zero), b.Less(where, size))
        found = b.same(params, b.SelectV2(is_own, local, b.SelectV2(exists, zero, where)), *rest)
        for _ in labels[axis + 1 :]:
            is_own = b.ExpandDims(is_own, b.indices(-1))
        return b.SelectV2(is_own, found, b.const(0))

    labels, batch = axes(node.inputs[0]), node.op.attr("batch_dims") or 0
    axis = table.axis_in(node.inputs[2], len(labels)) if len(node.inputs) > 2 else batch
    if batch < 0:
        return
    where = [*labels[:batch], *(f"index {i}" for i in axes(node.inputs[1])[batch:])]
    result = [*labels[:axis], *where[batch:], *labels[axis + 1 :]]
    yield from along(node, [without(labels, axis), where], [result])
    rows = shape(node.inputs[0])[axis]
    if not batch and isinstance(rows, int) and node.outputs[0].dtype.is_float:
        takes = [Sharded(axis), *[REPLICATED] * (len(node.inputs) - 1)]
        yield Strategy(takes, [PARTIAL_SUM], from_own_rows, needs_equal_blocks=True)


@rule("GatherNd")
def _gather_at_coordinates(node: Node) -> Iterator[Strategy]:
    labels = axes(node.inputs[1])[:-1]
    return along(node, [(), labels], [labels])


@rule("DenseBincount")
def _count_in_rows(node: Node) -> Iterator[Strategy]:
    x, _, weights = node.inputs
    rows = "b" * (len(shape(x)) == 2)
    return along(node, [rows, (), () if 0 in shape(weights) else rows], [rows])


@rule("ScatterNd")
def _scatter_into_zeros(node: Node) -> Iterator[Strategy]:
    labels = axes(node.inputs[0])[:-1]
    return along(node, [labels, labels], [()]) if node.outputs[0].dtype.kind != "bool" else iter(())


@rule("UnsortedSegmentSum")
def _sum_segments(node: Node) -> Iterator[Strategy]:
    labels, segments = axes(node.inputs[0]), axes(node.inputs[1])
    return along(node, [labels, segments], [[None, *labels[len(segments) :]]])
