"""Sharding propagation: picks a strategy for each node, and so a sharding for each value.

In the forward sweep, a node avoids resharding its operands where it can. In the backward sweep, a
node whose readers would each slice their own shard from its result computes just that shard.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from graphwright.ir import Dim, Effect, Node, Role, Symbolic, TensorType, Value
from graphwright.ir.sizes import nbytes
from graphwright.ops.random import Sample
from graphwright.ops.state import Assignment, Variable
from graphwright.passes.sharding import shardings
from graphwright.passes.sharding.request import dim_of, is_shardable
from graphwright.passes.sharding.rules import rule_of, strategies_of
from graphwright.passes.sharding.shardings import (
    HOST,
    REPLICATED,
    Partial,
    Sharded,
    Sharding,
    Strategy,
)
from graphwright.rewrite import Context
from graphwright.support.errors import InputError

_LIKELY_SIZE = 64
"""What an unknown size counts as when two exchanges are compared."""


def _uniform(node: Node, sharding: Sharding) -> Strategy:
    return Strategy([sharding] * len(node.inputs), [sharding] * len(node.outputs))


def _resolved(strategy: Strategy, seen: list[Sharding]) -> Strategy:
    """Replace `ANY_SHARDING` by the shardings that the operands have."""
    if shardings.ANY_SHARDING not in strategy.takes:
        return strategy
    pairs = zip(seen, strategy.takes, strict=True)
    takes = [old if new == shardings.ANY_SHARDING else new for old, new in pairs]
    gives = takes if shardings.ANY_SHARDING in strategy.gives else strategy.gives
    return strategy._replace(takes=takes, gives=gives)


def _keeps_a_sharding(strategy: Strategy, seen: list[Sharding]) -> bool:
    return any(old == new != REPLICATED for old, new in zip(seen, strategy.takes, strict=True))


def _only_reshards(strategy: Strategy, seen: list[Sharding]) -> bool:
    """Whether each operand that is not replicated goes from one sharded axis to another."""
    pairs = (pair for pair in zip(seen, strategy.takes, strict=True) if pair[0] != REPLICATED)
    return all(isinstance(old, Sharded) and isinstance(new, Sharded) for old, new in pairs)


class ShardingPlan:
    """The strategy of each node, and the set of nodes that run on the host."""

    def __init__(
        self,
        context: Context,
        count: int,
        hosted: Mapping[Node, str],
        batch: Sequence[Value],
        shards: Mapping[Value, Sharded],
    ) -> None:
        self.count = count
        self.strategies: dict[Node, Strategy] = {}
        self.hosted: set[Node] = set()
        self._context, self._reasons = context, hosted
        self._requested: dict[Value, Sharded] = {**dict.fromkeys(batch, Sharded(0)), **shards}
        """Readers see these values sharded, however they are computed."""
        self._from_batch = {value.node for value in batch}
        self._after_updates: set[Node] = set()
        self._multiples: set[Dim] = set()
        """Unknown sizes that divide among the replicas in every run that gets to use them."""
        order = context.graph.ordered()
        for node in order:
            context.check_time()
            self._propagate_forward(node)
        for node in reversed(order):
            self._propagate_backward(node)

    def produced(self, value: Value) -> Sharding:
        """Give the sharding in which a value is computed."""
        strategy = self.strategies.get(value.node)  # A loop's back edge comes from a later node.
        return HOST if strategy is None else strategy.gives[value.index]

    def seen(self, value: Value) -> Sharding:
        """Give the sharding in which a value's readers find it."""
        sharding = self._requested.get(value) or self.produced(value)
        return REPLICATED if sharding == HOST else sharding

    def _propagate_forward(self, node: Node) -> None:
        self._refine_types(node)
        if any(value.node in self._from_batch for value in node.inputs):
            self._from_batch.add(node)
        op = node.op
        is_update = op.effect is Effect.WRITES and any(t.is_handle for t in op.input_dtypes)
        if is_update or not self._after_updates.isdisjoint(node.controls):
            self._after_updates.add(node)
        strategy = None if node in self._reasons else self._cheapest(node)
        if strategy is None and isinstance(node.op, Variable) and node not in self._reasons:
            strategy = _uniform(node, self._requested.get(node.outputs[0], REPLICATED))
        if strategy is None:
            has_one_copy = node in self._reasons or isinstance(node.op, Sample)
            if has_one_copy or self.hosted.issuperset(node.predecessors()):
                self.hosted.add(node)
            strategy = _uniform(node, HOST if node in self.hosted else REPLICATED)
        self.strategies[node] = strategy
        self._require_variables_in_place(node, strategy)
        self._note_gathering(node, strategy)
        for value in node.outputs:
            if isinstance(sharding := self.seen(value), Sharded):
                self._multiples.add(dim_of(value, sharding.axis))

    def _require_variables_in_place(self, node: Node, strategy: Strategy) -> None:
        operands = zip(node.inputs, strategy.takes, node.op.input_dtypes, strict=False)
        for value, wanted, dtype in operands:
            produced = self.produced(value)
            if dtype.is_handle and isinstance(produced, Sharded) and produced != wanted:
                raise InputError(
                    f"cannot shard {value.node.name!r} on axis {produced.axis}: "
                    f"{node.name!r} ({node.op.name}) needs all of that axis"
                )

    def _refine_types(self, node: Node) -> None:
        if node.stale:
            self._context.workspace.inference.refresh(node)
        if node.op.name == "BroadcastGradientArgs":
            self._settle_broadcast(node)
        elif node.inputs and isinstance(self.produced(variable := node.inputs[0]), Sharded):
            # A sharded variable has its shape for good, and so has whatever is assigned to it.
            known = (variable.type.held or variable.type).shape
            if isinstance(node.op, Assignment) and node.inputs[1].type.shape is None:
                node.inputs[1].type = node.inputs[1].type.with_shape(known)

    def _settle_broadcast(self, node: Node) -> None:
        """Infer the axes to reduce, knowing that a size which divides among replicas is not 1."""
        a, b = (value.type.items for value in node.inputs)
        if a is None or b is None:
            return
        rank = max(len(a), len(b))
        pairs = list(zip((1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b, strict=True))
        if all(isinstance(dim, int) or self._divides(dim) for pair in pairs for dim in pair):
            is_same = len(a) == len(b) and all((x == 1) == (y == 1) for x, y in pairs)
            for side, value in enumerate(node.outputs):
                ones = tuple(i for i, pair in enumerate(pairs) if pair[side] == 1 and not is_same)
                value.type = TensorType(value.dtype, (len(ones),), ones)
                for user in value.users:
                    user.stale = True

    def _cheapest(self, node: Node) -> Strategy | None:
        """Pick the strategy that communicates least, or None to run on replicated operands."""
        seen = list(map(self.seen, node.inputs))
        if all(sharding == REPLICATED for sharding in seen):
            return None
        strategies = [_resolved(strategy, seen) for strategy in strategies_of(node)]
        if node in self._after_updates:  # A loss that depends on them is summed with the gradients.
            strategies = [
                strategy for strategy in strategies if shardings.PARTIAL_SUM not in strategy.takes
            ]
        costed = [(cost, s) for s in strategies if (cost := self._cost(node, s)) is not None]
        keeping = [(cost, s) for cost, s in costed if _keeps_a_sharding(s, seen)]
        if not keeping and self._context.target.collectives.all_to_all:
            # An all-to-all moves less than a gather, where it is not made of one.
            keeping = [(cost, s) for cost, s in costed if _only_reshards(s, seen)]
        return min(keeping, key=lambda entry: entry[0])[1] if keeping else None

    def _cost(self, node: Node, strategy: Strategy) -> tuple[float, float] | None:
        """Count the bytes of activations to exchange, then all bytes. None if it is impossible."""
        activations = total = 0.0
        is_resized = False
        operands = zip(node.inputs, strategy.takes, node.op.input_dtypes, strict=True)
        for value, wanted, dtype in operands:
            seen, produced = self.seen(value), self.produced(value)
            if wanted in (seen, produced) or (wanted, produced) == (REPLICATED, HOST):
                continue
            if dtype.is_handle or not self._can_become(value, wanted):
                return None
            is_resized |= isinstance(wanted, shardings.ShardShape)
            if isinstance(produced, Sharded | Partial):
                total += (moved := self._bytes(value) / (2 if isinstance(wanted, Sharded) else 1))
                is_activation = value.node in self._from_batch and value.dtype.is_float
                activations += moved if is_activation and isinstance(produced, Sharded) else 0
        for value, sharding in zip(node.outputs, strategy.gives, strict=True):
            if isinstance(sharding, Sharded | Partial) and not is_shardable(value):
                return None
            if isinstance(sharding, Sharded):
                size = dim_of(value, sharding.axis)
                if not self._divides(size) and (is_resized or isinstance(size, int)):
                    return None
            elif isinstance(sharding, Partial):
                total += self._bytes(value)
        return activations, total

    def _can_become(self, value: Value, wanted: Sharding) -> bool:
        if self.produced(value) == shardings.RESERVE:
            return False
        if isinstance(wanted, Sharded):
            return is_shardable(value) and self._divides(dim_of(value, wanted.axis))
        if isinstance(wanted, shardings.ShardShape):
            return value.type.rank == 1 and isinstance(value.type.size, int)
        return wanted == REPLICATED

    def _divides(self, dim: Dim) -> bool:
        if isinstance(dim, int):
            return dim > 0 and dim % self.count == 0
        if dim is None:
            return False
        factors = (Symbolic(1, (symbol,)) for symbol in dim.symbols)
        return dim in self._multiples or not self._multiples.isdisjoint(factors)

    @staticmethod
    def _bytes(value: Value) -> float:
        unknown = sum(not isinstance(dim, int) for dim in value.type.shape or ())
        return nbytes(value.type) * math.pow(_LIKELY_SIZE, min(unknown, 4))

    def _note_gathering(self, node: Node, strategy: Strategy) -> None:
        """Report a node that needs the whole batch, and shard its results again."""
        for value, wanted in zip(node.inputs, strategy.takes, strict=True):
            seen = self.seen(value)
            if not isinstance(seen, Sharded) or wanted not in (REPLICATED, HOST):
                continue
            if not any(isinstance(sharding, Sharded | Partial) for sharding in strategy.gives):
                self._context.skip(node, self._why_replicated(node, seen.axis))
            if value.node not in self._from_batch:
                continue
            size = dim_of(value, seen.axis)
            for result, sharding in zip(node.outputs, strategy.gives, strict=True):
                has_batch = size is not None and dim_of(result, seen.axis) == size
                is_whole = sharding in (REPLICATED, HOST, shardings.PARTIAL_SUM)
                if has_batch and is_whole and result.dtype.is_float:
                    self._requested.setdefault(result, seen)

    def _why_replicated(self, node: Node, axis: int) -> str:
        if reason := self._reasons.get(node):
            return f"it runs once, on the host, as {reason}"
        if rule_of(node) is None:
            return f"{node.op.name} has no sharding rule, so it runs replicated"
        return f"{node.op.name} needs all of axis {axis} here, so it runs replicated"

    def _propagate_backward(self, node: Node) -> None:
        if len(node.outputs) != 1 or node in self._reasons or node.role & Role.KEPT:
            return
        (value,) = node.outputs
        if self.produced(value) not in (REPLICATED, HOST) or not node.inputs:
            return
        wanted = {
            sharding
            for user in value.users
            for operand, sharding in zip(user.inputs, self.strategies[user].takes, strict=True)
            if operand is value
        }
        # An initializer's random numbers stay those of one device.
        if len(wanted) != 1 or not self._from_batch.issuperset(value.users):
            return
        if not isinstance(sharding := wanted.pop(), Sharded):
            return
        for strategy in strategies_of(node):
            if list(strategy.gives) == [sharding] and self._cost(node, strategy) == (0, 0):
                self.strategies[node] = strategy
                self.hosted.discard(node)
                self._from_batch.add(node)
                return
