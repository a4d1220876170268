"""Plans and rewrites one graph: the main graph, or the body of a function that Python calls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from graphwright.ir import Graph, Node, Value
from graphwright.passes.sharding import clusters, slots, unrolling
from graphwright.passes.sharding.batches import Batches, dim_of
from graphwright.passes.sharding.nest import Nest
from graphwright.passes.sharding.partition import partition, remove_unneeded
from graphwright.passes.sharding.plan import ShardingPlan
from graphwright.passes.sharding.propagation import propagate
from graphwright.passes.sharding.request import is_shardable
from graphwright.passes.sharding.shardings import Sharded
from graphwright.rewrite.builder import IndexOverflowError
from graphwright.support.errors import InputError


def planned(
    nest: Nest,
    batches: Batches,
    hosted: Mapping[Node, str],
    batch: Sequence[Value],
    shards: Mapping[Value, Sharded],
) -> ShardingPlan:
    """Find a strategy for each node."""
    slots.shape_assigned_values(shards)
    batches.keep_even(dim_of(value, sharding.axis) for value, sharding in shards.items())
    requested = {**dict.fromkeys(filter(is_shardable, batch), Sharded(0)), **shards}
    plan = ShardingPlan(nest, batches, requested)
    propagate(plan, hosted, batch)
    return plan


def for_replicas(plan: ShardingPlan, fed: Sequence[Node]) -> Graph:
    """Build the graph for all replicas, in the form that the target takes."""
    try:
        program = partition(plan, set(fed))
        remove_unneeded(program.context.graph)
        in_clusters = program.context.target.collectives.in_clusters
        graph = clusters.enclose(program) if in_clusters else unrolling.unroll(program)
    except IndexOverflowError as error:
        raise InputError(f"cannot lower to replicas: {error}") from None
    remove_unneeded(graph)
    graph.sort()
    return graph
