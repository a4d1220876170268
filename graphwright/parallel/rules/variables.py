"""Reads and updates of sharded variables. Those of mirrored ones need no rule."""

from __future__ import annotations

from collections.abc import Iterator

from graphwright.ir import Node
from graphwright.ops import training
from graphwright.ops.families import Combiner
from graphwright.ops.registry import names_of
from graphwright.ops.state import Assignment, SparseOptimizerUpdate
from graphwright.parallel.rules.table import along, axes, rule, shape, without
from graphwright.parallel.shardings import ANY_SHARDING, REPLICATED, Strategy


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
    labels = axes(node.inputs[0])
    labels = without(labels, 0) if isinstance(node.op, SparseOptimizerUpdate) else labels
    named = training.named_operands(node.op, node.inputs)
    operands = [labels if x is not named.get("indices") and shape(x) else () for x in node.inputs]
    return along(node, operands, [labels] * len(node.outputs))


@rule(*(f"{kind}Scatter{how.value}" for kind in ("", "Resource") for how in Combiner))
def _scatter(node: Node) -> Iterator[Strategy]:
    variable, where, updates = node.inputs
    labels = without(axes(variable), 0)
    changes = [*[None] * len(shape(where)), *labels[1:]] if shape(updates) else ()
    return along(node, [labels, (), changes], [labels] * len(node.outputs))
