"""Builds the exchange that takes a value from the sharding that it has to one that is needed."""

from __future__ import annotations

import functools
from collections.abc import Collection

import numpy as np

from graphwright.formats import replicas
from graphwright.ir import Node, ShapeAttr, Tensor, Value
from graphwright.ops.sources import Const
from graphwright.passes.sharding import shardings
from graphwright.passes.sharding.batches import Axis
from graphwright.passes.sharding.blocks import Blocks, all_gather
from graphwright.passes.sharding.plan import ShardingPlan
from graphwright.passes.sharding.replica import Extent, HostBuilder, ReplicaBuilder, ReplicaProgram
from graphwright.passes.sharding.shardings import (
    HOST,
    REPLICATED,
    Partial,
    Sharded,
    Sharding,
    ShardShape,
)

_MAX_COPIED_BYTES = 1024
"""A larger constant stands in the file once."""


class Resharder:
    """Gives the values of one graph in any sharding. Each exchange is built once."""

    def __init__(self, program: ReplicaProgram, plan: ShardingPlan, fed: Collection[Node]) -> None:
        self._program, self._plan, self._fed = program, plan, fed
        self._collectives = program.context.target.collectives
        self.values: dict[Value, Value] = {}
        """Each value of the original, in the sharding in which it is computed."""
        self.get = functools.cache(self._reshard)
        self.measure = functools.cache(self._measure)

    def _reshard(self, value: Value, wanted: Sharding) -> Value:
        produced, x = self._plan.produced(value), self.values[value]
        if produced == wanted:
            return x
        b, rank = ReplicaBuilder(self._program, value.node), value.type.rank or 0
        host = HostBuilder(self._program, value.node)
        match produced, wanted:
            case shardings.OnHost(), shardings.Replicated():
                return self._shared(b, value)
            case shardings.OnHost(), Sharded(axis) if self._program.caller is None:
                return self._scattered(host, value, axis)
            case Sharded(axis), shardings.OnHost():
                each = host.TPUReplicatedOutput(x, num_replicas=b.count).node.outputs
                return host.ConcatV2(each, host.indices(axis))
            case Partial() | ShardShape(), shardings.OnHost():
                return host.Identity(self.get(value, REPLICATED))
            case _, shardings.OnHost():
                return host.Identity(x)
            case Sharded(axis), shardings.Replicated():
                return all_gather(b, value, axis, x)
            case Sharded(old), Sharded(new) if self._collectives.all_to_all:
                before, after = Blocks.of_own(b, value, old, x), Blocks.of_whole(b, value, new, x)
                sent = after.padded(before.padded(x, rank), rank, b.count)
                received = before.trimmed(b.all_to_all(sent, rank, old, new), rank, Extent.WHOLE)
                return after.trimmed(received, rank, Extent.OWN)
            case Partial(merge), shardings.Replicated():
                return b.all_reduce(x, merge)
            case Partial(merge), Sharded(axis) if self._collectives.reduce_scatter:
                blocks = Blocks.of_whole(b, value, axis, x)
                block = b.reduce_scatter(blocks.padded(x, rank, b.count), rank, axis, merge)
                return blocks.trimmed(block, rank, Extent.OWN)
            case ShardShape(axis), shardings.Replicated():
                size = value.type.items[axis] if value.type.items else None
                blocks = Blocks(b, size, axis, lambda: x, is_local=True)
                return blocks.resized(x, blocks.whole)
        return self._from_whole(b, value, self.get(value, REPLICATED), wanted)

    @staticmethod
    def _from_whole(b: ReplicaBuilder, value: Value, x: Value, wanted: Sharding) -> Value:
        match wanted, value.type.items:
            case Sharded(axis), _:
                return Blocks.of_whole(b, value, axis, x).own(x, value.type.rank or 0)
            case ShardShape(axis), tuple(sizes):
                blocks = Blocks(b, sizes[axis], axis, lambda: x)
                return x if sizes[axis] == -1 else blocks.resized(x, blocks.size(Extent.OWN))
            case shardings.PARTIAL_SUM, _:
                return b.SelectV2(b.Equal(b.number(), b.indices(0)), x, b.ZerosLike(x))
        raise AssertionError(f"{value} cannot become {wanted}")

    def _constant(self, node: Node) -> Tensor | None:
        """Give the value of a Const that may be copied: it is not fed, and has no controls."""
        is_free = node not in self._fed and not node.controls
        return node.op.value if isinstance(node.op, Const) and is_free else None

    def _shared(self, b: ReplicaBuilder, value: Value) -> Value:
        x, tensor = self.values[value], self._constant(value.node)
        if tensor is None:
            return x
        # TensorFlow folds the Identity when it loads the graph, which leaves a copy on each device.
        return b.apply(value.node.op) if tensor.stored_bytes <= _MAX_COPIED_BYTES else b.Identity(x)

    def _scattered(self, host: HostBuilder, value: Value, axis: int) -> Value:
        node, x, count = value.node, self.values[value], host.count
        blocks = Blocks.of_whole(host, value, axis, x)
        tensor = self._constant(node)
        if tensor is not None and tensor.is_readable and blocks.are_equal:
            parts = [host.const(Tensor.of(part)) for part in np.split(tensor.array, count, axis)]
            return ReplicaBuilder(self._program, node).TPUReplicatedInput(parts)
        if node in self._fed or x.type.shape is None:
            x = host.EnsureShape(x, shape=ShapeAttr(value.type.static_dims))
        return self._split(host, blocks, x, value.type.rank or 0, axis)

    def _split(self, host: HostBuilder, blocks: Blocks, x: Value, rank: int, axis: int) -> Value:
        b, count, along = ReplicaBuilder(self._program, host.root), host.count, host.indices(axis)
        if not (blocks.are_equal or self._collectives.in_clusters):
            parts = host.SplitV(x, blocks.sizes(), along, num_split=count).node.outputs
            return b.TPUReplicatedInput(parts)
        attrs = {"num_split": count, replicas.BLOCKS: True}
        parts = host.Split(along, blocks.padded(x, rank, count), **attrs).node.outputs
        if blocks.are_equal:
            return b.TPUReplicatedInput(parts)
        # The cores of a TPU take one shape, and XLA masks the padding.
        size = b.TPUReplicatedInput(host.Unpack(blocks.sizes(), num=count).node.outputs)
        return b.XlaSetDynamicDimensionSize(b.TPUReplicatedInput(parts), b.indices(axis), size)

    def _measure(self, batch: Axis | int, extent: Extent) -> Value:
        """Count rows of a batch, in the outermost graph."""
        root = batch.value.node if isinstance(batch, Axis) else next(iter(self.values)).node
        host, b = HostBuilder(self._program, root), ReplicaBuilder(self._program, root)
        if extent is Extent.WHOLE:
            if isinstance(batch, int):
                return host.indices(batch)
            builder = host if self._plan.produced(batch.value) == HOST else b
            return builder.entry(builder.Shape(self.values[batch.value]), batch.number)
        whole = self.measure(batch, Extent.WHOLE)
        if extent is Extent.FULL:
            return host.FloorDiv(
                host.AddV2(whole, host.indices(b.count - 1)), host.indices(b.count)
            )
        full = self.measure(batch, Extent.FULL)
        if extent is Extent.BEFORE:
            return b.Minimum(b.Mul(full, b.number()), whole)
        if not self._collectives.in_clusters:
            return b.Minimum(full, b.Sub(whole, self.measure(batch, Extent.BEFORE)))
        # XLA takes for a size only what it has measured.
        rows = host.Fill(host.Pack([whole]), host.indices(0))
        dim = batch.dim if isinstance(batch, Axis) else batch
        return b.Size(self._split(host, Blocks(host, dim, 0, lambda: host.Shape(rows)), rows, 1, 0))
