"""Finds the variables that keep their declared shape, which TensorFlow does not enforce."""

from __future__ import annotations

from collections import Counter

from graphwright.analysis.inference import Inference
from graphwright.analysis.traversal import skip_identities
from graphwright.ir import Graph, Module, Node, Role, TensorType, Value, dtypes, shapes
from graphwright.ops.resource_keys import resource_key
from graphwright.ops.runtime import Restore
from graphwright.ops.state import Variable


def infer_with_variables(module: Module, inference: Inference) -> None:
    """Infer the main graph, believing a variable's shape only if every assignment then keeps it."""
    graph = module.main
    believed = _candidates(module, graph)
    inference.declared.update((node, [declared]) for node, declared in believed.items())
    inference.run(graph)
    if any(_may_be_resized(node) for node in believed):
        # One variable's shape may have been the proof for another's.
        for node in believed:
            del inference.declared[node]
        inference.run(graph)
        stable = [node for node in believed if not _may_be_resized(node)]
        inference.declared.update((node, [believed[node]]) for node in stable)
        inference.run(graph)


def _candidates(module: Module, graph: Graph) -> dict[Node, TensorType]:
    variables = [node for node in graph.nodes.values() if isinstance(node.op, Variable)]
    if not variables:
        return {}
    nodes = [node for each in module.graphs() for node in each.nodes.values()]
    assignments = (node.op for node in nodes if node.op.written_name == "Assign")
    unchecked = not all(op.attr("validate_shape") for op in assignments)
    indirect = any(f.body is None for f in module.functions.values()) or any(
        node.op.name == "AssignVariableOp"
        and not isinstance(node.inputs[0].node.op, Variable)
        and not is_restored(node.inputs[1])
        for node in nodes
    )
    sharing = Counter(resource_key(node) for node in nodes if isinstance(node.op, Variable))
    believed = {}
    for node in variables:
        op = node.op
        assert isinstance(op, Variable)
        declared = TensorType(op.dtype, op.shape.dims)
        if node.role & Role.FED or sharing[resource_key(node)] > 1:
            continue
        if op.name != "VarHandleOp":
            if declared.shape and not unchecked:  # Old files write "unknown" as an empty shape.
                believed[node] = declared
        elif not any(_escapes_through(user, indirect) for user in node.readers()):
            believed[node] = TensorType(dtypes.RESOURCE, (), held=declared)
    return believed


def _escapes_through(user: Node, indirect_assignments: bool) -> bool:
    op = user.op
    if op.signature is None:
        return True
    if not indirect_assignments:
        return False
    # An op that acts on a variable asks for a handle; one that takes any type passes it on.
    asked_for = sum(arg.dtype is dtypes.RESOURCE for arg in op.signature.inputs)
    given = sum(value.dtype is dtypes.RESOURCE for value in user.inputs)
    return bool(op.functions) or given > asked_for


def is_restored(value: Value) -> bool:
    """Whether a value comes from a checkpoint, which is taken to fit its variable."""
    return isinstance(skip_identities(value).node.op, Restore)


def _may_be_resized(variable: Node) -> bool:
    declared = variable.op.attrs["shape"].dims
    return any(
        user.op.name == "AssignVariableOp"
        and shapes.join_shapes(declared, user.inputs[1].type.shape) != declared
        and not is_restored(user.inputs[1])
        for user in variable.readers()
    )
