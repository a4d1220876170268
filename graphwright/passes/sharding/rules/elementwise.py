"""Element-wise ops, and updates of sharded variables. A mirrored variable needs no rule."""

from __future__ import annotations

from collections.abc import Iterator

from graphwright.ir import Node
from graphwright.ops import training
from graphwright.ops.elementwise import Gradient
from graphwright.ops.families import Combiner
from graphwright.ops.registry import names_of, versions
from graphwright.ops.state import Assignment, SparseOptimizerUpdate
from graphwright.passes.sharding.rules.table import (
    ELEMENTWISE,
    along,
    axes,
    linear,
    rule,
    shape,
    without,
)
from graphwright.passes.sharding.shardings import ANY_SHARDING, REPLICATED, Strategy


@rule(ELEMENTWISE, "ZerosLike", "OnesLike", "ClipByValue", "LeakyReluGrad", *names_of(Gradient))
@rule("Snapshot", *versions("CheckNumerics"))
def _broadcasting(node: Node) -> Iterator[Strategy]:
    labels = axes(node.outputs[0])
    return along(node, [labels[len(labels) - len(shape(x)) :] for x in node.inputs], [labels])


@rule("Add", "AddV2", "AddN", "Sub", "Neg", "Identity", "StopGradient", "PreventGradient")
def _summing(node: Node) -> Iterator[Strategy]:
    yield linear(node, len(node.inputs))
    yield from _broadcasting(node)


@rule("Select")
def _select_rows(node: Node) -> Iterator[Strategy]:
    """Its condition may be a vector, which then picks rows."""
    return along(node, list(map(axes, node.inputs)), [axes(node.outputs[0])])


@rule("IdentityN")
def _passing_on(node: Node) -> Iterator[Strategy]:
    yield Strategy([ANY_SHARDING] * len(node.inputs), [ANY_SHARDING] * len(node.outputs))


@rule("Assert")
def _asserting(node: Node) -> Iterator[Strategy]:
    """Each replica prints its own part of the data."""
    yield Strategy([REPLICATED, *[ANY_SHARDING] * (len(node.inputs) - 1)], [])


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
