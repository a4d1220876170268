"""Nodes that are traced together: the members of a collective, and the nodes of a TPU cluster."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from graphwright.analysis import collectives
from graphwright.analysis.collectives import Instance
from graphwright.analysis.subgraph import Subgraph
from graphwright.ir import Graph, Node, Value
from graphwright.ops.collectives import CLUSTER, Collective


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


def find_clusters(graph: Graph) -> dict[Node, TpuCluster]:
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


def find_rendezvous(subgraph: Subgraph) -> dict[Node, Rendezvous]:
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
