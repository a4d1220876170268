"""Sharding propagation: picks a strategy for each node, and so a sharding for each value.

In the forward sweep, a node avoids resharding its operands where it can. The sweep is repeated
until each list is made in the sharding of what is later put into it. In the backward sweep, a node
whose readers would each slice their own shard from its result computes just that shard.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from graphwright.ir import Effect, Graph, Node, Role, Symbolic, Value, dtypes
from graphwright.ops.lists import access_of
from graphwright.ops.random import Sample
from graphwright.ops.sources import FunctionArgument, FunctionBoundary, IdentityN
from graphwright.ops.state import Assignment, Variable
from graphwright.passes.sharding import control_flow, shardings
from graphwright.passes.sharding.batches import dim_of
from graphwright.passes.sharding.containers import is_container
from graphwright.passes.sharding.plan import ShardingPlan, cut_sizes
from graphwright.passes.sharding.request import is_shardable
from graphwright.passes.sharding.rules import rule_of, strategies_of
from graphwright.passes.sharding.shardings import (
    HOST,
    REPLICATED,
    Partial,
    Sharded,
    Sharding,
    Strategy,
)
from graphwright.support.errors import InputError


def propagate(plan: ShardingPlan, hosted: Mapping[Node, str], batch: Sequence[Value]) -> None:
    """Fill in a plan. The `hosted` nodes must run on the host, each for its reason."""
    plan.from_batch.update(value.node for value in batch)
    _Propagation(plan, hosted).run()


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


def _of_containers(node: Node, strategy: Strategy) -> set[Sharding]:
    pairs = zip((*node.inputs, *node.outputs), (*strategy.takes, *strategy.gives), strict=True)
    return {sharding for value, sharding in pairs if is_container(value)}


class _Propagation:
    def __init__(self, plan: ShardingPlan, hosted: Mapping[Node, str]) -> None:
        self._plan, self._nest, self._reasons = plan, plan.nest, hosted
        self._outermost = plan.nest.context.graph
        self._collectives = plan.nest.context.target.collectives
        self._after_updates: set[Node] = set()

    def run(self) -> None:
        plan, before = self._plan, None
        plan.held |= {family: REPLICATED for family in plan.families.values() if family.is_opaque}
        while before != plan.held:
            before = dict(plan.held)
            self._forward(self._outermost)
        self._backward(self._outermost)

    def _forward(self, graph: Graph) -> None:
        plan, is_outermost = self._plan, graph is self._outermost
        for node in graph.ordered():
            self._nest.context.check_time()
            if not is_outermost and isinstance(node.op, FunctionBoundary):
                continue
            self._forget(node)
            if any(value.node in plan.from_batch for value in node.inputs):
                plan.from_batch.add(node)
            op = node.op
            is_update = op.effect is Effect.WRITES and any(t.is_handle for t in op.input_dtypes)
            if is_update or not self._after_updates.isdisjoint(node.controls):
                self._after_updates.add(node)
            strategy = plan.strategies[node] = self._strategy(node, is_outermost)
            self._require_variables_in_place(node, strategy)
            self._note_gathering(node, strategy)
            self._split_new_numbers(node)

    def _forget(self, node: Node) -> None:
        """Undo what an earlier sweep has found."""
        self._plan.hosted.discard(node)
        self._plan.skipped.pop(node, None)
        for value in node.outputs:
            self._plan.resumed.pop(value, None)

    def _strategy(self, node: Node, is_outermost: bool) -> Strategy:
        plan, bodies = self._plan, self._nest.bodies(node)
        is_whole = all(plan.seen(value) == REPLICATED for value in node.inputs)
        handles = {plan.produced(x) for x in node.inputs if x.dtype is dtypes.RESOURCE}
        is_bound = node in self._reasons or (HOST in handles and (is_whole or not bodies))
        is_bound |= HOST in handles and self._collectives.in_clusters
        is_idle = is_outermost and is_whole and plan.hosted.issuperset(node.predecessors())
        if isinstance(node.op, Variable | FunctionArgument) and not is_bound:
            return _uniform(node, plan.requested.get(node.outputs[0], REPLICATED))
        if is_outermost and node.role & Role.KEPT:
            self._replicate_containers(node.outputs)
        strategy = None
        if bodies and not (is_bound or (is_idle and self._are_whole(node.outputs))):
            return control_flow.strategy(plan, node, self._forward)
        if not (is_bound or bodies):
            strategy = self._for_container(node) or self._cheapest(node)
        if strategy is not None:
            self._name_sizes(node, strategy)
            return strategy
        if not self._are_whole([*node.inputs, *node.outputs]):
            self._replicate_containers([*node.inputs, *node.outputs])
        if is_bound or is_idle or isinstance(node.op, Sample):
            plan.hosted.add(node)
        return _uniform(node, HOST if node in plan.hosted else REPLICATED)

    def _are_whole(self, values: Sequence[Value]) -> bool:
        return all(self._plan.seen(x) == REPLICATED for x in values if is_container(x))

    def _replicate_containers(self, values: Sequence[Value]) -> None:
        families = self._plan.families
        self._plan.held |= {families[x]: REPLICATED for x in values if x in families}

    def _for_container(self, node: Node) -> Strategy | None:
        """Pick the strategy for the sharding of a list's elements. The first write decides that."""
        plan, access = self._plan, access_of(node.op)
        held = next((x for x in (*node.inputs, *node.outputs) if is_container(x)), None)
        if held is None or access is None:
            return None
        family, seen = plan.families[held], list(map(plan.seen, node.inputs))
        written = access.written
        if family not in plan.held and (written is None or seen[written] == REPLICATED):
            return None
        costed = [
            (cost, s) for s in strategies_of(node) if (cost := plan.cost(node, s)) is not None
        ]
        if family not in plan.held and written is not None:
            for strategy in (s for _, s in costed if s.takes[written] == seen[written]):
                (plan.held[family],) = _of_containers(node, strategy)
        costed = [(c, s) for c, s in costed if _of_containers(node, s) == {plan.held.get(family)}]
        return min(costed, key=lambda entry: entry[0])[1] if costed else None

    def _cheapest(self, node: Node) -> Strategy | None:
        """Pick the strategy that communicates least, or None to run on replicated operands."""
        plan = self._plan
        seen = list(map(plan.seen, node.inputs))
        if node in self._after_updates:  # A loss that depends on them is summed with the gradients.
            seen = [REPLICATED if isinstance(each, Partial) else each for each in seen]
        if all(sharding == REPLICATED for sharding in seen):
            return None
        strategies = [_resolved(strategy, seen) for strategy in strategies_of(node)]
        if not isinstance(node.op, IdentityN):
            strategies = [each for each in strategies if not _of_containers(node, each)]
        costed = [(cost, s) for s in strategies if (cost := plan.cost(node, s)) is not None]
        keeping = [(cost, s) for cost, s in costed if _keeps_a_sharding(s, seen)]
        if not keeping and self._collectives.all_to_all:
            # An all-to-all moves less than a gather, where it is not made of one.
            keeping = [(cost, s) for cost, s in costed if _only_reshards(s, seen)]
        return min(keeping, key=lambda entry: entry[0])[1] if keeping else None

    def _name_sizes(self, node: Node, strategy: Strategy) -> None:
        batches, found = self._plan.batches, self._plan.batches_in(node, strategy)
        for size in cut_sizes(node, strategy) if len(found) == 1 else ():
            if isinstance(size, Symbolic) and not batches.of(size):
                batches.inherit(size, *found)

    def _require_variables_in_place(self, node: Node, strategy: Strategy) -> None:
        operands = zip(node.inputs, strategy.takes, node.op.input_dtypes, strict=False)
        for value, wanted, dtype in operands:
            produced = self._plan.produced(value)
            if dtype.is_handle and isinstance(produced, Sharded) and produced != wanted:
                raise InputError(
                    f"cannot shard {value.node.name!r} on axis {produced.axis}: "
                    f"{node.name!r} ({node.op.name}) needs all of that axis"
                )

    def _note_gathering(self, node: Node, strategy: Strategy) -> None:
        """Note a node that needs the whole batch, and shard its results again."""
        plan = self._plan
        for value, wanted in zip(node.inputs, strategy.takes, strict=True):
            seen = plan.seen(value)
            if not isinstance(seen, Sharded) or wanted not in (REPLICATED, HOST):
                continue
            # A weight's update is gathered on purpose, where its slots are sharded.
            is_meant = node.op.reads_only_shape or isinstance(node.op, Assignment)
            if value.node not in plan.from_batch or is_meant:
                continue
            if not any(isinstance(sharding, Sharded | Partial) for sharding in strategy.gives):
                plan.skipped[node] = self._why_replicated(node, seen.axis)
            size = dim_of(value, seen.axis)
            for result, sharding in zip(node.outputs, strategy.gives, strict=True):
                has_batch = size is not None and dim_of(result, seen.axis) == size
                is_whole = sharding in (REPLICATED, HOST, shardings.PARTIAL_SUM)
                if has_batch and is_whole and result.dtype.is_float:
                    plan.resumed.setdefault(result, seen)

    def _split_new_numbers(self, node: Node) -> None:
        """Shard what a node makes of a batch that no collective could carry, such as strings."""
        plan = self._plan
        whole = (x for x in node.inputs if x.node in plan.from_batch and not is_shardable(x))
        sizes = {size for x in whole if isinstance(size := dim_of(x, 0), Symbolic)}
        for result in node.outputs if sizes else ():
            is_whole = plan.produced(result) in (REPLICATED, HOST) and not is_container(result)
            if is_whole and dim_of(result, 0) in sizes and plan.can_become(result, Sharded(0)):
                plan.resumed.setdefault(result, Sharded(0))

    def _why_replicated(self, node: Node, axis: int) -> str:
        if reason := self._reasons.get(node):
            return f"it runs once, on the host, as {reason}"
        if node in self._plan.hosted:
            return "it runs once, on the host, where its variable is"
        if rule_of(node) is None and not self._nest.bodies(node):
            return f"{node.op.name} has no sharding rule, so it runs replicated"
        return f"{node.op.name} needs all of axis {axis} here, so it runs replicated"

    def _backward(self, graph: Graph) -> None:
        plan = self._plan
        for node in reversed(graph.ordered()):
            if bodies := self._nest.bodies(node):
                for body in () if node in plan.hosted else bodies:
                    self._backward(body.graph)
            elif node.inputs and node.outputs and node not in self._reasons:
                is_whole = {*plan.strategies[node].gives} <= {REPLICATED, HOST}
                if is_whole and not (node.role & Role.KEPT or any(map(is_container, node.outputs))):
                    self._follow_readers(node)

    def _follow_readers(self, node: Node) -> None:
        plan = self._plan
        wanted = {
            sharding
            for user in node.readers()
            for operand, sharding in zip(user.inputs, plan.strategies[user].takes, strict=True)
            if operand.node is node
        }
        if len(wanted) != 1 or any(map(is_container, node.inputs)):
            return
        sharding, is_pure = wanted.pop(), not any(x.is_handle for x in node.inputs)
        is_repeated = {*plan.strategies[node].takes} == {REPLICATED} and not node.op.effect
        if sharding == HOST and is_pure and is_repeated and not self._collectives.in_clusters:
            plan.strategies[node] = _uniform(node, HOST)
            plan.hosted.add(node)
        # An initializer's random numbers stay those of one device.
        if not isinstance(sharding, Sharded) or not plan.from_batch.issuperset(node.readers()):
            return
        if node in plan.hosted and not is_pure:
            return
        # A partial sum is exchanged either way.
        sums = sum(isinstance(plan.produced(value), Partial) for value in node.inputs)
        for strategy in strategies_of(node):
            cost = plan.cost(node, strategy) if list(strategy.gives) == [sharding] else None
            is_free = cost == (0, 0) or (cost and sums and node.op.elementwise and not cost[0])
            if is_free and not any(isinstance(each, Partial) for each in strategy.takes):
                plan.strategies[node] = strategy
                plan.hosted.discard(node)
                plan.from_batch.add(node)
                return
