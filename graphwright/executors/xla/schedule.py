"""Decides the order in which nodes are traced, and which are traced together as a group."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

from graphwright.analysis import collectives
from graphwright.analysis.collectives import Instance
from graphwright.analysis.subgraph import FunctionBodies, Subgraph
from graphwright.analysis.traversal import topological_sort
from graphwright.executors.xla.values import Handle
from graphwright.ir import Effect, FunctionRef, Graph, Node, Op, Value
from graphwright.ops.collectives import CLUSTER, Collective
from graphwright.ops.resource_keys import ResourceKey, resource_key
from graphwright.ops.runtime import Table
from graphwright.ops.sources import Assertion
from graphwright.ops.state import Variable


@dataclass(eq=False)
class OpGroup:
    """Nodes that are traced as one operation."""

    nodes: list[Node]
    inputs: list[Value]
    outputs: list[Value]


@dataclass(eq=False)
class Rendezvous(OpGroup):
    """The members of one collective. Its inputs are the tensors of those that send one."""

    instance: Instance

    def per_member(self, sent: Iterable[Any]) -> list[Any]:
        """Spread one value for each input over the members, with None for those that receive."""
        supply = iter(sent)
        return [next(supply) if _sends(node) else None for node in self.nodes]


def _sends(node: Node) -> bool:
    return isinstance(node.op, Collective) and node.op.sends


@dataclass(eq=False)
class TpuCluster(OpGroup):
    """The nodes that each replica runs. Its inputs and outputs are those that cross its border."""

    replicas: int | None


def _find_clusters(graph: Graph) -> dict[Node, TpuCluster]:
    """Find the cluster of each node that is in one."""
    named: dict[str, list[Node]] = defaultdict(list)
    if any(CLUSTER in node.op.attrs for node in graph.nodes.values()):
        for node in graph.ordered():
            if name := node.op.attrs.get(CLUSTER):
                named[name].append(node)
    found: dict[Node, TpuCluster] = {}
    for nodes in named.values():
        inside = set(nodes)
        inputs = dict.fromkeys(x for node in nodes for x in node.inputs if x.node not in inside)
        outputs = [x for node in nodes for x in node.outputs if not inside.issuperset(x.users)]
        stated = (n.op.attr("num_replicas") for n in nodes if n.op.name == "TPUReplicateMetadata")
        found |= dict.fromkeys(nodes, TpuCluster(nodes, list(inputs), outputs, next(stated, None)))
    return found


def _find_rendezvous(subgraph: Subgraph) -> dict[Node, Rendezvous]:
    """Find the rendezvous of each collective node in a subgraph."""
    if not any(isinstance(node.op, Collective) for node in subgraph.nodes):
        return {}
    found: dict[Node, Rendezvous] = {}
    for instance in collectives.instances(subgraph.ordered()):
        members = instance.members
        sent = [node.inputs[0] for node in members if _sends(node)]
        rendezvous = Rendezvous(members, sent, [node.outputs[0] for node in members], instance)
        found |= dict.fromkeys(members, rendezvous)
    return found


class TraceSchedule(NamedTuple):
    """Nodes in the order in which to trace them, as a function of some values."""

    parameters: tuple[Value, ...]
    results: tuple[Value, ...]
    order: list[Node]
    groups: Mapping[Node, OpGroup] = MappingProxyType({})
    """In `order`, a group's first node comes after all that any of its nodes needs."""
    graph: Graph | None = None

    @classmethod
    def of(cls, subgraph: Subgraph) -> TraceSchedule:
        """Schedule a subgraph, and all nodes of the TPU clusters that it reaches."""
        subgraph, clusters = with_whole_clusters(subgraph), _find_clusters(subgraph.graph)
        found: dict[Node, OpGroup] = {n: clusters[n] for n in subgraph.nodes if n in clusters}
        found |= _find_rendezvous(subgraph)
        sources = {node: subgraph.predecessors(node) for node in subgraph.nodes}
        for group in dict.fromkeys(found.values()):
            first, inside = group.nodes[0], set(group.nodes)
            outer = [s for node in group.nodes for s in sources[node] if s not in inside]
            sources |= {node: [first] for node in group.nodes} | {first: outer}
        return cls(subgraph.feeds, subgraph.results, _writes_last(sources), found, subgraph.graph)

    @classmethod
    def of_cluster(cls, cluster: TpuCluster) -> TraceSchedule:
        """Schedule the body of a TPU cluster."""
        sources = {node: node.predecessors() for node in cluster.nodes}
        return cls(tuple(cluster.inputs), tuple(cluster.outputs), _writes_last(sources))


