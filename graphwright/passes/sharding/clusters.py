"""The replicated form that TensorFlow compiles for a TPU: one copy of each node, in a cluster."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from graphwright.analysis.reachability import needed_by
from graphwright.formats import replicas
from graphwright.ir import Attrs, Graph, Node, Value
from graphwright.ops.collectives import CLUSTER, ClusterBoundary, ReplicatedInput, ReplicatedOutput
from graphwright.ops.sources import Const
from graphwright.ops.state import Variable
from graphwright.passes.sharding.replica import ReplicaProgram
from graphwright.passes.sharding.unrolling import variable_copy
from graphwright.rewrite import Context, edits

FIRST_CORE = "/device:TPU_REPLICATED_CORE:0"


class ClusterBuilder:
    """Builds the nodes that mark a cluster, and those that pass values into and out of it."""

    def __init__(self, context: Context, name: str, count: int, **metadata: Any) -> None:
        self._context, self.name, self._count = context, name, count
        self.pivot = self._add("pivot", "NoOp", {"_pivot_for_cluster": name})
        attrs = {CLUSTER: name, "num_replicas": count, "use_spmd_for_xla_partitioning": True}
        attrs |= metadata
        self.metadata = self._add("metadata", "TPUReplicateMetadata", attrs, self.pivot)
        attrs = {"_tpu_compilation_status": name}
        self.status = self._add("status", "TPUCompilationResult", attrs, self.metadata)
        self.input = functools.cache(self._input)
        """Makes the value inside the cluster from one for each replica."""
        self.output = functools.cache(self._output)
        """Makes one value for each replica from the value inside."""

    def _add(self, name: str, op: str, attrs: Attrs, *sources: Value | Node) -> Node:
        """Add a node. The values are its operands, and the nodes its control inputs."""
        made = self._context.workspace.ops.get(op, attrs)
        inputs = [x for x in sources if isinstance(x, Value)]
        controls = [x for x in sources if isinstance(x, Node)]
        return edits.add(self._context, f"{self.name}/{name}", made, inputs, controls)

    def enclose(self, nodes: Collection[Node]) -> None:
        """Put nodes in the cluster. Their operands come from each other, `input`, or the host."""
        for node in nodes:
            edits.set_attrs(self._context, node, **{CLUSTER: self.name})
        for node in nodes:
            if not any(value.node.op.attrs.get(CLUSTER) == self.name for value in node.inputs):
                self._context.graph.add_controls(node, [self.metadata])

    def _input(self, each: tuple[Value, ...]) -> Value:
        dtype, is_variable = each[0].dtype, isinstance(each[0].node.op, Variable)
        attrs = {"T": dtype, "N": len(each), "is_mirrored_variable": is_variable}
        (entry,) = self._add("input", "TPUReplicatedInput", attrs, *each).outputs
        attrs = {"T": dtype, CLUSTER: self.name, "_tpu_input_identity": True}
        return self._add("replicated_input", "Identity", attrs, entry, self.metadata).outputs[0]

    def _output(self, value: Value) -> list[Value]:
        attrs = {"T": value.dtype, CLUSTER: self.name, "_tpu_output_identity": True}
        last = self._add("result", "Identity", attrs, value)
        self._context.graph.set_device(last, FIRST_CORE)
        attrs = {"T": value.dtype, "num_replicas": self._count}
        return self._add("output", "TPUReplicatedOutput", attrs, *last.outputs).outputs


def enclose(program: ReplicaProgram) -> Graph:
    """Wrap a replica's program in TPU clusters, and return the graph.

    A cluster runs as a whole, so each holds nodes that just the same fetches need.
    What is the same on all replicas and not needed beside their work, such as an initializer,
    stays on the host. A mirrored variable stands once: TensorFlow gives each core a copy.
    """
    context, graph = program.context, program.context.graph
    order = list(graph.ordered())
    groups = _groups(program, order)
    clusters = [ClusterBuilder(context, f"cluster_{i}", program.count) for i in range(len(groups))]
    homes = {node: c for c, nodes in zip(clusters, groups, strict=True) for node in nodes}
    shards = functools.cache(functools.partial(_shards, program))

    @functools.cache
    def seen_from(cluster: ClusterBuilder | None, value: Value) -> Value:
        source, home = value.node, homes.get(value.node)
        if isinstance(source.op, ReplicatedOutput):
            inner = source.inputs[0]
            return homes[inner.node].output(inner)[value.index] if inner.node in homes else inner
        is_input = isinstance(source.op, ReplicatedInput)
        if home is cluster and not is_input and replicas.SHARD not in source.op.attrs:
            return value
        if cluster is None:
            return home.output(value)[0] if home else value
        if is_input:
            return cluster.input(tuple(source.inputs))
        if replicas.SHARD in source.op.attrs:
            return cluster.input(shards(source))
        if isinstance(source.op, Const) and source in program.inside and not source.controls:
            copy = edits.add(context, source.name, source.op)
            groups[clusters.index(cluster)].append(copy)
            return copy.outputs[0]
        return cluster.input(tuple(home.output(value))) if home else value

    for node in order:
        if not isinstance(node.op, ReplicatedOutput):
            graph.set_inputs(node, [seen_from(homes.get(node), value) for value in node.inputs])
    for node in order:
        if isinstance(node.op, ClusterBoundary):
            graph.remove(node)
    for cluster, nodes in zip(clusters, groups, strict=True):
        for node in nodes:
            graph.set_device(node, "")
        cluster.enclose(nodes)
    return graph


def _groups(program: ReplicaProgram, order: list[Node]) -> list[list[Node]]:
    """Group the nodes by the fetches that need them, and by the host phases before them."""
    fetches, inside = needed_by(order), program.inside
    phases: dict[Node, int] = {}
    varying: set[Node] = set()
    groups: dict[tuple[int, int], list[Node]] = defaultdict(list)
    for node in order:
        sources = [source for source in node.predecessors() if source in phases]
        steps = (phases[s] + (s in inside and node not in inside) for s in sources)
        phases[node] = max(steps, default=0)
        if node not in inside:
            continue
        is_source = isinstance(node.op, ReplicatedInput) or node.op.name == "XlaReplicaId"
        if is_source or replicas.SHARD in node.op.attrs or not varying.isdisjoint(sources):
            varying.add(node)
        if not isinstance(node.op, ReplicatedInput | Variable):
            groups[fetches[node], phases[node]].append(node)
    return [nodes for nodes in groups.values() if not varying.isdisjoint(nodes)]


def _shards(program: ReplicaProgram, variable: Node) -> tuple[Value, ...]:
    context, copies = program.context, [variable]
    for number in range(1, program.count):
        copies.append(edits.add(context, *variable_copy(context, variable, number)))
        copies[-1].role, copies[-1].outputs[0].type = variable.role, variable.outputs[0].type
    for number, copy in enumerate(copies):
        context.graph.set_device(copy, f"/device:TPU:{number}")
    return tuple(copy.outputs[0] for copy in copies)
