"""Deletes what no kept node needs, and nodes that only pass a value on."""

from __future__ import annotations

from graphwright.analysis.reachability import ancestors
from graphwright.ir import Effect, Node, Role
from graphwright.ops.control_flow import Switch
from graphwright.rewrite import Context, edits, worklist

_PASS_ON = frozenset(("Identity", "IdentityN"))
_STOP_GRADIENTS = frozenset(("StopGradient", "PreventGradient"))


def run(context: Context) -> None:
    remove_unneeded(context)
    remove_identities(context, "pruning")


def remove_unneeded(context: Context) -> None:
    nodes = list(context.graph.nodes.values())
    # TensorFlow may run every effect in a function, but only what is fetched in the main graph.
    in_function = context.function is not None
    needed = ancestors(
        node
        for node in nodes
        if node.role & Role.KEPT or (in_function and node.op.effect is Effect.WRITES)
    )
    if len(needed) < len(nodes):
        for node in nodes:
            if node not in needed:
                context.graph.remove(node)
        context.fired["remove_unneeded"] += len(nodes) - len(needed)


def remove_identities(context: Context, key: str) -> None:
    names = _PASS_ON if context.workspace.keep_gradients else _PASS_ON | _STOP_GRADIENTS
    for node in worklist(context, key):
        if node.op.name in names and not node.role and not node.op.effect:
            if len(node.inputs) > 1:
                context.fired["split_identity_n"] += _split(context, node)
            elif _bypass(context, node):
                context.fired["remove_identity"] += 1


def _bypass(context: Context, node: Node) -> bool:
    # After a Switch it marks the branch, and converters look for it.
    if not node.inputs or isinstance(node.inputs[0].node.op, Switch):
        return False
    controls = [control for control in node.controls if edits.is_deliberate(control)]
    return edits.bypass(context, node, node.inputs, controls)


def _split(context: Context, node: Node) -> bool:
    """Let readers take each value directly, where waiting for the others means nothing."""
    if node.guards or node.controls:
        return False
    return edits.bypass(context, node, node.inputs, [])