def with_whole_clusters(subgraph: Subgraph) -> Subgraph:
    """Add the remaining nodes of each TPU cluster that a subgraph reaches: it runs as a whole."""
    clusters = _find_clusters(subgraph.graph)
    while True:
        nodes = set(subgraph.nodes)
        reached = dict.fromkeys(clusters[node] for node in subgraph.nodes if node in clusters)
        if not (rest := [n for cluster in reached for n in cluster.nodes if n not in nodes]):
            return subgraph
        subgraph = Subgraph(subgraph.graph, subgraph.feeds, (*subgraph.fetches, *rest))


def _writes_last(sources: Mapping[Node, Sequence[Node]]) -> list[Node]:
    """Where the graph leaves the order open, reads come first: a loss is that of the old weights.

    The nodes of a Switch/Merge loop are never ready. They come at the end, to be named as missing.
    """
    rank = {node: (_lateness(node), i) for i, node in enumerate(sources)}
    edges = ((source, node) for node in sources for source in sources[node])
    return list(dict.fromkeys((*topological_sort(list(sources), edges, rank.get), *sources)))


def _lateness(node: Node) -> int:
    """Collectives are put off too, so that the devices have long stretches of work between them."""
    if isinstance(node.op, Collective):
        return 1
    return 2 * (node.op.effect is Effect.WRITES and type(node.op) is not Assertion)


class Schedules:
    """Schedules a module's functions on first use, and names their nodes and resources."""

    def __init__(self, bodies: FunctionBodies) -> None:
        self.bodies, self.module = bodies, bodies.module
        self.names: dict[Node, str] = {}
        """A unique name for each node: `node`, or `function:node`."""
        self.handles: dict[Node, Handle] = {}
        """Nodes that refer to one resource share a handle, which is named after the first."""
        self._resources: dict[ResourceKey, str] = {}
        self._of_body = functools.cache(self._schedule)
        self._name(self.module.main.nodes.values(), "")
        for name, function in self.module.functions.items():
            self._name(function.body.nodes.values() if function.body else (), f"{name}:")

    def _name(self, nodes: Iterable[Node], prefix: str) -> None:
        for node in nodes:
            name = self.names[node] = prefix + node.name
            if isinstance(node.op, Variable | Table):
                first = self._resources.setdefault(resource_key(node), name)
                self.handles[node] = Handle(first, node.op.output_dtypes[0].is_ref)

    def _schedule(self, body: Subgraph) -> TraceSchedule:
        if body.function and body.function.name not in self.module.functions:  # An instantiation.
            self._name(body.graph.nodes.values(), f"{body.function.name}:")
        return TraceSchedule.of(body)

    def of_call(self, caller: Op, function: FunctionRef) -> TraceSchedule:
        """Schedule the body of a function that an op calls."""
        return self._of_body(self.bodies.of(caller, function))

    def with_callees(self, schedule: TraceSchedule) -> list[TraceSchedule]:
        """List this schedule, and those of all functions that it may call."""
        return [schedule, *map(self._of_body, self.bodies.called(schedule.order))]

    def reachable(self, schedule: TraceSchedule) -> dict[Node, str]:
        """Find all nodes that may run, with their unique names."""
        return {n: self.names[n] for each in self.with_callees(schedule) for n in each.order}
