"""Reads and updates of sharded variables. A mirrored variable needs a rule only to gain by it."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from graphwright.ir import Node, Value, dtypes, shapes
from graphwright.ir.sizes import elements
from graphwright.ops import training
from graphwright.ops.families import Combiner
from graphwright.ops.registry import names_of
from graphwright.ops.state import Assignment, SparseOptimizerUpdate, VariableScatter
from graphwright.passes.sharding.batches import likely
from graphwright.passes.sharding.blocks import Blocks, all_gather
from graphwright.passes.sharding.replica import ReplicaBuilder
from graphwright.passes.sharding.rules.formulas import Term
from graphwright.passes.sharding.rules.table import along, axes, rule, shape, without
from graphwright.passes.sharding.shardings import ANY_SHARDING, REPLICATED, Sharded, Strategy


@rule("ReadVariableOp", *names_of(Assignment))
def _read_or_assign(node: Node) -> Iterator[Strategy]:
    labels = axes(node.inputs[0])
    return along(node, [labels] * len(node.inputs), [labels] * len(node.outputs))


@rule("VarIsInitializedOp", "IsVariableInitialized", "DisableCopyOnRead")
def _query(node: Node) -> Iterator[Strategy]:
    yield Strategy([ANY_SHARDING], [REPLICATED] * len(node.outputs))


@rule(*training.FORMULAS)
def _update(node: Node) -> Iterator[Strategy]:
    """All formulas treat each element alone. A sparse one picks rows, so it needs them all."""
    is_sparse, labels = isinstance(node.op, SparseOptimizerUpdate), axes(node.inputs[0])
    labels = without(labels, 0) if is_sparse else labels
    named = training.named_operands(node.op, node.inputs)
    operands = [labels if x is not named.get("indices") and shape(x) else () for x in node.inputs]
    has_slots = node.inputs[1].dtype is dtypes.RESOURCE
    for strategy in along(node, operands, [labels] * len(node.outputs)):
        yield strategy
        if has_slots and not is_sparse and isinstance(sharding := strategy.takes[0], Sharded):
            build = functools.partial(_update_mirror, sharding.axis)
            yield Strategy([REPLICATED, *strategy.takes[1:]], [], build)


def _update_mirror(axis: int, b: ReplicaBuilder, *operands: Value) -> list[Value]:
    """Spell an update out, for a replica's block of a mirrored weight and its own slots."""
    op, weight = b.root.op, b.root.inputs[0]
    dtype = op.attr("T")
    values = [b.ReadVariableOp(x, dtype=dtype) if x.is_handle else x for x in operands]
    values[0] = Blocks.of_whole(b, weight, axis, values[0]).own(values[0], len(shape(weight)))
    named = training.named_operands(op, [Term(b, value) for value in values])
    block, *slots = (term.value for term in training.FORMULAS[op.name](op, **named))
    whole = all_gather(b, weight, axis, block)
    for handle, value in [*zip(operands[1:], slots, strict=False), (operands[0], whole)]:
        b.controls = [_assign(b, "AssignVariableOp", handle, value), whole.node]
    return []


def _assign(b: ReplicaBuilder, name: str, handle: Value, value: Value) -> Node:
    op = b.context.workspace.ops.get(name, {"dtype": value.dtype})
    return b.add(f"{b.root.name}/{name}", op, [handle, value])


@rule(*(f"{kind}Scatter{how.value}" for kind in ("", "Resource") for how in Combiner))
def _scatter(node: Node) -> Iterator[Strategy]:
    variable, where, updates = node.inputs
    labels = without(axes(variable), 0)
    changes = [*[None] * len(shape(where)), *labels[1:]] if shape(updates) else ()
    yield from along(node, [labels, (), changes], [labels] * len(node.outputs))
    # The changes to a small table are summed, as that moves less than their rows would.
    assert isinstance(node.op, VariableScatter)
    sizes, is_sum = shapes.all_ints(shape(variable)), node.op.combiner in _SUMS
    is_small = sizes and shape(where) and sizes[0] <= elements(likely(where.type))
    if is_sum and is_small and shape(updates) and variable.dtype is dtypes.RESOURCE:
        yield Strategy([REPLICATED, Sharded(0), Sharded(0)], [], _scatter_densely)


_SUMS = {Combiner.ADD: "AssignAddVariableOp", Combiner.SUB: "AssignSubVariableOp"}


def _scatter_densely(b: ReplicaBuilder, handle: Value, where: Value, rows: Value) -> list[Value]:
    op, sizes = b.root.op, b.const(shapes.all_ints(shape(b.root.inputs[0])) or (), where.dtype)
    assert isinstance(op, VariableScatter)
    own = b.ScatterNd(b.ExpandDims(where, b.indices(-1)), rows, sizes)
    _assign(b, _SUMS[op.combiner], handle, b.all_reduce(own))
    return []
