"""Visits only what may have changed, which makes a second round nearly free."""

from __future__ import annotations

from collections import deque
from collections.abc import Container, Hashable, Iterable, Iterator

from graphwright.ir import Node
from graphwright.rewrite.context import Context

_STEPS_BETWEEN_CLOCK_READINGS = 64
_FEW = 16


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
    log, seen = graph.log, context.cache.get((worklist, key))
    nodes = graph.nodes.values() if seen is None else _affected(log[seen:])
    if readers_first:
        nodes = reversed(graph.ordered())
    queue = deque([n for n in nodes if op_names is None or n.op.name in op_names or n.stale])
    queued, seen, steps = set(queue), len(log), 0
    while queue:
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
        if seen != len(log):
            for n in _affected(log[seen:]):
                if n not in queued and (op_names is None or n.op.name in op_names or n.stale):
                    queued.add(n)
                    queue.append(n)
            seen = len(log)
    context.cache[worklist, key] = seen


def _affected(edited: list[Node]) -> Iterable[Node]:
    """A node's sole reader is affected too: it may now match a pattern that looks through it."""
    nodes: dict[Node, object] = {}
    for node in dict.fromkeys(edited) if len(edited) > _FEW else edited:
        if node.alive:
            nodes[node] = None
            if len(node.outputs) == 1 and len(users := node.outputs[0].users) == 1:
                nodes |= users
    return nodes
