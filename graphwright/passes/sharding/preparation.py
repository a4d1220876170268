"""Makes a graph plain enough to shard: flat, with known types, and with its sizes folded."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from graphwright.analysis import calls
from graphwright.analysis.effects import mark_taints
from graphwright.analysis.variables import infer_with_variables
from graphwright.ir import Node, Role, Symbolic, TensorType, Value
from graphwright.passes import common_subgraphs, constant_folding, dependencies, pruning, shapes
from graphwright.passes.arithmetic import broadcasts as spreading
from graphwright.passes.arithmetic import slice_gradients
from graphwright.passes.sharding import (
    broadcasts,
    element_shapes,
    loop_variables,
    optionals,
    refinement,
)
from graphwright.passes.sharding.batches import Axis, Batches, dim_of, factors
from graphwright.passes.sharding.nest import Nest
from graphwright.passes.sharding.shardings import Sharded
from graphwright.passes.sharding.ties import Ties
from graphwright.protos.rewriter_config_pb2 import RewriterConfig
from graphwright.rewrite import Context, RuleSet, apply_rules
from graphwright.support.errors import InputError

_GRADIENT_RULES = RuleSet(spreading, slice_gradients)
"""These need the types that only a whole nest has: of variables, batches and lists' elements."""
_ROUNDS = 2
"""What the first folds in one loop, such as a length, the second can use in another."""


def flattened(context: Context, assumed: Mapping[Value, TensorType]) -> Nest:
    """Open a graph's calls, loops and branches, and infer their types."""
    nest, workspace = Nest(context), context.workspace
    had_functions = bool(workspace.module.functions)
    nest.flatten()
    optionals.separate(nest)
    loop_variables.hoist_reads(nest)
    loop_variables.prune(nest)
    if had_functions and context.function is None and workspace.objects is None:
        calls.drop_unneeded(workspace.module)  # All assignments may be in sight now.
        infer_with_variables(workspace.module, workspace.inference)
    refinement.infer(nest, assumed)
    return nest


def simplify(
    nest: Nest,
    assumed: Mapping[Value, TensorType],
    fed: Iterable[Node],
    batch: Sequence[Value],
    shards: Mapping[Value, Sharded],
) -> Batches:
    """Tie the batches that meet, and fold what follows from that."""
    split = [Axis(value, 0) for value in batch]
    for value, sharding in shards.items():
        size = dim_of(value, sharding.axis)
        if isinstance(size, Symbolic) and all(axis.dim not in factors(size) for axis in split):
            split.append(_first_with(nest, value, size))
    measurable = list(dict.fromkeys([*(x for n in fed for x in n.outputs), *(x for x, _ in split)]))
    # A Reshape's -1 gives a batch back, unless both that and another size are 0.
    nest.workspace.inference.suppose_positive(size for x in split for size in factors(x.dim))
    ties = Ties(nest, split, {**assumed, **{value: value.type for value in measurable}})
    for _ in range(_ROUNDS):
        ties.infer()
        for context in nest.contexts():
            _fold(context)
        nest.flatten()
        loop_variables.prune(nest)
    for context in nest.contexts():
        broadcasts.fix_axes(context)
    loop_variables.prune(nest)
    ties.infer()
    measurable = [value for value in measurable if value.node.alive]
    return Batches(nest, split, measurable)


def _first_with(nest: Nest, annotated: Value, size: Symbolic) -> Axis:
    """Find where an unknown size first shows, and keep that node."""
    for value in (value for node in nest.context.graph.ordered() for value in node.outputs):
        for number, dim in enumerate(value.type.shape or ()):
            if dim in factors(size):
                value.node.role |= Role.PINNED
                return Axis(value, number)
    raise InputError(f"cannot shard {annotated.node.name!r}: nothing tells the size of that axis")


def _fold(context: Context) -> None:
    graph, function = context.graph, context.function
    mark_taints(graph, context.workspace.effects, function.arguments if function else ())
    graph.touch(graph.nodes.values())
    pruning.remove_identities(context, "autoparallel")
    element_shapes.drop_needless(context)
    apply_rules(context, shapes.RULES)
    constant_folding.run(context)
    if context.workspace.options.config.arithmetic_optimization != RewriterConfig.OFF:
        apply_rules(context, _GRADIENT_RULES)
    common_subgraphs.run(context)
    dependencies.run(context)
