"""How a plan spreads the arithmetic of a step over the replicas, and what the user should hear."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from graphwright.analysis.reachability import ancestors
from graphwright.ir import Node, Role, Value
from graphwright.ops.control_flow import While
from graphwright.passes.sharding import batches
from graphwright.passes.sharding.batches import LIKELY_SIZE, likely
from graphwright.passes.sharding.plan import ShardingPlan
from graphwright.passes.sharding.shardings import Sharded
from graphwright.support.errors import InputError


class Workload:
    """The FLOPs of each node of a step, which is what the fetches that take a feed need."""

    def __init__(self, plan: ShardingPlan, fed: Sequence[Value]) -> None:
        self._plan, order = plan, plan.nest.context.graph.ordered()
        kept, reached = [n for n in order if n.role & Role.KEPT], batches.upstream(plan.nest, fed)
        step = ancestors([node for node in kept if reached[node]] or kept)
        self._split, self._replicated, self._hosted = (Counter[Node]() for _ in range(3))
        for node, flops, is_hosted in self._flops([n for n in order if n in step], 1, False):
            strategy = None if is_hosted else plan.strategies[node]
            used = (*strategy.takes, *strategy.gives) if strategy else ()
            is_split = any(isinstance(each, Sharded) for each in used)
            kind = self._hosted if is_hosted else self._split if is_split else self._replicated
            kind[node] = flops

    def _flops(
        self, nodes: Iterable[Node], repeats: int, is_hosted: bool
    ) -> Iterator[tuple[Node, int, bool]]:
        for node in nodes:
            is_once = is_hosted or node in self._plan.hosted
            if not (bodies := self._plan.nest.bodies(node)):
                types = ([likely(x.type) for x in side] for side in (node.inputs, node.outputs))
                yield node, repeats * node.op.flops(*types), is_once
            for body in bodies:
                count = LIKELY_SIZE if isinstance(node.op, While) else 1
                yield from self._flops(body.graph.ordered(), repeats * count, is_once)

    def shares(self) -> list[float]:
        """Give each replica's FLOPs over those of one device. The host's go to the first."""
        count, total = self._plan.batches.count, self._total()
        each = (self._split.total() / count + self._replicated.total()) / total
        return [each + self._hosted.total() / total, *[each] * (count - 1)]

    def _total(self) -> int:
        return self._split.total() + self._replicated.total() + self._hosted.total()

    def check(self) -> None:
        """Raise `InputError` if nothing is split, and warn if most of the work is not."""
        skipped, whole = self._plan.skipped, self._replicated + self._hosted
        order = (node for node in self._plan.nest.nodes() if node in skipped)
        if first := next(order, None):
            cause = f"The first op at fault is {first.name!r} ({first.op.name}): {skipped[first]}"
        elif whole:
            ((first, _),) = whole.most_common(1)
            cause = f"The largest such op is {first.name!r} ({first.op.name}), which has no batch"
        else:
            cause = "It does no arithmetic"
        if not self._split.total():
            raise InputError(f"cannot lower to replicas: no work was split. {cause}")
        if 2 * whole.total() > self._total():
            share = whole.total() / self._total()
            self._plan.nest.workspace.warn(
                f"{share:.0%} of the work is not split among the replicas. {cause}"
            )
