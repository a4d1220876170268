"""Batch normalization. In training, its statistics are those of the whole batch."""

from __future__ import annotations

from collections.abc import Iterator

from graphwright.ir import Node, Value, dtypes
from graphwright.ops.normalization import BatchNorm, FusedBatchNorm, FusedBatchNormGrad
from graphwright.ops.registry import names_of
from graphwright.passes.sharding.batches import dim_of
from graphwright.passes.sharding.blocks import whole_shape
from graphwright.passes.sharding.replica import ReplicaBuilder
from graphwright.passes.sharding.rules.table import rule, shape
from graphwright.passes.sharding.shardings import (
    CHANNEL_RESERVE,
    PARTIAL_SUM,
    REPLICATED,
    RESERVE,
    Sharded,
    Strategy,
)

_BATCH = _VECTOR = Sharded(0)


class _Batch:
    """A replica's part of the batch, in float32."""

    def __init__(self, b: ReplicaBuilder, x: Value) -> None:
        op, rank = b.root.op, len(shape(b.root.inputs[0]))
        assert isinstance(op, BatchNorm)
        channels = op.channel_axis(rank)
        self._b, self._per_channel = b, [-1] + [1] * (rank - channels - 1)
        self._axes = b.indices([axis for axis in range(rank) if axis != channels])
        self.x = b.cast(x, dtypes.FLOAT32)
        whole = b.cast(whole_shape(b, b.root.inputs[0], 0, x), dtypes.INT64)
        count = b.Prod(b.GatherV2(whole, self._axes, b.indices(0)), b.indices(0))
        self.count = b.cast(count, dtypes.FLOAT32)

    def own_sum(self, x: Value) -> Value:
        return self._b.Sum(x, self._axes)

    def mean(self, x: Value) -> Value:
        return self._b.RealDiv(self._b.all_reduce(self.own_sum(x)), self.count)

    def spread(self, vector: Value) -> Value:
        is_last = len(self._per_channel) == 1
        return vector if is_last else self._b.Reshape(vector, self._b.indices(self._per_channel))


def _real(b: ReplicaBuilder, number: float) -> Value:
    return b.const(number, dtypes.FLOAT32)


def _train(b: ReplicaBuilder, x: Value, scale: Value, offset: Value, *moving: Value) -> list[Value]:
    batch, one, rate = _Batch(b, x), _real(b, 1), b.attr("exponential_avg_factor")
    mean = batch.mean(batch.x)
    variance = batch.mean(b.SquaredDifference(batch.x, batch.spread(mean)))
    y = b.like(b.root.op, x, scale, offset, mean, variance, is_training=False)
    unbiased = b.Mul(variance, b.RealDiv(batch.count, b.Maximum(b.Sub(batch.count, one), one)))
    statistics = [mean, unbiased]
    if rate != 1:
        statistics = [
            b.AddV2(b.Mul(old, _real(b, 1 - rate)), b.Mul(new, _real(b, rate)))
            for old, new in zip(moving, statistics, strict=True)
        ]
    return [y, *statistics, mean, variance, one][: len(b.root.outputs)]


def _train_back(
    b: ReplicaBuilder, dy: Value, x: Value, scale: Value, mean: Value, variance: Value, *_: Value
) -> list[Value]:
    batch, dy = _Batch(b, x), b.cast(dy, dtypes.FLOAT32)
    inverse = b.Rsqrt(b.AddV2(variance, _real(b, b.attr("epsilon"))))
    normalized = b.Mul(b.Sub(batch.x, batch.spread(mean)), batch.spread(inverse))
    own = b.Pack([batch.own_sum(b.Mul(dy, normalized)), batch.own_sum(dy)])
    sums = b.Unpack(b.all_reduce(own), num=2).node.outputs
    slope, shift = (batch.spread(b.RealDiv(total, batch.count)) for total in sums)
    centered = b.Sub(b.Sub(dy, shift), b.Mul(normalized, slope))
    dx, unused = b.Mul(centered, batch.spread(b.Mul(scale, inverse))), b.const([], dtypes.FLOAT32)
    return [b.cast(dx, x.dtype), *sums, unused, unused]


@rule(*names_of(FusedBatchNorm))
def _normalize(node: Node) -> Iterator[Strategy]:
    takes, reserves = [_BATCH, *[REPLICATED] * 4], [RESERVE] * (len(node.outputs) - 3)
    channels, users = _channels(node), [user for x in node.outputs[3:] for user in x.users]
    if not node.op.attr("is_training"):
        yield Strategy(takes, [_BATCH, *[REPLICATED] * (len(node.outputs) - 1)], needs_rows=True)
        return
    if all(_is_own_gradient(user, node, _BATCH) for user in users):
        yield Strategy(takes, [_BATCH, REPLICATED, REPLICATED, *reserves], _train)
    # Keras 2's layer normalization has a channel for each row.
    if all(_is_own_gradient(user, node, channels) for user in users):
        moving = REPLICATED if node.inputs[3].type.size == 0 else _VECTOR
        takes = [channels, _VECTOR, _VECTOR, moving, moving]
        by_channel = [CHANNEL_RESERVE] * len(reserves)
        yield Strategy(takes, [channels, _VECTOR, _VECTOR, *by_channel])


def _channels(node: Node) -> Sharded:
    assert isinstance(node.op, BatchNorm)
    return Sharded(node.op.channel_axis(len(shape(node.inputs[0]))))


def _is_own_gradient(user: Node, node: Node, sharding: Sharded) -> bool:
    """Whether it is sure to run in the same sharding, as reserves cannot be exchanged."""
    if not (isinstance(user.op, FusedBatchNormGrad) and user.op.is_training):
        return False
    (dy, x, scale, *reserves), axis = user.inputs, sharding.axis
    is_alike = dy.type.rank == x.type.rank and dim_of(dy, axis) == dim_of(x, axis)
    return is_alike and [x, scale, *reserves] == [*node.inputs[:2], *node.outputs[3:]]


@rule(*names_of(FusedBatchNormGrad))
def _normalize_back(node: Node) -> Iterator[Strategy]:
    reserves = len(node.inputs) - 3
    if node.op.attr("is_training"):
        takes = [_BATCH, _BATCH, REPLICATED, *[RESERVE] * reserves]
        yield Strategy(takes, [_BATCH, *[REPLICATED] * 4], _train_back)
        takes = [channels := _channels(node), channels, _VECTOR, *[CHANNEL_RESERVE] * reserves]
        yield Strategy(takes, [channels, _VECTOR, _VECTOR, REPLICATED, REPLICATED])
    else:
        takes = [_BATCH, _BATCH, *[REPLICATED] * (reserves + 1)]
        yield Strategy(
            takes, [_BATCH, PARTIAL_SUM, PARTIAL_SUM, REPLICATED, REPLICATED], needs_rows=True
        )
