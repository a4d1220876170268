"""Gives variables their declared shapes, although loops or branches assign to them."""

from __future__ import annotations

from graphwright.analysis import guesses
from graphwright.analysis.variables import is_restored
from graphwright.ir import Node, Role, TensorType, Value, dtypes, shapes
from graphwright.ops.resource_keys import resource_key
from graphwright.passes.sharding import refinement
from graphwright.passes.sharding.nest import Nest


def proven(nest: Nest) -> dict[Value, TensorType]:
    """Infer with all declared shapes, and give them if each assignment then keeps its own."""
    handles = [node for node in nest.context.graph.nodes.values() if node.op.name == "VarHandleOp"]
    are_distinct = len({resource_key(n) for n in handles if not n.role & Role.FED}) == len(handles)
    if not are_distinct or all(node.outputs[0].type.held for node in handles):
        return {}
    declared = {node.outputs[0]: guesses.declared_types(node)[0] for node in handles}
    refinement.infer(nest, declared)
    if not any(_may_resize(node) for node in nest.nodes() if not nest.bodies(node)):
        return declared
    refinement.infer(nest, {})
    return {}


def _may_resize(node: Node) -> bool:
    if node.op.name != "AssignVariableOp":
        is_opaque = node.op.signature is None or bool(node.op.functions)
        return is_opaque and any(value.dtype is dtypes.RESOURCE for value in node.inputs)
    held, value = node.inputs[0].type.held, node.inputs[1]
    fits = held and shapes.join_shapes(held.shape, value.type.shape) == held.shape
    return not (fits or is_restored(value))
