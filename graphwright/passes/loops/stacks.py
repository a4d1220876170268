"""A loop's forward pass saves values on stacks. Without its backward pass, nothing pops them."""

from __future__ import annotations

from graphwright.ir import Node
from graphwright.rewrite import EXACT, Context, declare, edits

REMOVE_UNPOPPED_PUSH = declare(
    "remove_unpopped_push", EXACT, "A push onto a stack that nothing pops goes."
)
PUSH = "StackPushV2"
_PASSING_ON = ("Enter", "Identity", "Switch")


def remove_unpopped_pushes(context: Context) -> None:
    for stack in [node for node in context.graph.nodes.values() if node.op.name == "StackV2"]:
        for push in _pushes_if_unread(stack):
            handle, element = push.inputs
            edits.replace_with_identity(
                context, push, [element], [*push.controls, edits.anchor(context, handle)]
            )
            context.record(REMOVE_UNPOPPED_PUSH, push)


def _pushes_if_unread(stack: Node) -> list[Node]:
    """All that uses the stack, if it is only pushes."""
    handles, pushes = [stack], []
    for node in handles:
        if node.role or node.op.signature is None:
            return []
        for reader in node.readers():
            if reader.op.signature is None or any(v.node is node for v in reader.inputs[1:]):
                return []
            if reader.op.name in _PASSING_ON:
                handles.append(reader)
            elif reader.op.name == PUSH and not reader.role:
                pushes.append(reader)
            else:
                return []
    return pushes
