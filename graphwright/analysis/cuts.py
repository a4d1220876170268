"""A minimum cut of a hypergraph, in a bounded number of linear passes."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

SOURCE, SINK = 0, 1
_MAX_PHASES = 48
"""Networks need a handful. Past this many, a good cut will do instead of the best one."""


class Net(NamedTuple):
    """A hyperedge. It costs `weight` unless all its vertices are on one side."""

    vertices: Collection[int]
    weight: int


def cost(nets: Sequence[Net], side: set[int]) -> int:
    """Sum the weights of the nets that a cut separates."""
    touching = (net for net in nets if not side.isdisjoint(net.vertices))
    return sum(net.weight for net in touching if not side.issuperset(net.vertices))


def source_side(count: int, nets: Sequence[Net]) -> set[int]:
    """Find a minimum cut of the vertices 0 to `count`, and return SOURCE's side at its smallest."""
    network = _Network(count)
    for net in nets:
        network.add(net)
    for _ in range(_MAX_PHASES):
        levels = network.levels()
        side = {vertex for vertex in levels if vertex < count and vertex != SINK}
        if SINK not in levels:
            return side
        network.saturate(levels)
    everything = set(range(count)) - {SINK}
    return min({SOURCE}, side, everything, key=lambda found: cost(nets, found))


class _Network:
    """A flow network. Edges come in pairs: `edge ^ 1` is the reverse of `edge`."""

    def __init__(self, count: int) -> None:
        self.edges: list[list[int]] = [[] for _ in range(count)]
        self.heads: list[int] = []
        self.residual: list[float] = []

    def add(self, net: Net) -> None:
        vertices = net.vertices
        if len(vertices) < 2 or (SOURCE in vertices and SINK in vertices):
            return
        if len(vertices) == 2:
            first, second = vertices
            self._join(first, second, net.weight, net.weight)
            return
        # All flow through the net has to pass one edge between two vertices of its own.
        entrance, outlet = len(self.edges), len(self.edges) + 1
        self.edges += [], []
        self._join(entrance, outlet, net.weight, 0)
        for vertex in vertices:
            self._join(vertex, entrance, math.inf, 0)
            self._join(outlet, vertex, math.inf, 0)

    def _join(self, tail: int, head: int, forward: float, backward: float) -> None:
        self.edges[tail].append(len(self.heads))
        self.edges[head].append(len(self.heads) + 1)
        self.heads += head, tail
        self.residual += forward, backward

    def levels(self) -> dict[int, int]:
        """Find the distance from the source to each vertex of the residual network."""
        levels, queue = {SOURCE: 0}, [SOURCE]
        for vertex in queue:
            for edge in self.edges[vertex] if vertex != SINK else ():
                if self.residual[edge] and (head := self.heads[edge]) not in levels:
                    levels[head] = levels[vertex] + 1
                    queue.append(head)
        return levels

    def saturate(self, levels: dict[int, int]) -> None:
        """Dinic's blocking flow, except that the sink is welcome at any distance.

        Each vertex is offered all that its path can bring and returns the rest, so one walk down
        a long chain fills every branch on the way.
        """
        edges, heads, residual = self.edges, self.heads, self.residual
        tried = [0] * len(edges)
        path: list[tuple[int, float, float]] = []
        vertex, offered = SOURCE, math.inf
        sent: float = 0
        while True:
            if vertex != SINK and sent < offered and tried[vertex] < len(edges[vertex]):
                edge = edges[vertex][tried[vertex]]
                head = heads[edge]
                if residual[edge] and (head == SINK or levels.get(head) == levels[vertex] + 1):
                    path.append((vertex, offered, sent))
                    vertex, offered, sent = head, min(offered - sent, residual[edge]), 0
                else:
                    tried[vertex] += 1
                continue
            if not path:
                return
            taken = offered if vertex == SINK else sent
            is_blocked = taken < offered
            vertex, offered, sent = path.pop()
            edge = edges[vertex][tried[vertex]]
            residual[edge] -= taken
            residual[edge ^ 1] += taken
            sent += taken
            tried[vertex] += is_blocked
