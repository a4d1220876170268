"""Control edges that hold a graph to an order, and never make a run need more than it did."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from graphwright.analysis.conditions import conditions
from graphwright.analysis.reachability import waits_for_all_inputs
from graphwright.ir import Effect, Graph, Node, Role
from graphwright.ir.graph import is_back_edge
from graphwright.ops.state import Variable

_WINDOW = 512
"""How many places back in the order a node may wait for."""
_IN_WINDOW = 2**_WINDOW - 1
_MOST_TRIES = 24


class Waits:
    """Sets of nodes are the bits of integers here."""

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
            if _is_demanding(node):
                self._blocking |= bit if node.op.blocks else 0
                needs, bit = needs | bit, bit << 1
            self._needs[node] = needs
        self._granted: dict[Node, int] = {}
        """What is there in every run of which the node is a part."""
        for node in reversed(order):
            later = [*node.readers(), *node.control_successors]
            granted = 0 if node.role or not later else -1
            for user in later:
                granted &= self._granted.get(user, 0)
            self._granted[node] = granted | self._needs[node]

    def enforce(
        self, order: list[Node], heavy: Collection[Node], delayed: Collection[Node]
    ) -> set[Node]:
        """Has each delayed node wait for the heavy ones before it. Returns those that now do."""
        positions = {node: position for position, node in enumerate(order)}
        known: list[int] = []  # For each node, its ancestors; bit 0 is the node just before it.
        recent_heavy, held = 0, set()

        def through(back: int) -> int:
            return (known[-back] << back | 1 << back - 1) & _IN_WINDOW if back <= _WINDOW else 0

        for position, node in enumerate(order):
            before = 0
            for source in () if node.role & Role.FED else node.predecessors():
                if not is_back_edge(source, node):  # It may have got a wait of its own by now.
                    self._needs[node] |= self._needs[source]
            for source in node.predecessors() if waits_for_all_inputs(node) else ():
                if source in positions and not is_back_edge(source, node):
                    before |= through(position - positions[source])
            if node in delayed and _may_wait(node):
                for back in _places(recent_heavy & ~before):
                    if not before >> back - 1 & 1 and self._join(order[position - back], node):
                        before |= through(back)
                        held.add(node)
                if node not in held and self._runs_too_soon(node):
                    others = ~before & _IN_WINDOW & 2 ** min(position, _WINDOW) - 1
                    if any(self._join(order[position - back], node) for back in _places(others)):
                        held.add(node)
            known.append(before)
            recent_heavy = (recent_heavy << 1 | (node in heavy)) & _IN_WINDOW
        return held

    def _runs_too_soon(self, node: Node) -> bool:
        return node in self._originals and not any(v.node in self._originals for v in node.inputs)

    def _join(self, earlier: Node, later: Node) -> bool:
        needs = self._needs[earlier]
        is_safe = (
            _may_wait(earlier)
            and earlier.device == later.device
            and self._conditions[earlier] == self._conditions[later]
            and not needs & ~self._granted[later]
            and not needs & self._blocking & ~self._needs[later]
        )
        if is_safe and earlier is not self._originals.get(later):
            self._graph.add_controls(later, [earlier])
            self._needs[later] |= needs
            return True
        return False


def _is_demanding(node: Node) -> bool:
    if isinstance(node.op, Variable):
        return False
    return bool(node.role & Role.FED) or node.op.effect not in (Effect.NONE, Effect.READS)


def _may_wait(node: Node) -> bool:
    is_work = node.op.effect not in (Effect.FLOW, Effect.SOURCE) and bool(node.inputs)
    return is_work and not node.role & Role.OPAQUE and not node.op.blocks


def _places(bits: int) -> Iterator[int]:
    """How far back the nearest of these nodes are."""
    for _ in range(_MOST_TRIES):
        if bits:
            yield (bits & -bits).bit_length()
            bits &= bits - 1
