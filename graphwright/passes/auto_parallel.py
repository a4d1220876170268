"""Lowers a model to one for many devices. graphwright.passes.sharding does the work."""

from __future__ import annotations

from graphwright.analysis import collectives, guesses
from graphwright.analysis.effects import mark_taints
from graphwright.ir import Node, Role, TensorType, Value
from graphwright.ops.collectives import CLUSTER, ClusterBoundary, Communication
from graphwright.ops.state import Variable
from graphwright.passes.sharding import (
    host_placement,
    lowering,
    ordering,
    preparation,
    request,
    variable_shapes,
)
from graphwright.passes.sharding.plan import ShardingPlan
from graphwright.passes.sharding.python_functions import HELD_BY_PYTHON, PythonFunctions
from graphwright.passes.sharding.shardings import Sharded
from graphwright.passes.sharding.slots import Slots
from graphwright.passes.sharding.workload import Workload
from graphwright.rewrite import ROUNDING, Context, declare
from graphwright.support.errors import InputError

LOWER_TO_REPLICAS = declare(
    "lower_to_replicas",
    ROUNDING,
    "The graph is sharded over replicas, which exchange by collectives.",
)


def run(context: Context) -> None:
    """Replace the main graph, and Python's functions, by ones for all replicas."""
    workspace = context.workspace
    is_wanted = context.function is None and workspace.options.replicas > 1
    if not is_wanted or not context.allows(LOWER_TO_REPLICAS, ()):
        return
    _require_single_device(context)
    objects = workspace.objects if workspace.reloadable else None
    functions = None if objects is None else PythonFunctions(context, objects)
    plan, fed, shards = _plan(context)
    graph = lowering.for_replicas(plan, fed)
    if functions:
        functions.lower(shards)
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


def _plan(context: Context) -> tuple[ShardingPlan, list[Node], dict[Value, Sharded]]:
    workspace, options = context.workspace, context.workspace.options
    variables = [node for node in context.graph.nodes.values() if isinstance(node.op, Variable)]
    assumed: dict[Value, TensorType] = {}
    if workspace.objects is not None:  # Python has checked what is assigned to them.
        assumed = {node.outputs[0]: guesses.declared_types(node)[0] for node in variables}
    nest = preparation.flattened(context, assumed)
    assumed = assumed or variable_shapes.proven(nest)
    shards = request.annotated(context.graph, options.shards, options.replicas)
    weights = {value.node for value in shards if value.node.name not in workspace.usage.inputs}
    fed = [n for n in context.graph.ordered() if n.role & Role.FED and n not in weights]
    batch = _batch(context, fed) if options.splits_batch else []
    batches = preparation.simplify(nest, assumed, fed, batch, shards)

    hosted = host_placement.on_host(nest, weights)
    # Packaging makes Python's functions from a frozen model's main graph.
    if workspace.objects is not None and not workspace.reloadable:
        hosted |= dict.fromkeys(variables, HELD_BY_PYTHON)
    shards = _with_optimizer(context, Slots(nest, hosted), shards)
    plan = lowering.planned(nest, batches, hosted, batch, shards)
    numbers = (x for node in fed for x in node.outputs if request.is_shardable(x))
    workload = Workload(plan, [*batch, *numbers])
    workload.check()
    workspace.replica_shares = workload.shares()
    for node, reason in plan.skipped.items():
        context.skip(node, reason)
    return plan, fed, shards


def _batch(context: Context, fed: list[Node]) -> list[Value]:
    if batch := request.batch_feeds(n for n in fed if n.name in context.workspace.usage.inputs):
        return batch
    raise InputError(
        "auto_parallel needs a feed whose first axis is a batch of several, and whose rank "
        "is known. --shape states a feed's shape, and --feed cuts the graph at any tensor"
    )


def _with_optimizer(
    context: Context, slots: Slots, shards: dict[Value, Sharded]
) -> dict[Value, Sharded]:
    shards = slots.with_slots(shards)
    if not context.workspace.options.shard_optimizer:
        return shards
    if not (added := slots.of_optimizers(shards)):
        context.workspace.warn("--shard-optimizer found no further state of an optimizer to shard")
    return added | shards
