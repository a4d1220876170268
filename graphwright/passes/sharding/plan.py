"""The strategy of each node, and what it costs to give a node the shardings that it takes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from graphwright.ir import Dim, Node, Symbolic, Value
from graphwright.ir.sizes import nbytes
from graphwright.ops.families import Forwarding
from graphwright.passes.sharding import containers, shardings
from graphwright.passes.sharding.batches import Batch, Batches, dim_of, likely
from graphwright.passes.sharding.containers import Family, is_container
from graphwright.passes.sharding.nest import Nest
from graphwright.passes.sharding.request import is_shardable
from graphwright.passes.sharding.shardings import (
    HOST,
    REPLICATED,
    Partial,
    Sharded,
    Sharding,
    ShardShape,
    Strategy,
)


class ShardingPlan:
    """The strategy of each node of a nest, and the set of nodes that run on the host."""

    def __init__(self, nest: Nest, batches: Batches, requested: Mapping[Value, Sharded]) -> None:
        self.nest, self.batches, self.requested = nest, batches, requested
        """Readers see the requested values sharded, however they are computed."""
        self.strategies: dict[Node, Strategy] = {}
        self.hosted: set[Node] = set()
        self.skipped: dict[Node, str] = {}
        """The nodes that need all of a value that was sharded, and why."""
        self.resumed: dict[Value, Sharded] = {}
        """The results of those that have the batch, and so are sharded again."""
        self.from_batch: set[Node] = set()
        self.sums: set[Value] = set()
        """The running sums of loops. Only these are worth turning into partial sums."""
        self.families = containers.families(nest)
        self.held: dict[Family, Sharding] = {}
        """The sharding of a family's elements, once one is written or they must be replicated."""

    def produced(self, value: Value) -> Sharding:
        """Give the sharding in which a value is computed."""
        strategy = self.strategies.get(value.node)  # A loop's back edge comes from a later node.
        return HOST if strategy is None else strategy.gives[value.index]

    def seen(self, value: Value) -> Sharding:
        """Give the sharding in which a value's readers find it."""
        if value in self.families:
            return self.held.get(self.families[value], REPLICATED)
        sharding = self.requested.get(value) or self.resumed.get(value) or self.produced(value)
        return REPLICATED if sharding == HOST else sharding

    def can_become(self, value: Value, wanted: Sharding) -> bool:
        """Whether a value can be had in this sharding."""
        produced = self.produced(value)
        if wanted == self.seen(value):
            return True
        if is_container(value) or isinstance(produced, shardings.ReserveSpace):
            return False
        if isinstance(wanted, Sharded):
            return is_shardable(value) and bool(self.batches.of(dim_of(value, wanted.axis)))
        if isinstance(wanted, ShardShape):
            sizes = value.type.items if value.type.rank == 1 else None
            size = sizes[wanted.axis] if sizes and wanted.axis < len(sizes) else None
            return size == -1 or bool(self.batches.of(size))
        is_sum = wanted == shardings.PARTIAL_SUM and value in self.sums
        return is_sum or wanted in (REPLICATED, produced)

    def cost(self, node: Node, strategy: Strategy) -> tuple[float, float] | None:
        """Count the bytes of activations to exchange, then all bytes. None if it is impossible."""
        activations = total = 0.0
        is_resized = False
        operands = zip(node.inputs, strategy.takes, node.op.input_dtypes, strict=True)
        for value, wanted, dtype in operands:
            seen, produced = self.seen(value), self.produced(value)
            if is_container(value) or wanted in (seen, produced):
                continue
            if (wanted, produced) == (REPLICATED, HOST):
                continue
            if dtype.is_handle or not self.can_become(value, wanted):
                return None
            is_resized |= isinstance(wanted, ShardShape)
            if isinstance(produced, Sharded | Partial):
                total += (moved := _bytes(value) / (2 if isinstance(wanted, Sharded) else 1))
                is_activation = value.node in self.from_batch and value.dtype.is_float
                activations += moved if is_activation and isinstance(produced, Sharded) else 0
        for value, sharding in zip(node.outputs, strategy.gives, strict=True):
            if isinstance(sharding, Sharded | Partial) and not is_shardable(value):
                return None
            if isinstance(sharding, Sharded):
                size = dim_of(value, sharding.axis)
                if not self.batches.of(size) and (is_resized or not isinstance(size, Symbolic)):
                    return None
            elif isinstance(sharding, Partial):
                total += _bytes(value)
        # Blocks line up only if one batch cuts them all.
        found = self.batches_in(node, strategy)
        found |= {self.batches.count} if strategy.needs_equal_blocks else set()
        return (activations, total) if len(found) <= 1 or isinstance(node.op, Forwarding) else None

    def batches_in(self, node: Node, strategy: Strategy) -> set[Batch]:
        """Find the batches by which a strategy's operands and results are cut."""
        return set(filter(None, map(self.batches.of, cut_sizes(node, strategy))))


def cut_sizes(node: Node, strategy: Strategy) -> Iterator[Dim]:
    """Yield the size of each axis that a strategy cuts."""
    values = zip((*node.inputs, *node.outputs), (*strategy.takes, *strategy.gives), strict=True)
    for value, sharding in values:
        if isinstance(sharding, Sharded):
            yield dim_of(value, sharding.axis)
        elif isinstance(sharding, ShardShape) and value.type.items:
            yield from value.type.items[sharding.axis : sharding.axis + 1]


def _bytes(value: Value) -> int:
    return nbytes(likely(value.type))
