"""Removes the branch of a Switch that its constant predicate never takes."""

from __future__ import annotations

from collections import defaultdict

from graphwright.analysis.effects import taints_of
from graphwright.ir import Node, Role, Taint, Tensor, Value, dtypes
from graphwright.ops.control_flow import Switch
from graphwright.passes.loops.deadness import DeadRegion, forward_inputs
from graphwright.rewrite import EXACT, Context, declare, edits

REMOVE_DEAD_BRANCH = declare(
    "remove_dead_branch", EXACT, "Removes the dead branch of a Switch with a constant predicate."
)


def remove(context: Context) -> None:
    """Delete each dead branch, unless something outside the graph could observe it."""
    for group in _constant_switches(context):
        context.check_time()
        switches = [node for node in group if node.alive]
        if any(node.role for node in switches):
            continue
        dead = DeadRegion(node.outputs[not _taken_output(node)] for node in switches)
        if switches and not dead.is_observed and all(map(_can_shrink, dead.merges)):
            _delete_region(context, switches, dead)


def recompute_taints(context: Context) -> None:
    """Clear the taints of the nodes that are no longer in a branch or a loop."""
    for node in context.graph.ordered():
        overwritten = node.taints & Taint.MUTABLE if node.role else 0
        node.taints = taints_of(node) | overwritten


def _constant_switches(context: Context) -> list[list[Node]]:
    """Group the Switches by constant predicate, so that a conditional is removed as a whole."""
    origins: dict[Value, Value] = {}
    groups: dict[Value, list[Node]] = defaultdict(list)
    for node in context.graph.ordered():
        op = node.op
        if op.name == "Identity":
            origins[node.outputs[0]] = origins.get(node.inputs[0], node.inputs[0])
        elif (
            isinstance(op, Switch) and op.value_form == "Switch" and _taken_output(node) is not None
        ):
            groups[origins.get(node.inputs[1], node.inputs[1])].append(node)
    return list(groups.values())


def _taken_output(switch: Node) -> int | None:
    predicate = switch.inputs[1].type
    return predicate.ints[0] if predicate.shape == () and predicate.ints else None


def _has_read_index(merge: Node) -> bool:
    return bool(merge.role or merge.outputs[1].users)


def _can_shrink(merge: Node) -> bool:
    in_loop = len(forward_inputs(merge)) < len(merge.inputs)
    # As an Identity, it would die with a dead control input, which a Merge ignores.
    if in_loop or merge.controls or merge.role & Role.OPAQUE:
        return False
    return not _has_read_index(merge) or (merge.op.name == "Merge" and len(merge.inputs) == 2)


def _delete_region(context: Context, switches: list[Node], dead: DeadRegion) -> None:
    graph = context.graph
    upstream = [source for node in dead.nodes for source in node.predecessors()]
    for merge in dead.merges:
        _shrink_merge(context, merge, [value for value in merge.inputs if value not in dead.values])
    for node in dead.nodes:
        for merge in [each for each in node.control_successors if each not in dead.nodes]:
            graph.swap_control(merge, node, ())
    for node in dead.nodes:
        graph.remove(node)
    for switch in switches:
        if switch.alive:
            _switch_to_identity(context, switch)
    edits.remove_unused(context, [*upstream, *switches])
    context.record(REMOVE_DEAD_BRANCH, *switches[:1])


def _shrink_merge(context: Context, merge: Node, live: list[Value]) -> None:
    """Drop a Merge's dead operands. Their producers are deleted later, with the whole region."""
    ops, attrs = context.workspace.ops, edits.inherited_attrs(merge.op)
    if len(live) > 1:
        op = ops.get(merge.op.name, {**merge.op.attrs, "N": len(live)})
    elif _has_read_index(merge):
        position = ops.constant(Tensor.of(merge.inputs.index(live[0]), dtypes.INT32))
        after = [edits.anchor(context, live[0])]
        index = edits.add(context, f"{merge.name}/index", position, (), after, merge.device)
        op = ops.get("IdentityN", {**attrs, "T": merge.op.output_dtypes})
        live = [*live, *index.outputs]
    else:
        op = ops.get(_identity_for(merge), {**attrs, "T": merge.op.attrs["T"]})
    context.graph.set_op(merge, op)
    context.graph.set_inputs(merge, live)


def _switch_to_identity(context: Context, switch: Node) -> None:
    """Make a Switch an Identity that still has a control dependency on the predicate."""
    data, predicate = switch.inputs
    if _taken_output(switch):
        context.graph.replace_uses(switch.outputs[1], switch.outputs[0])
    attrs = {**edits.inherited_attrs(switch.op), "T": switch.op.attrs["T"]}
    op = context.workspace.ops.get(_identity_for(switch), attrs)
    controls = [*switch.controls, *edits.anchors(context, [predicate])]
    edits.replace_op(context, switch, op, [data], controls)


def _identity_for(node: Node) -> str:
    return "RefIdentity" if node.op.output_dtypes[0].is_ref else "Identity"
