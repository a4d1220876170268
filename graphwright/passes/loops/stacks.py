"""A loop's forward pass saves values on stacks. Without its backward pass, nothing pops them."""

from __future__ import annotations

from graphwright.ir import Node
from graphwright.rewrite import Context, edits

_PASSING_ON = ("Enter", "Identity", "Switch")


def remove_unpopped_pushes(context: Context) -> None:
    for stack in [node for node in context.graph.nodes.values() if node.op.name == "StackV2"]:
        for push in _pushes_if_unread(stack):
            handle, element = push.inputs
            identity = context.workspace.ops.get("Identity", {"T": element.dtype})
            waits = [*push.controls, edits.anchor(context, handle)]
            edits.become(context, push, identity, [element], waits)
            context.fired["remove_unpopped_push"] += 1


def _pushes_if_unread(stack: Node) -> list[Node]:
    """All that uses the stack, if it is only pushes."""
    handles, pushes = {stack: None}, {}
    pending = [stack]
    for node in pending:
        if node.role or node.op.signature is None:
            return []
        for reader in node.readers():
            if reader.op.name in _PASSING_ON:
                pending += [] if reader in handles else [reader]
                handles[reader] = None
            elif reader.op.name == "StackPushV2" and reader.op.signature and not reader.role:
                pushes[reader] = None
            else:
                return []
    return [] if any(push.inputs[1].node in handles for push in pushes) else list(pushes)
