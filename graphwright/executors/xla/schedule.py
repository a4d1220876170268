"""Which nodes a run needs, and the order in which they are traced."""

from __future__ import annotations

import functools
import heapq
from collections.abc import Collection, Hashable, Iterable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from graphwright.errors import InputError, suggestion
from graphwright.executors.semantics import required_effects, resource_key
from graphwright.executors.xla import joints
from graphwright.executors.xla.joints import Cluster, Joint
from graphwright.executors.xla.values import Handle
from graphwright.formats import linking
from graphwright.ir import Effect, Function, Graph, Module, Node, Op, Value
from graphwright.ops.collectives import Collective
from graphwright.ops.sources import Placeholder
from graphwright.ops.state import Variable


class Plan(NamedTuple):
    """A part of a graph, as a function."""

    parameters: tuple[Value, ...]
    results: tuple[Value, ...]
    order: list[Node]

    joints: Mapping[Node, Joint] = MappingProxyType({})
    """In `order`, a joint's first node comes after all that any of its nodes needs."""
    graph: Graph | None = None

    @classmethod
    def of(
        cls,
        graph: Graph,
        parameters: Iterable[Value],
        results: Iterable[Value],
        targets: Iterable[Node] = (),
    ) -> Plan:
        parameters, results = tuple(parameters), tuple(results)
        given, clusters = set(parameters), joints.clusters(graph)
        roots = [value.node for value in results if value not in given]
        roots += [node for node in targets if not _is_replaced(node, given)]
        waits = _needed(roots, given, clusters)
        found: dict[Node, Joint] = {node: clusters[node] for node in waits if node in clusters}
        found |= joints.meetings(graph, waits)
        for joint in dict.fromkeys(found.values()):
            first, inside = joint.nodes[0], set(joint.nodes)
            sources = [s for node in joint.nodes for s in waits[node] if s not in inside]
            waits |= {node: [first] for node in joint.nodes}
            waits[first] = list(dict.fromkeys(sources))
        return cls(parameters, results, _writes_last(waits), found, graph)

    @classmethod
    def of_function(cls, function: Function, caller: Op) -> Plan:
        assert function.body is not None
        return cls.of(
            function.body,
            (node.outputs[0] for node in function.arguments),
            (node.inputs[0] for node in function.results),
            required_effects(function, caller),
        )

    @classmethod
    def of_cluster(cls, cluster: Cluster) -> Plan:
        inside = set(cluster.nodes)
        waits = {
            node: [source for source in dict.fromkeys(node.predecessors()) if source in inside]
            for node in cluster.nodes
        }
        return cls(tuple(cluster.inputs), tuple(cluster.outputs), _writes_last(waits))


def _is_replaced(node: Node, given: Collection[Value]) -> bool:
    """Waiting for a fed node still runs it, unless it only stands for its feed."""
    stands_in = isinstance(node.op, Placeholder) or node.op.name == "_Arg"
    return stands_in and node.outputs[0] in given


def _needed(
    roots: list[Node], given: Collection[Value], clusters: Mapping[Node, Cluster]
) -> dict[Node, list[Node]]:
    """The roots and their ancestors, each with the nodes that it waits for."""
    waits: dict[Node, list[Node]] = {}
    for node in roots:
        if node not in waits:
            sources = [value.node for value in node.inputs if value not in given]
            sources += [other for other in node.controls if not _is_replaced(other, given)]
            waits[node] = list(dict.fromkeys(sources))
            roots += waits[node]
            if (cluster := clusters.get(node)) is not None:  # It runs as a whole.
                roots += cluster.nodes if node is cluster.nodes[0] else cluster.nodes[:1]
    return waits


def _writes_last(waits: dict[Node, list[Node]]) -> list[Node]:
    """Where the graph leaves the order open, reads come first: a loss is that of the old weights.

    The nodes of a Switch/Merge loop are never ready. They come at the end, to be named as missing.
    """
    nodes = list(waits)
    rank = {node: (_lateness(node), i) for i, node in enumerate(nodes)}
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


def _lateness(node: Node) -> int:
    """Collectives are put off too, so that the devices have long stretches of work between them."""
    if isinstance(node.op, Collective):
        return 1
    return 2 * (node.op.effect is Effect.WRITES and node.op.name != "Assert")


class Plans(dict[tuple[Op, str], Plan]):
    """Of a module's functions, by the calling op and the function's name. Made on first use."""

    def __init__(self, module: Module) -> None:
        self.module = module

    def __missing__(self, key: tuple[Op, str]) -> Plan:
        caller, name = key
        plan = self[key] = Plan.of_function(self.module.functions[name], caller)
        return plan

    def has(self, name: str) -> bool:
        return name in self.module.functions and self.module.functions[name].body is not None

    def called(self, plan: Plan) -> dict[tuple[Op, str], Plan]:
        """The plans of all functions that may run, however indirectly."""
        found: dict[tuple[Op, str], Plan] = {}
        pending = list(plan.order)
        for node in pending:
            for name in filter(self.has, node.op.functions):
                if (key := (node.op, name)) not in found:
                    found[key] = self[key]
                    pending += self[key].order
        return found

    def reachable(self, plan: Plan) -> dict[Node, str]:
        """All nodes that may run, with their unique names."""
        plans = plan, *self.called(plan).values()
        return {node: self.names[node] for each in plans for node in each.order}

    @functools.cached_property
    def names(self) -> dict[Node, str]:
        """A name for every node of the module that is unique: `node`, or `function:node`."""
        names = {node: node.name for node in self.module.main.nodes.values()}
        for name, function in self.module.functions.items():
            nodes = function.body.nodes.values() if function.body is not None else ()
            names |= {node: f"{name}:{node.name}" for node in nodes}
        return names

    @functools.cached_property
    def handles(self) -> dict[Node, Handle]:
        """Nodes with one shared name stand for one resource, which is named after the first."""
        first: dict[Hashable, str] = {}
        return {
            node: Handle(
                first.setdefault(resource_key(node) or node, name), node.op.output_dtypes[0].is_ref
            )
            for node, name in self.names.items()
            if isinstance(node.op, Variable) or node.op.name == "HashTableV2"
        }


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
