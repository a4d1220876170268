"""An order for a graph's nodes in which tensors are made late and used up early."""

from __future__ import annotations

from collections.abc import Iterator

from graphwright.analysis.cost import Estimate
from graphwright.analysis.liveness import Buffer, Liveness
from graphwright.ir import Node, Value
from graphwright.ir.graph import is_back_edge

_NEGLIGIBLE = 0.02
"""The share of the peak that is left to the smallest tensors, which nothing is planned for."""
_SHRINKING = 4


class Schedule:
    """An order of the nodes, with its liveness and the buffers that are worth planning for."""

    def __init__(self, estimate: Estimate) -> None:
        self.estimate = estimate
        self.order = _Ordering(estimate).run()
        self.liveness = Liveness(self.order, estimate.sizes, estimate.results, estimate.scratch)
        least = _least_size_that_matters(estimate.liveness)
        buffers = self.liveness.buffers
        self.large: dict[Value, Buffer] = {v: b for v, b in buffers.items() if b.size >= least}
        small = {v: size if size < least else 0 for v, size in estimate.sizes.items()}
        self.small_bytes = Liveness(self.order, small, estimate.results, {}).peak


def _least_size_that_matters(liveness: Liveness) -> int:
    if not liveness.profile:
        return 1
    worst, spare = liveness.profile.index(liveness.peak), _NEGLIGIBLE * liveness.peak
    for size in sorted(b.size for b in liveness.distinct() if b.first <= worst <= b.last):
        if (spare := spare - size) < 0:
            return max(1, size // _SHRINKING)
    return 1


class _Ordering:
    """Depth first from the results, but a node that costs no memory runs as soon as it can."""

    def __init__(self, estimate: Estimate) -> None:
        self._liveness = liveness = estimate.liveness
        self._rank = {node: position for position, node in enumerate(liveness.order)}
        self._before = {node: self._sources(node) for node in liveness.order}
        self._waiting = {node: len(sources) for node, sources in self._before.items()}
        self._after: dict[Node, list[Node]] = {node: [] for node in liveness.order}
        self._readers: dict[Buffer, dict[Node, None]] = {b: {} for b in liveness.distinct()}
        for node, sources in self._before.items():
            for source in sources:
                self._after[source].append(node)
            for buffer in self._operands(node):
                self._readers[buffer][node] = None
        self._done: dict[Node, None] = {}

    def _sources(self, node: Node) -> list[Node]:
        """List a node's predecessors, latest first: the others' results would be kept for it."""
        found = {s for s in node.predecessors() if s in self._rank and not is_back_edge(s, node)}
        return sorted(found, key=self._rank.__getitem__, reverse=True)

    def _operands(self, node: Node) -> list[Buffer]:
        buffers = self._liveness.buffers
        return list(dict.fromkeys(buffers[value] for value in node.inputs if value in buffers))

    def run(self) -> list[Node]:
        self._run_free([node for node, count in self._waiting.items() if not count])
        for root in reversed(self._liveness.order):
            for node in self._depth_first(root):
                self._run_free(self._run(node))
        return list(self._done)

    def _depth_first(self, root: Node) -> Iterator[Node]:
        stack = [(root, iter(self._before[root]))]
        while stack:
            node, sources = stack[-1]
            if source := next((s for s in sources if s not in self._done), None):
                stack.append((source, iter(self._before[source])))
                continue
            stack.pop()
            if node not in self._done:
                yield node

    def _run(self, node: Node) -> list[Node]:
        """Mark a node as done, and return those that may have become free to run."""
        self._done[node] = None
        for later in self._after[node]:
            self._waiting[later] -= 1
        affected = list(self._after[node])
        for buffer in self._operands(node):
            del self._readers[buffer][node]
            if len(self._readers[buffer]) == 1:
                affected += self._readers[buffer]
        return affected

    def _run_free(self, candidates: list[Node]) -> None:
        for node in candidates:
            if not self._waiting[node] and node not in self._done and self._is_free(node):
                candidates += self._run(node)

    def _is_free(self, node: Node) -> bool:
        made, operands = self._liveness.allocated_by(node), self._operands(node)
        end = len(self._liveness.order)
        spent = sum(b.size for b in operands if len(self._readers[b]) == 1 and b.last < end)
        return made <= spent or made * _SHRINKING <= sum(buffer.size for buffer in operands)
