"""Runs a node on a replica that may have no rows, where TensorFlow would get that wrong.

On a CPU, a convolution of no images may give the shape of its input or leave a sum uninitialized,
and a pooling may crash. So these get a row of zeros, which is then cut off again. If there are
rows, neither step copies them.
"""

from __future__ import annotations

import math

from graphwright.analysis.inference import assume
from graphwright.ir import Node, TensorType, Value, dtypes
from graphwright.ops.families import Combiner
from graphwright.passes.sharding.blocks import Blocks
from graphwright.passes.sharding.replica import Extent, ReplicaBuilder
from graphwright.passes.sharding.shardings import Partial, Sharded, ShardShape, Strategy

_ROWS = Sharded(0)
_EXTREMES = {Combiner.MAX: -math.inf, Combiner.MIN: math.inf}
"""Grappler turns Max(Sqrt(x)) into Sqrt(Max(x)), which is NaN for no rows."""


class EmptyBlocks:
    """Copies the nodes of one graph for the replicas."""

    def __init__(self) -> None:
        self._uncut: dict[Value, Value] = {}
        """What each value was before its spare row was cut off."""

    def copy(
        self, b: ReplicaBuilder, name: str, strategy: Strategy, operands: list[Value]
    ) -> tuple[list[Value], Node]:
        """Give the results of the builder's root on these operands, and its copy."""
        node, cut = b.root, [i for i, each in enumerate(strategy.takes) if each == _ROWS]
        # A bias and an activation follow at once, so that they can still be fused.
        is_rowwise = node.op.name == "BiasAdd" or (node.op.elementwise and len(operands) == 1)
        follows = is_rowwise and cut == [0] and operands[0] in self._uncut
        is_on_xla = b.context.target.collectives.in_clusters
        if follows or (cut and strategy.needs_rows and not is_on_xla):
            blocks = Blocks.of_own(b, node.inputs[cut[0]], 0, operands[cut[0]])
            if blocks.may_be_empty:
                copy = b.add(name, node.op, self._with_a_row(b, blocks, strategy, operands))
                results = zip(node.outputs, copy.outputs, strategy.gives, strict=True)
                return [
                    self._cut(blocks, old, x) if s == _ROWS else x for old, x, s in results
                ], copy
        copy = b.add(name, node.op, operands)
        match strategy.takes, strategy.gives:
            case [Sharded(), _], [Partial(merge)] if merge in _EXTREMES and b.type.dtype.is_float:
                size = b.Size(operands[0], out_type=dtypes.INT64)
                has_rows = b.Greater(size, b.const(0, dtypes.INT64))
                return [b.SelectV2(has_rows, *copy.outputs, b.const(_EXTREMES[merge]))], copy
        return copy.outputs, copy

    def _with_a_row(
        self, b: ReplicaBuilder, blocks: Blocks, strategy: Strategy, operands: list[Value]
    ) -> list[Value]:
        is_summed = any(isinstance(each, Partial) for each in strategy.gives)
        own, padded = blocks.value(blocks.size(Extent.OWN)), list(operands)
        for i, (x, sharding) in enumerate(zip(operands, strategy.takes, strict=True)):
            if sharding == _ROWS and x in self._uncut and not is_summed:
                padded[i] = self._uncut[x]
            elif sharding == _ROWS:
                where = b.indices(
                    [[0, not axis] for axis in range(b.root.inputs[i].type.rank or 0)]
                )
                spare = b.cast(b.Equal(own, b.indices(0)), dtypes.INT32)
                # oneDNN would merge a Pad into the convolution, and ignore this axis.
                padded[i] = b.PadV2(x, b.Mul(where, spare), b.const(0, x.dtype))
                assume(padded[i], _any_rows(b.root.inputs[i]))
            elif isinstance(sharding, ShardShape):
                padded[i] = blocks.resized(x, b.Maximum(own, b.indices(1)))
        return padded

    def _cut(self, blocks: Blocks, original: Value, x: Value) -> Value:
        assume(x, _any_rows(original))
        self._uncut[cut := blocks.trimmed(x, original.type.rank or 0, Extent.OWN)] = x
        return cut


def _any_rows(value: Value) -> TensorType:
    return TensorType(value.dtype, (None, *(value.type.static_dims or ())[1:]))
