"""Visits only what may have changed, which makes a second round nearly free."""

from __future__ import annotations

from collections import deque
from collections.abc import Container, Hashable, Iterable, Iterator

from graphwright.ir import Node
from graphwright.rewrite.context import Context

_STEPS_BETWEEN_CLOCK_READINGS = 64


def worklist(
    context: Context,
    key: Hashable,
    op_names: Container[str] | None = None,
    readers_first: bool = False,
) -> Iterator[Node]:
    """Every node at first; from then on, in this round or a later one, those that edits affect.

    `key` identifies the visitor. On the way, types that have gone stale are inferred again.
    """
    graph, refresh = context.graph, context.workspace.inference.refresh
    log = graph.log
    seen = context.cache.get((worklist, key))
    candidates = graph.nodes.values() if seen is None else _affected(log[seen:])
    if readers_first:
        candidates = reversed(graph.ordered())
    queue: deque[Node] = deque()
    queued: set[Node] = set()
    steps = 0
    while True:
        for node in candidates:
            if node not in queued and (op_names is None or node.stale or node.op.name in op_names):
                queued.add(node)
                queue.append(node)
        seen = len(log)
        while seen == len(log):
            if not queue:
                context.cache[worklist, key] = seen
                return
            node = queue.popleft()
            queued.remove(node)
            if not node.alive:
                continue
            if not steps % _STEPS_BETWEEN_CLOCK_READINGS:
                context.check_time()
            steps += 1
            if node.stale:
                graph.touch(refresh(node))
            if op_names is None or node.op.name in op_names:
                yield node
        candidates = _affected(log[seen:])


def _affected(edited: list[Node]) -> Iterable[Node]:
    """A node's sole reader is affected too: it may now match a pattern that looks through it."""
    nodes = []
    for node in dict.fromkeys(edited):
        if node.alive:
            nodes.append(node)
            if len(node.outputs) == 1 and len(users := node.outputs[0].users) == 1:
                nodes += users
    return nodes
