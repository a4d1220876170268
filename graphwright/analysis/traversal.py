"""Graph algorithms for any hashable items, and walks from a value towards its sources."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from graphwright.ir import Array, Role, Unsupported, Value

Item = TypeVar("Item", bound=Hashable)


def closure(
    roots: Iterable[Item], neighbors: Callable[[Item], Iterable[Item]], limit: float = math.inf
) -> list[Item]:
    """List the roots and all that they reach, breadth first, until more than `limit` are found."""
    seen = dict.fromkeys(roots)
    found = list(seen)
    for item in found:
        if len(found) > limit:
            break
        for neighbor in neighbors(item):
            if neighbor not in seen:
                seen[neighbor] = None
                found.append(neighbor)
    return found


def topological_sort(
    items: Sequence[Item],
    edges: Iterable[tuple[Item, Item]],
    priority: Callable[[Item], Any] = lambda _: 0,
) -> list[Item]:
    """Sort the items so that every edge points forward, leaving out those in or after a cycle.

    Of the items that are ready, the one with the lowest priority goes next, and among equals the
    one that became ready first. An edge whose source is not an item is ignored.
    """
    successors: dict[Item, list[Item]] = {item: [] for item in items}
    in_degree = dict.fromkeys(items, 0)
    for source, target in edges:
        if source in successors:
            successors[source].append(target)
            in_degree[target] += 1
    arrival, order = itertools.count(), []
    ready = sorted((priority(item), next(arrival), item) for item in items if not in_degree[item])
    while ready:
        order.append(heapq.heappop(ready)[2])
        for target in successors[order[-1]]:
            in_degree[target] -= 1
            if not in_degree[target]:
                heapq.heappush(ready, (priority(target), next(arrival), target))
    return order


def find_cycle(edges: Iterable[tuple[Item, Item]]) -> list[Item]:
    """List the items of one cycle, to explain why `topological_sort` left some out."""
    import networkx

    return [source for source, _ in networkx.find_cycle(networkx.DiGraph(list(edges)))]


def skip_identities(value: Value) -> Value:
    """Follow a chain of Identity nodes to its source. One that is fed ends the chain."""
    while value.node.op.name == "Identity" and not value.node.role & Role.FED:
        value = value.node.inputs[0]
    return value


def evaluated(value: Value, operand: Callable[[Value], Array | None]) -> Array | None:
    """Run a value's op on the arrays that `operand` gives; None if one is unknown, or it fails."""
    arrays = []
    for each in value.node.inputs:
        if (array := operand(each)) is None:
            return None
        arrays.append(array)
    try:
        return value.node.op.outputs_for(*arrays)[value.index]
    except (Unsupported, ValueError, TypeError):
        return None
