"""Folds If, Case and While nodes whose selector or entry condition is constant."""

from __future__ import annotations

from graphwright.ir import Effect, Node, Role
from graphwright.ops.control_flow import Conditional, While
from graphwright.passes.functions import callees, copying, resolution
from graphwright.passes.loops import zero_trip
from graphwright.rewrite import EXACT, Context, declare, edits

CALL_CHOSEN_BRANCH = declare(
    "call_chosen_branch", EXACT, "An If or Case with a constant selector calls just that branch."
)


def resolve(context: Context) -> None:
    """Replace each such conditional by a call, and each zero-trip While by its inputs."""
    for node in [node for node in context.graph.ordered() if node.op.functions]:
        context.check_time()
        if not node.alive or node.role & Role.OPAQUE:
            continue
        if isinstance(node.op, Conditional) and context.allows(CALL_CHOSEN_BRANCH):
            _call_chosen_branch(context, node, node.op)
        elif isinstance(node.op, While) and context.allows(zero_trip.SKIP_LOOP):
            _skip_zero_trip_loop(context, node, node.op)


def _call_chosen_branch(context: Context, node: Node, op: Conditional) -> None:
    selector, *arguments = node.inputs
    if selector.type.shape != () or selector.type.ints is None or not op.callees:
        return
    workspace, chosen = context.workspace, op.chosen(selector.type.ints[0])
    # Calls of one function share its state, while lowered conditionals each have their own.
    branch = workspace.module.functions.get(chosen.name)
    is_shared = workspace.call_sites()[chosen.name] > 1
    if branch is None or (is_shared and copying.has_private_state(context, branch)):
        return
    if callees.may_lose_effect(context, [branch.name]):
        return
    assert op.signature is not None
    name = "StatefulPartitionedCall" if op.signature.is_stateful else "PartitionedCall"
    attrs = dict(edits.inherited_attrs(op), f=chosen, Tin=op.attr("Tin"), Tout=op.attr("Tout"))
    controls = [*node.controls, *edits.anchors(context, [selector])]
    resolution.retarget(context, node, workspace.ops.get(name, attrs), arguments, controls)
    context.record(CALL_CHOSEN_BRANCH, node)


def _skip_zero_trip_loop(context: Context, node: Node, op: While) -> None:
    if not node.inputs or context.workspace.effects.of(op.cond.name) > Effect.READS:
        return
    if zero_trip.entry_condition(context, node) is False:
        copying.update_call_sites(context.workspace, op, ())
        edits.replace_with_identity(context, node, node.inputs, node.controls)
        context.record(zero_trip.SKIP_LOOP, node)
