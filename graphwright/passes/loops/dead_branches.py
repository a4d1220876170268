"""Removes the side of a Switch that its constant predicate never takes."""

from __future__ import annotations

from collections import defaultdict

from graphwright.analysis.effects import guards_of
from graphwright.ir import Guard, Node, Role, Tensor, Value, dtypes
from graphwright.ir.graph import is_back_edge
from graphwright.ops.control_flow import Merge
from graphwright.rewrite import Context, edits
from graphwright.rewrite.builder import inherited_attrs


def remove(context: Context) -> None:
    graph = context.graph
    by_predicate: dict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes.values():
        if node.op.name in ("Switch", "RefSwitch") and _taken(node) is not None:
            predicate = node.inputs[1]
            while predicate.node.op.name == "Identity" and not predicate.node.op.effect:
                predicate = predicate.node.inputs[0]
            by_predicate[predicate].append(node)
    for group in by_predicate.values():
        context.check_time()
        switches = [node for node in group if node.alive]
        dead_values, dead = _spread([node.outputs[not _taken(node)] for node in switches])
        merges = {n: None for v in dead_values for n in v.users if n not in dead}
        if any(n.role or n.op.name == "ControlTrigger" for n in dead):
            continue
        if any(node.role & (Role.PINNED | Role.FED) for node in (*switches, *merges)):
            continue
        if all(_can_shrink(node) for node in merges) and not any(n.role for n in switches):
            _cut(context, switches, list(merges), dead_values, dead)
    if context.fired["remove_dead_branch"]:
        _relax_guards(context)


def _taken(switch: Node) -> int | None:
    if switch.op.signature is None or switch.inputs[1].type.shape != ():
        return None
    known = switch.inputs[1].type.ints
    return None if known is None else known[0]


def _spread(start: list[Value]) -> tuple[dict[Value, None], dict[Node, None]]:
    """All that is dead if these values are. A Merge lives while any of its operands does."""
    values: dict[Value, None] = dict.fromkeys(start)
    nodes: dict[Node, None] = {}
    pending = [user for value in start for user in value.users]
    for node in pending:
        if node in nodes:
            continue
        if isinstance(node.op, Merge) and not all(
            value in values or is_back_edge(value.node, node) for value in node.inputs
        ):
            continue
        nodes[node] = None
        values.update(dict.fromkeys(node.outputs))
        pending += (*node.readers(), *node.followers)
    return values, nodes


def _can_shrink(merge: Node) -> bool:
    in_loop = any(is_back_edge(value.node, merge) for value in merge.inputs)
    index_is_read = merge.role or merge.outputs[1].users
    # As an Identity, it would die with a dead control input, which a Merge ignores.
    return not (in_loop or merge.controls or (index_is_read and len(merge.inputs) > 2))


def _cut(
    context: Context,
    switches: list[Node],
    merges: list[Node],
    dead_values: dict[Value, None],
    dead: dict[Node, None],
) -> None:
    graph = context.graph
    upstream = [source for node in dead for source in node.predecessors()]
    for merge in merges:
        _shrink(context, merge, [v for v in merge.inputs if v not in dead_values])
    for node in dead:
        for follower in [follower for follower in node.followers if follower not in dead]:
            graph.swap_control(follower, node, ())
    for node in dead:
        if node.alive:
            graph.remove(node)
    for switch in switches:
        if switch.alive:
            _straighten(context, switch)
    edits.sweep(context, upstream)
    context.fired["remove_dead_branch"] += 1


def _shrink(context: Context, merge: Node, live: list[Value]) -> None:
    graph, ops = context.graph, context.workspace.ops
    if len(live) > 1:
        graph.set_op(merge, ops.get(merge.op.name, {**merge.op.attrs, "N": len(live)}))
        graph.set_inputs(merge, live)
        return
    name = "RefIdentity" if merge.op.name == "RefMerge" else "Identity"
    op, inputs = ops.get(name, {**inherited_attrs(merge.op), "T": live[0].dtype}), live
    if merge.role or merge.outputs[1].users:
        position = ops.constant(Tensor.of(merge.inputs.index(live[0]), dtypes.INT32))
        after = [edits.anchor(context, live[0])]
        index = edits.add(context, f"{merge.name}/index", position, (), after, merge.device)
        op = ops.get("IdentityN", {"T": (live[0].dtype, dtypes.INT32)})
        inputs = [*live, *index.outputs]
    graph.set_op(merge, op)
    graph.set_inputs(merge, inputs)


def _straighten(context: Context, switch: Node) -> None:
    """What is left of a Switch passes its operand on, once the predicate is there."""
    data, predicate = switch.inputs
    if _taken(switch):
        context.graph.replace_uses(switch.outputs[1], switch.outputs[0])
    name = "RefIdentity" if switch.op.name == "RefSwitch" else "Identity"
    op = context.workspace.ops.get(name, {**inherited_attrs(switch.op), "T": data.dtype})
    waits = [edits.anchor(context, predicate)] if predicate.node.guards else []
    edits.become(context, switch, op, [data], [*switch.controls, *waits])


def _relax_guards(context: Context) -> None:
    """Nodes that were in a branch no longer are."""
    for node in context.graph.ordered():
        overwritten = node.guards & Guard.MUTABLE if node.role else 0
        node.guards = guards_of(node) | overwritten
