"""Stateless random ops. A replica draws just its rows, and they are those of one device."""

from __future__ import annotations

import math
from collections.abc import Iterator

from graphwright.analysis.traversal import skip_identities
from graphwright.ir import Node, Value, dtypes
from graphwright.ops.random import KeyAndCounter, SampleFromCounter
from graphwright.ops.registry import names_of
from graphwright.passes.sharding.blocks import Blocks
from graphwright.passes.sharding.replica import Extent, ReplicaBuilder
from graphwright.passes.sharding.rules.table import rule, shape
from graphwright.passes.sharding.shardings import REPLICATED, Sharded, ShardShape, Strategy


@rule(*names_of(SampleFromCounter))
def _draw(node: Node) -> Iterator[Strategy]:
    """Philox gives a fixed number of elements for each step of its counter, so it can skip."""
    op, result = node.op, node.outputs[0]
    assert isinstance(op, SampleFromCounter)
    # Such a counter starts with 64 zero bits, so that skipping cannot overflow.
    is_fresh = isinstance(skip_identities(node.inputs[2]).node.op, KeyAndCounter)
    if is_fresh and op.elements_per_step(node.inputs[3].type.ints) and shape(result):
        yield Strategy([ShardShape(0), *[REPLICATED] * 3], [Sharded(0)], _skipping)


def _skipping(b: ReplicaBuilder, own: Value, key: Value, counter: Value, alg: Value) -> Value:
    op, result = b.root.op, b.root.outputs[0]
    assert isinstance(op, SampleFromCounter)
    per_step = op.elements_per_step(b.root.inputs[3].type.ints)
    blocks = Blocks(b, shape(result)[0], 0, lambda: own, is_local=True)

    def number(value: int) -> Value:
        return b.const(value, dtypes.INT64)

    row = b.Prod(b.cast(blocks.resized(own, 1), dtypes.INT64), b.indices(0))
    start = b.Mul(row, b.cast(blocks.value(blocks.size(Extent.BEFORE)), dtypes.INT64))
    steps = b.Pack([b.FloorDiv(start, number(per_step)), number(0)])
    moved = b.Bitcast(b.AddV2(b.Bitcast(counter, type=dtypes.INT64), steps), type=dtypes.UINT64)
    known = math.prod(dim for dim in shape(result)[1:] if isinstance(dim, int))
    if not known % per_step:
        return b.same(own, key, moved, alg)
    count = b.Prod(b.cast(own, dtypes.INT64), b.indices([0]), keep_dims=True)
    drawn = b.like(op, b.AddV2(count, number(per_step)), key, moved, alg)
    return b.Reshape(b.Slice(drawn, b.Pack([b.FloorMod(start, number(per_step))]), count), own)
