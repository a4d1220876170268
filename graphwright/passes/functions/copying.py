"""Copies of function bodies, and what they cost."""

from __future__ import annotations

from dataclasses import replace

from graphwright.ir import Function, Graph, Node, Op, Value
from graphwright.ops.sources import Const
from graphwright.rewrite import Workspace

_BYTES_PER_NODE = 150
_GROWTH_BYTES = 400_000
"""How much copies of functions may add to a module. TensorFlow inlines the rest as it loads."""


def weight(function: Function) -> int:
    """Roughly the function's size in a file."""
    assert function.body is not None
    nodes = function.body.nodes.values()
    constants = sum(node.op.value.stored_bytes for node in nodes if type(node.op) is Const)
    return constants + _BYTES_PER_NODE * len(nodes)


def afford(workspace: Workspace, *functions: Function) -> bool:
    """Whether there is room for one more copy of these functions; if so, it is taken."""
    cost = sum(map(weight, functions))
    if workspace.copied_bytes + cost > _GROWTH_BYTES:
        return False
    workspace.copied_bytes += cost
    return True


def has_private_state(function: Function) -> bool:
    """A seeded generator or a named resource belongs to its node, so a copy would not share it."""
    assert function.body is not None
    return any(map(_owns_state, {node.op for node in function.body.nodes.values()}))


def _owns_state(op: Op) -> bool:
    if op.signature is None or "shared_name" in op.signature.attr_kinds:
        return True
    return bool(op.effect and (op.attr("seed") or op.attr("seed2")))


def clone(workspace: Workspace, function: Function, suffix: str) -> Function:
    """A private copy under a new name. The caller edits it, then adds it to the workspace."""
    assert function.body is not None
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in function.body.nodes.values():
        copies[node] = copy = graph.add(node.name, node.op, device=node.device)
        copy.outputs = [Value(copy, value.index) for value in node.outputs]
        copy.extras, copy.role = node.extras, node.role
    for node, copy in copies.items():
        graph.set_inputs(copy, [copies[value.node].outputs[value.index] for value in node.inputs])
        graph.set_controls(copy, [copies[control] for control in node.controls])
    return replace(
        function,
        name=workspace.module.unique_function_name(f"{function.name}_{suffix}"),
        # This lists the arguments by position, and the copy's will differ.
        attrs={key: value for key, value in function.attrs.items() if key != "_input_shapes"},
        body=graph,
        arguments=[copies[node] for node in function.arguments],
        results=[copies[node] for node in function.results],
        control_results=[copies[node] for node in function.control_results],
    )
