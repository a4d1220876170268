"""Which nodes a run needs, and the order in which they are traced."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterable
from typing import NamedTuple

from graphwright.errors import InputError, suggestion
from graphwright.formats import linking
from graphwright.ir import Effect, Function, Graph, Module, Node, Value
from graphwright.ops.sources import Placeholder


class Plan(NamedTuple):
    """A part of a graph, as a function."""

    parameters: tuple[Value, ...]
    results: tuple[Value, ...]
    order: list[Node]

    @classmethod
    def of(
        cls, parameters: Iterable[Value], results: Iterable[Value], targets: Iterable[Node] = ()
    ) -> Plan:
        parameters, results = tuple(parameters), tuple(results)
        given = set(parameters)
        roots = [value.node for value in results if value not in given]
        roots += [node for node in targets if not _is_replaced(node, given)]
        return cls(parameters, results, _writes_last(_needed(roots, given)))

    @classmethod
    def of_function(cls, function: Function) -> Plan:
        return cls.of(
            (node.outputs[0] for node in function.arguments),
            (node.inputs[0] for node in function.results),
            function.control_results,
        )


def _is_replaced(node: Node, given: Collection[Value]) -> bool:
    """Waiting for a fed node still runs it, unless it only stands for its feed."""
    stands_in = isinstance(node.op, Placeholder) or node.op.name == "_Arg"
    return stands_in and node.outputs[0] in given


def _needed(roots: list[Node], given: Collection[Value]) -> dict[Node, list[Node]]:
    """The roots and their ancestors, each with the nodes that it waits for."""
    waits: dict[Node, list[Node]] = {}
    for node in roots:
        if node not in waits:
            sources = [value.node for value in node.inputs if value not in given]
            sources += [other for other in node.controls if not _is_replaced(other, given)]
            waits[node] = list(dict.fromkeys(sources))
            roots += waits[node]
    return waits


def _writes_last(waits: dict[Node, list[Node]]) -> list[Node]:
    """Where the graph leaves the order open, reads come first: a loss is that of the old weights.

    The nodes of a Switch/Merge loop are never ready. They come at the end, to be named as missing.
    """
    nodes = list(waits)
    rank = {node: (node.op.effect is Effect.WRITES, i) for i, node in enumerate(nodes)}
    counts = {node: len(sources) for node, sources in waits.items()}
    followers: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node, sources in waits.items():
        for source in sources:
            followers[source].append(node)
    ready = sorted(rank[node] for node in nodes if not counts[node])
    order = []
    while ready:
        order.append(nodes[heapq.heappop(ready)[1]])
        for follower in followers[order[-1]]:
            counts[follower] -= 1
            if not counts[follower]:
                heapq.heappush(ready, rank[follower])
    return order + [node for node in nodes if counts[node]]


class Plans(dict[str, Plan]):
    """Of a module's functions, made on first use."""

    def __init__(self, module: Module) -> None:
        self.module = module

    def __missing__(self, name: str) -> Plan:
        plan = self[name] = Plan.of_function(self.module.functions[name])
        return plan

    def has(self, name: str) -> bool:
        return name in self.module.functions and self.module.functions[name].body is not None

    def reachable(self, plan: Plan) -> dict[Node, str]:
        """All nodes that may run, with names that are unique: `node`, or `function:node`."""
        names = {node: node.name for node in plan.order}
        pending, seen = list(plan.order), set()
        for node in pending:
            for function in node.op.functions:
                if function not in seen and self.has(function):
                    seen.add(function)
                    pending += self[function].order
                    names |= {inner: f"{function}:{inner.name}" for inner in self[function].order}
        return names


def find(graph: Graph, name: str, purpose: str) -> Value | Node:
    """The tensor of this name; or the node, for `^node` and for one without outputs."""
    bare = linking.split_port(name.removeprefix("^"))[0]
    node = graph.nodes.get(bare)
    if node is None:
        hint = suggestion(bare, list(graph.nodes)[:5000])
        raise InputError(f"there is no node {bare!r} to {purpose}.{hint}")
    if name.startswith("^") or (name == bare and node.op.signature and not node.outputs):
        return node
    return linking.find_value(graph, name)


def find_feed(graph: Graph, name: str) -> Value:
    value = find(graph, name, "feed")
    if isinstance(value, Node):
        raise InputError(f"cannot feed {name!r}: it is not a tensor")
    return value
