"""Adds control edges that enforce a schedule, but never make a fetch need more than it did."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from graphwright.analysis.conditions import conditions
from graphwright.analysis.reachability import waits_for_all_inputs
from graphwright.ir import Effect, Graph, Node, Role
from graphwright.ir.graph import is_back_edge
from graphwright.ops.state import Variable

_WINDOW = 512
"""How many places back in the order a control edge may reach."""
_IN_WINDOW = 2**_WINDOW - 1
_MOST_TRIES = 24


class ControlEdges:
    """Adds the edges that are safe. Sets of nodes are bitsets here."""

    def __init__(self, graph: Graph, originals: Mapping[Node, Node]) -> None:
        self._graph, self._originals = graph, originals
        order = graph.ordered()
        self._conditions = conditions(order)
        self._needs: dict[Node, int] = {}
        """The feeds, effects and control flow that each node cannot run without."""
        self._blocking, bit = 0, 1
        for node in order:
            needs = 0
            for source in () if node.role & Role.FED else node.predecessors():
                needs |= self._needs.get(source, 0)
            if _is_requirement(node):
                self._blocking |= bit if node.op.blocks else 0
                needs, bit = needs | bit, bit << 1
            self._needs[node] = needs
        self._available: dict[Node, int] = {}
        """The feeds and effects that every fetch which uses the node needs already."""
        for node in reversed(order):
            later = [*node.readers(), *node.control_successors]
            available = 0 if node.role or not later else -1
            for user in later:
                available &= self._available.get(user, 0)
            self._available[node] = available | self._needs[node]

    def enforce(
        self, order: list[Node], heavy: Collection[Node], delayed: Collection[Node]
    ) -> set[Node]:
        """Make each delayed node depend on the heavy ones before it. Return those that now do."""
        positions = {node: position for position, node in enumerate(order)}
        known: list[int] = []  # For each node, its ancestors; bit 0 is the node just before it.
        recent_heavy, constrained = 0, set()

        def through(back: int) -> int:
            return (known[-back] << back | 1 << back - 1) & _IN_WINDOW if back <= _WINDOW else 0

        for position, node in enumerate(order):
            before = 0
            for source in () if node.role & Role.FED else node.predecessors():
                if not is_back_edge(source, node):  # It may have got a control input by now.
                    self._needs[node] |= self._needs[source]
            for source in node.predecessors() if waits_for_all_inputs(node) else ():
                if source in positions and not is_back_edge(source, node):
                    before |= through(position - positions[source])
            if node in delayed and _may_order(node):
                for back in _places(recent_heavy & ~before):
                    if not before >> back - 1 & 1 and self._add_edge(order[position - back], node):
                        before |= through(back)
                        constrained.add(node)
                if node not in constrained and self._runs_too_soon(node):
                    others = ~before & _IN_WINDOW & 2 ** min(position, _WINDOW) - 1
                    candidates = (order[position - back] for back in _places(others))
                    if any(self._add_edge(earlier, node) for earlier in candidates):
                        constrained.add(node)
            known.append(before)
            recent_heavy = (recent_heavy << 1 | (node in heavy)) & _IN_WINDOW
        return constrained

    def _runs_too_soon(self, node: Node) -> bool:
        return node in self._originals and not any(v.node in self._originals for v in node.inputs)

    def _add_edge(self, earlier: Node, later: Node) -> bool:
        needs = self._needs[earlier]
        is_safe = (
            _may_order(earlier)
            and earlier.device == later.device
            and self._conditions[earlier] == self._conditions[later]
            and not needs & ~self._available[later]
            and not needs & self._blocking & ~self._needs[later]
        )
        if is_safe and earlier is not self._originals.get(later):
            self._graph.add_controls(later, [earlier])
            self._needs[later] |= needs
            return True
        return False


def _is_requirement(node: Node) -> bool:
    if isinstance(node.op, Variable):
        return False
    return bool(node.role & Role.FED) or node.op.effect not in (Effect.NONE, Effect.READS)


def _may_order(node: Node) -> bool:
    is_work = node.op.effect not in (Effect.FLOW, Effect.SOURCE) and bool(node.inputs)
    return is_work and not node.role & Role.OPAQUE and not node.op.blocks


def _places(bits: int) -> Iterator[int]:
    """Yield how far back in the order the nearest nodes of this bitset are."""
    for _ in range(_MOST_TRIES):
        if bits:
            yield (bits & -bits).bit_length()
            bits &= bits - 1
