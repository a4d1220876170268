"""Keeps a replica without rows from spoiling a partial result, where TensorFlow would let it."""

from __future__ import annotations

import math

from graphwright.ir import Node, Op, Value, dtypes
from graphwright.ops.convolution import FilterGradient
from graphwright.ops.families import Combiner
from graphwright.ops.normalization import FusedBatchNormGrad
from graphwright.passes.sharding.replica import ReplicaBuilder
from graphwright.passes.sharding.shardings import Partial, Sharded, Sharding, Strategy

_EXTREMES: dict[Sharding, float] = {
    Partial(Combiner.MAX): -math.inf,
    Partial(Combiner.MIN): math.inf,
}
"""Grappler turns Max(Sqrt(x)) into Sqrt(Max(x)), which is NaN for no rows."""


def _neutral(op: Op, sharding: Sharding) -> float | None:
    leaves_sums_uninitialized = isinstance(op, FilterGradient | FusedBatchNormGrad)
    return (
        0
        if leaves_sums_uninitialized and isinstance(sharding, Partial)
        else _EXTREMES.get(sharding)
    )


def neutral_results(b: ReplicaBuilder, strategy: Strategy, copy: Node) -> list[Value]:
    """Give the results of a replica's copy of a node, with such partial ones guarded."""
    results, taken = list(copy.outputs), zip(copy.inputs, strategy.takes, strict=True)
    block = next((x for x, sharding in taken if isinstance(sharding, Sharded)), None)
    if block is None or (isinstance(block.type.size, int) and block.type.size):
        return results
    for index, (x, sharding) in enumerate(zip(copy.outputs, strategy.gives, strict=True)):
        if x.dtype.is_float and (neutral := _neutral(copy.op, sharding)) is not None:
            has_rows = b.Greater(b.Size(block, out_type=dtypes.INT64), b.const(0, dtypes.INT64))
            results[index] = b.SelectV2(has_rows, x, b.const(neutral, x.dtype))
    return results
