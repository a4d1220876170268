"""Removes the pushes of a loop's forward pass once no backward pass pops them."""

from __future__ import annotations

from graphwright.ir import Node
from graphwright.ops.families import Forwarding
from graphwright.rewrite import EXACT, Context, declare, edits

REMOVE_UNPOPPED_PUSH = declare(
    "remove_unpopped_push", EXACT, "Removes a push onto a stack that nothing pops."
)
PUSH = "StackPushV2"


def remove_unpopped_pushes(context: Context) -> None:
    """Replace each push onto a write-only stack by an Identity of its element."""
    for stack in [node for node in context.graph.nodes.values() if node.op.name == "StackV2"]:
        for push in _pushes_if_unread(stack):
            handle, element = push.inputs
            controls = [*push.controls, edits.anchor(context, handle)]
            edits.replace_with_identity(context, push, [element], controls)
            context.record(REMOVE_UNPOPPED_PUSH, push)


def _pushes_if_unread(stack: Node) -> list[Node]:
    """List the pushes onto a stack; none if anything else uses its handle."""
    handles, pushes = [stack], []
    for node in handles:
        if node.role:
            return []
        for reader in node.readers():
            if any(v.node is node for v in reader.inputs[1:]):
                return []
            if _only_forwards_first_operand(reader):
                handles.append(reader)
            elif reader.op.name == PUSH and not reader.role:
                pushes.append(reader)
            else:
                return []
    return pushes


def _only_forwards_first_operand(node: Node) -> bool:
    sources = (tuple(node.op.forwarded_operands(value.index)) for value in node.outputs)
    return isinstance(node.op, Forwarding) and all(each == (0,) for each in sources)
