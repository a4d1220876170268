"""Dead code elimination, and the removal of nodes that only forward a value."""

from __future__ import annotations

from graphwright.analysis.reachability import ancestors
from graphwright.ir import Effect, Node, Role
from graphwright.ops.collectives import Collective
from graphwright.ops.control_flow import Switch, While
from graphwright.ops.registry import class_of, names_of
from graphwright.ops.sources import Identity, IdentityN, StopGradient
from graphwright.rewrite import EXACT, Context, declare, edits, worklist

RELEASE_CONTROL_RESULT = declare(
    "release_control_result", EXACT, "A control result that has no effect is no longer one."
)
REMOVE_UNNEEDED = declare("remove_unneeded", EXACT, "Removes the nodes that no kept node needs.")
REMOVE_IDENTITY = declare("remove_identity", EXACT, "An Identity is bypassed.")
SPLIT_IDENTITY_N = declare(
    "split_identity_n", EXACT, "An IdentityN that orders nothing is bypassed."
)
DROP_UNREAD_PORTS = declare(
    "drop_unread_ports", EXACT, "An IdentityN loses the outputs that nothing reads."
)
MAX_FORWARDED_CONTROLS = 32
"""Forwarding more would take quadratic time along a chain whose every link adds one."""

_VIEWS = frozenset(name for name in names_of(Identity, IdentityN) if class_of(name).is_view)
_DIFFERENTIABLE_VIEWS = _VIEWS.difference(names_of(StopGradient))


def run(context: Context) -> None:
    """Delete the nodes that no kept node needs, then bypass Identities."""
    if context.allows(RELEASE_CONTROL_RESULT):
        _release_idle_control_results(context)
    if context.allows(REMOVE_UNNEEDED):
        _remove_unneeded(context)
    remove_identities(context, "pruning")


def _release_idle_control_results(context: Context) -> None:
    """Drop the control results that no longer have an effect, such as a frozen variable's read."""
    function = context.function
    if function is None or context.workspace.reloadable:
        return
    released = [n for n in function.control_results if not n.taints and n.role == Role.KEPT]
    for node in released:
        node.role = 0
    function.control_results = [node for node in function.control_results if node.role]
    if released:
        context.graph.touch(released)
        context.record(RELEASE_CONTROL_RESULT, *released)


def _remove_unneeded(context: Context) -> None:
    nodes = list(context.graph.nodes.values())
    # TensorFlow may run every effect in a function, but only what is fetched in the main graph.
    in_function = context.function is not None
    needed = ancestors(
        node
        for node in nodes
        if node.role & Role.KEPT
        or (in_function and node.op.effect is Effect.WRITES)
        or isinstance(node.op, Collective)  # Its peers block on it, wherever they are.
    )
    if unneeded := [node for node in nodes if node not in needed]:
        for node in unneeded:
            context.graph.remove(node)
        context.record(REMOVE_UNNEEDED, *unneeded)


def remove_identities(context: Context, key: str) -> None:
    """Bypass the Identities that have changed since the pass that `key` names last ran."""
    names = _DIFFERENTIABLE_VIEWS if context.workspace.keep_gradients else _VIEWS
    for node in worklist(context, key, names):
        if node.role or node.op.effect or not node.inputs:
            continue
        if len(node.inputs) == 1:
            _bypass(context, node)
        elif _split(context, node):
            context.record(SPLIT_IDENTITY_N, node)
        elif context.allows(DROP_UNREAD_PORTS):
            _drop_unread_ports(context, node)


def _split(context: Context, node: Node) -> bool:
    is_free = not node.taints and not node.controls and context.allows(SPLIT_IDENTITY_N)
    return is_free and edits.bypass(context, node, node.inputs, [])


def _bypass(context: Context, node: Node) -> None:
    # After a Switch it marks the branch, and converters look for it.
    if isinstance(node.inputs[0].node.op, Switch) or len(node.controls) > MAX_FORWARDED_CONTROLS:
        return
    controls = [control for control in node.controls if edits.control_matters(control)]
    # A session refuses the gradient of a While that has a control input.
    is_extended = controls and context.function is None and context.may_be_differentiated
    if is_extended and any(isinstance(reader.op, While) for reader in node.readers()):
        return
    if context.allows(REMOVE_IDENTITY) and edits.bypass(context, node, node.inputs, controls):
        context.record(REMOVE_IDENTITY, node)


def _drop_unread_ports(context: Context, node: Node) -> None:
    """Drop an IdentityN's unread outputs. Their operands become control dependencies."""
    read = [value for value in node.outputs if value.users]
    if read and len(read) < len(node.outputs):
        inputs = [node.inputs[value.index] for value in read]
        controls = edits.lost_dependencies(context, node, dict.fromkeys(inputs))
        context.graph.keep_outputs(node, read)
        edits.replace_with_identity(context, node, inputs, controls)
        context.record(DROP_UNREAD_PORTS, node)
