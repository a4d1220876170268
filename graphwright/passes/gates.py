"""Edits shared by the passes that take control flow and calls apart."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from graphwright.ir import Node, Value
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
    types = tuple(value.dtype for value in values)
    attrs = inherited_attrs(node.op)
    name, attrs["T"] = ("Identity", types[0]) if len(types) == 1 else ("IdentityN", types)
    edits.become(context, node, context.workspace.ops.get(name, attrs), values, controls)


def keep_outputs(node: Node, outputs: list[Value]) -> None:
    """Renumber a node's outputs, just before it gets an op that has only these."""
    if len(outputs) < len(node.outputs):
        node.extras = None  # Its shape hints go by position.
    node.outputs = list(outputs)
    for index, value in enumerate(outputs):
        value.index = index
