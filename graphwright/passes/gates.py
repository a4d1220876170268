"""Edits that several passes share: waiting as a node did, and standing in for one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from graphwright.ir import Node, Role, Value
from graphwright.rewrite import Context, edits
from graphwright.rewrite.builder import inherited_attrs


def waits_for(context: Context, values: Iterable[Value]) -> list[Node]:
    """Control inputs that have the order, deadness and loop frame of these values."""
    return [edits.anchor(context, value) for value in values if value.node.guards]


def gate(context: Context, name: str, controls: list[Node], device: str) -> list[Node]:
    """A NoOp that stands for all these control inputs; nothing if there are none."""
    no_op = context.workspace.ops.get("NoOp", {})
    return [edits.add(context, name, no_op, (), controls, device)] if controls else []


def start_of(context: Context, node: Node) -> list[Node]:
    """The control inputs for work that must run when, where and only if this node does."""
    controls = [*node.controls, *waits_for(context, node.inputs)]
    return gate(context, f"{node.name}/start", controls, node.device)


def pass_on(
    context: Context, node: Node, values: Sequence[Value], controls: Iterable[Node]
) -> None:
    """Make the node an Identity or IdentityN of these values."""
    op = context.workspace.ops.identity(tuple(x.dtype for x in values), inherited_attrs(node.op))
    edits.become(context, node, op, values, controls)


def give_way(context: Context, node: Node, source: Value) -> None:
    """The node has come to compute nothing but this operand."""
    waits = edits.lost_dependencies(context, node, [source])
    if not edits.bypass(context, node, [source], waits):
        pass_on(context, node, [source], waits)


def unnamed(context: Context, node: Node) -> Node:
    """The node's work, free to change its outputs. A name that the outside knows stays behind,
    on an Identity."""
    if not node.role & Role.KEPT:
        return node
    name = f"{node.name}/{node.op.name}"
    twin = edits.add(context, name, node.op, node.inputs, node.controls, node.device)
    for old, new in zip(node.outputs, twin.outputs, strict=True):
        new.type = old.type
        context.graph.replace_uses(old, new)
    pass_on(context, node, twin.outputs, [twin] if node.op.effect else ())
    return twin


def turn_to_read(context: Context, reader: Node, buffer: Value) -> list[Node]:
    """The control inputs under which a buffer is read no earlier than this node reads it."""
    return [*reader.controls, *waits_for(context, [v for v in reader.inputs if v is not buffer])]


def keep_outputs(node: Node, outputs: list[Value]) -> None:
    """Renumber a node's outputs, just before it gets an op that has only these."""
    if len(outputs) < len(node.outputs):
        node.extras = None  # Its shape hints go by position.
    node.outputs = list(outputs)
    for index, value in enumerate(outputs):
        value.index = index
