"""Lowers the main graph to one for many devices. graphwright.passes.sharding does the work."""

from __future__ import annotations

from graphwright.analysis import collectives
from graphwright.analysis.effects import mark_taints
from graphwright.analysis.reachability import ancestors
from graphwright.ir import Graph, Node, Role
from graphwright.ops.collectives import CLUSTER, ClusterBoundary, Communication
from graphwright.passes.sharding import clusters, host_placement, ordering, request, unrolling
from graphwright.passes.sharding.partition import partition
from graphwright.passes.sharding.propagation import ShardingPlan
from graphwright.rewrite import ROUNDING, Context, declare
from graphwright.rewrite.builder import IndexOverflowError
from graphwright.support.errors import InputError

LOWER_TO_REPLICAS = declare(
    "lower_to_replicas",
    ROUNDING,
    "The graph is sharded over replicas, which exchange by collectives.",
)


def run(context: Context) -> None:
    """Replace the main graph by one that is sharded over the replicas."""
    workspace, options = context.workspace, context.workspace.options
    is_wanted = context.function is None and options.replicas > 1
    if not is_wanted or not context.allows(LOWER_TO_REPLICAS, ()):
        return
    _require_single_device(context)
    _prune(context.graph)
    plan, fed = _plan(context)
    try:
        program = partition(context, plan, fed)
        _prune(program.context.graph)
        in_clusters = context.target.collectives.in_clusters
        graph = clusters.enclose(program) if in_clusters else unrolling.unroll(program)
    except IndexOverflowError as error:
        raise InputError(f"cannot lower to replicas: {error}") from None
    _prune(graph)
    graph.sort()
    mark_taints(graph, workspace.effects)
    context.graph = workspace.module.main = graph
    context.cache.clear()
    ordering.chain(context)
    if fault := next(collectives.faults(graph.ordered()), None):
        raise AssertionError(fault)
    context.record(LOWER_TO_REPLICAS)


def _require_single_device(context: Context) -> None:
    for graph in context.workspace.module.graphs():
        for node in graph.nodes.values():
            if CLUSTER in node.op.attrs or isinstance(node.op, ClusterBoundary | Communication):
                raise InputError(
                    f"cannot lower to replicas: the graph is for many devices already, as "
                    f"{node.name!r} ({node.op.name}) shows"
                )


def _plan(context: Context) -> tuple[ShardingPlan, set[Node]]:
    graph, workspace, options = context.graph, context.workspace, context.workspace.options
    count = options.replicas
    nodes = graph.ordered()
    annotated = request.annotated(graph, options.shards, count)
    weights = {value.node for value in annotated if value.node.name not in workspace.usage.inputs}
    fed = [n for n in nodes if n.role & Role.FED and n not in weights]
    hosted = host_placement.on_host(workspace.module, set(fed), context.target)
    batch = []
    if options.config.auto_parallel.enable or not options.shards:
        batch = request.batch_feeds((n for n in fed if n.name in workspace.usage.inputs), count)
    request.with_slots(graph, annotated, hosted)
    if options.shard_optimizer:
        annotated = request.trained_variables(graph, batch, hosted, count) | annotated
    return ShardingPlan(context, count, hosted, batch, annotated), set(fed)


def _prune(graph: Graph) -> None:
    nodes = graph.nodes.values()
    roots = (n for n in nodes if n.role & Role.KEPT or n.op.name == "TPUCompilationResult")
    needed = ancestors(roots)
    for node in [node for node in nodes if node not in needed]:
        graph.remove(node)
