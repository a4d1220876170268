"""Nodes that are traced together: the members of a collective, and the nodes of a TPU cluster."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from graphwright.analysis import collectives
from graphwright.analysis.collectives import Instance
from graphwright.ir import Graph, Node, Value
from graphwright.ops.collectives import CLUSTER, Collective


@dataclass(eq=False)
class Joint:
    nodes: list[Node]
    inputs: list[Value]
    outputs: list[Value]


@dataclass(eq=False)
class Meeting(Joint):
    """Its inputs are the tensors of the members that send one."""

    instance: Instance


@dataclass(eq=False)
class Cluster(Joint):
    """Its inputs and outputs are the values that cross its border."""

    replicas: int | None


def clusters(graph: Graph) -> dict[Node, Cluster]:
    named: dict[str, list[Node]] = defaultdict(list)
    if any(CLUSTER in node.op.attrs for node in graph.nodes.values()):
        for node in graph.ordered():
            if name := node.op.attrs.get(CLUSTER):
                named[name].append(node)
    found: dict[Node, Cluster] = {}
    for nodes in named.values():
        inside = set(nodes)
        inputs = dict.fromkeys(x for node in nodes for x in node.inputs if x.node not in inside)
        outputs = [x for node in nodes for x in node.outputs if not inside.issuperset(x.users)]
        stated = (n.op.attr("num_replicas") for n in nodes if n.op.name == "TPUReplicateMetadata")
        found |= dict.fromkeys(nodes, Cluster(nodes, list(inputs), outputs, next(stated, None)))
    return found


def meetings(graph: Graph, needed: Collection[Node]) -> dict[Node, Meeting]:
    if not any(isinstance(node.op, Collective) for node in needed):
        return {}
    found: dict[Node, Meeting] = {}
    for instance in collectives.instances(node for node in graph.ordered() if node in needed):
        members = instance.members
        sent = [node.inputs[0] for node in members if "Recv" not in node.op.name]
        meeting = Meeting(members, sent, [node.outputs[0] for node in members], instance)
        found |= dict.fromkeys(members, meeting)
    return found
