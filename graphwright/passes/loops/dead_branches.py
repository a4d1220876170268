"""Removes the side of a Switch that its constant predicate never takes."""

from __future__ import annotations

from collections import defaultdict

from graphwright.analysis.effects import taints_of
from graphwright.ir import Node, Role, Taint, Tensor, Value, dtypes
from graphwright.passes.loops.deadness import DeadRegion, entries
from graphwright.rewrite import EXACT, Context, declare, edits

REMOVE_DEAD_BRANCH = declare(
    "remove_dead_branch", EXACT, "The dead side of a Switch with a constant predicate goes."
)


def remove(context: Context) -> None:
    for group in _decided_switches(context):
        context.check_time()
        switches = [node for node in group if node.alive]
        if any(node.role for node in switches):
            continue
        dead = DeadRegion(node.outputs[not _taken(node)] for node in switches)
        if switches and not dead.is_observed and all(map(_can_shrink, dead.merges)):
            _cut(context, switches, dead)


def relax_taints(context: Context) -> None:
    """Nodes that were in a branch or a loop no longer are."""
    for node in context.graph.ordered():
        overwritten = node.taints & Taint.MUTABLE if node.role else 0
        node.taints = taints_of(node) | overwritten


def _decided_switches(context: Context) -> list[list[Node]]:
    """Grouped by predicate, so that a conditional goes as a whole or not at all."""
    origins: dict[Value, Value] = {}
    groups: dict[Value, list[Node]] = defaultdict(list)
    for node in context.graph.ordered():
        if node.op.signature is None:
            continue
        if node.op.name == "Identity":
            origins[node.outputs[0]] = origins.get(node.inputs[0], node.inputs[0])
        elif node.op.name in ("Switch", "RefSwitch") and _taken(node) is not None:
            groups[origins.get(node.inputs[1], node.inputs[1])].append(node)
    return list(groups.values())


def _taken(switch: Node) -> int | None:
    predicate = switch.inputs[1].type
    return predicate.ints[0] if predicate.shape == () and predicate.ints else None


def _has_read_index(merge: Node) -> bool:
    return bool(merge.role or merge.outputs[1].users)


def _can_shrink(merge: Node) -> bool:
    in_loop = len(entries(merge)) < len(merge.inputs)
    # As an Identity, it would die with a dead control input, which a Merge ignores.
    if in_loop or merge.controls or merge.role & Role.OPAQUE:
        return False
    return not _has_read_index(merge) or (merge.op.name == "Merge" and len(merge.inputs) == 2)


def _cut(context: Context, switches: list[Node], dead: DeadRegion) -> None:
    graph = context.graph
    upstream = [source for node in dead.nodes for source in node.predecessors()]
    for merge in dead.merges:
        _shrink(context, merge, [value for value in merge.inputs if value not in dead.values])
    for node in dead.nodes:
        for merge in [
            follower for follower in node.control_successors if follower not in dead.nodes
        ]:
            graph.swap_control(merge, node, ())
    for node in dead.nodes:
        graph.remove(node)
    for switch in switches:
        if switch.alive:
            _straighten(context, switch)
    edits.remove_unused(context, [*upstream, *switches])
    context.record(REMOVE_DEAD_BRANCH, *switches[:1])


def _shrink(context: Context, merge: Node, live: list[Value]) -> None:
    """Does not sweep, as the dead nodes are about to go in one piece."""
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


def _straighten(context: Context, switch: Node) -> None:
    """What is left of a Switch passes its operand on, once the predicate is there."""
    data, predicate = switch.inputs
    if _taken(switch):
        context.graph.replace_uses(switch.outputs[1], switch.outputs[0])
    attrs = {**edits.inherited_attrs(switch.op), "T": switch.op.attrs["T"]}
    op = context.workspace.ops.get(_identity_for(switch), attrs)
    waits = edits.anchors(context, [predicate])
    edits.replace_op(context, switch, op, [data], [*switch.controls, *waits])


def _identity_for(node: Node) -> str:
    return "RefIdentity" if node.op.name.startswith("Ref") else "Identity"
