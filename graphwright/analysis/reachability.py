"""Finds ancestors. All but `ancestors` and `needed_by` may miss a path, to stay linear in time."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence

from graphwright.ir import Graph, Node, Role
from graphwright.ir.graph import topological_order
from graphwright.ir.op import FLOW

Span = tuple[int, int]
_END = operator.itemgetter(1)


def ancestors(roots: Iterable[Node]) -> set[Node]:
    """Find the roots and everything that they depend on."""
    found = set(roots)
    pending = list(found)
    for node in pending:
        for value in node.inputs:
            if (source := value.node) not in found:
                found.add(source)
                pending.append(source)
        for source in node.controls:
            if source not in found:
                found.add(source)
                pending.append(source)
    return found


def needed_by(order: Sequence[Node]) -> dict[Node, int]:
    """Give each node a bitset of the kept nodes that depend on it."""
    kept = (node for node in order if node.role & Role.KEPT)
    found = dict.fromkeys(order, 0) | {node: 1 << bit for bit, node in enumerate(kept)}
    for node in reversed(order):
        for source in node.predecessors():
            found[source] |= found[node]
    return found


def waits_for_all_inputs(node: Node) -> bool:
    """Whether all inputs run first. Not so for a Merge, a fed node, or a call once inlined."""
    op = node.op
    if op.effect is FLOW:
        return op.name == "Switch"
    return not (node.role & Role.FED or op.functions or op.signature is None)


def nearby_ancestors(nodes: Iterable[Node], budget: int) -> set[Node]:
    """Find some strict ancestors of these nodes, following only tainted ones, nearest first."""
    found: set[Node] = set()
    pending = list(nodes)
    for node in pending:
        edges = len(node.inputs) + len(node.controls)
        if not 0 < edges <= budget or not waits_for_all_inputs(node):
            continue
        budget -= edges
        for source in node.predecessors():
            if source not in found:
                found.add(source)
                if source.taints:
                    pending.append(source)
        if not budget:
            break
    return found


class AncestorSpans:
    """Finds far ancestors, as when a backward pass comes after the whole forward pass.

    In a depth-first order, long runs of positions are all ancestors of one node. Each node keeps
    the run that ends at itself and the longest run that it has inherited.
    """

    def __init__(self, graph: Graph) -> None:
        nodes = graph.nodes.values()
        sinks = [node for node in nodes if not node.control_successors and not node.has_readers]
        self.position: dict[Node, int] = {}
        self._own: dict[Node, Span] = {}
        self._longest: dict[Node, Span] = {}
        for end, node in enumerate(topological_order([*sinks, *nodes])):
            start, longest = end, (end, end)
            if (sources := node.predecessors()) and waits_for_all_inputs(node):
                runs = sorted(map(self._own.__getitem__, sources), key=_END, reverse=True)
                for low, high in runs:
                    if high >= start - 1 and low < start:
                        start = low
                for source in sources:
                    span = self._longest[source]
                    if span[1] - span[0] > longest[1] - longest[0]:
                        longest = span
            self.position[node] = end
            self._own[node] = own = (start, end)
            self._longest[node] = own if end - start > longest[1] - longest[0] else longest

    def before(self, node: Node) -> tuple[Span, Span]:
        """Give two ranges of positions, ends included, that hold only strict ancestors."""
        start, end = self._own[node]
        low, high = self._longest[node]
        return (start, end - 1), (low, min(high, end - 1))
