"""Propagates deadness, and removes the branch that a Switch's constant predicate never takes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable

from graphwright.analysis.effects import taints_of
from graphwright.ir import Node, Op, Role, Taint, Tensor, Value, dtypes
from graphwright.ir.graph import is_back_edge
from graphwright.ops.control_flow import Merge, Switch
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
        is_switch = isinstance(op, Switch) and op.value_form == "Switch"
        if op.name == "Identity":
            origins[node.outputs[0]] = origins.get(node.inputs[0], node.inputs[0])
        elif is_switch and _taken_output(node) is not None:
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
        op = _identity_like(context, merge)
    context.graph.set_op(merge, op)
    context.graph.set_inputs(merge, live)


def _switch_to_identity(context: Context, switch: Node) -> None:
    """Make a Switch an Identity that still has a control dependency on the predicate."""
    data, predicate = switch.inputs
    if _taken_output(switch):
        context.graph.replace_uses(switch.outputs[1], switch.outputs[0])
    op = _identity_like(context, switch)
    controls = [*switch.controls, *edits.anchors(context, [predicate])]
    edits.replace_op(context, switch, op, [data], controls)


def _identity_like(context: Context, node: Node) -> Op:
    name = "RefIdentity" if node.op.output_dtypes[0].is_ref else "Identity"
    attrs = {**edits.inherited_attrs(node.op), "T": node.op.attrs["T"]}
    return context.workspace.ops.get(name, attrs)


class DeadRegion:
    """The nodes and values that are dead if some values are. A Merge needs one live operand."""

    def __init__(self, start: Iterable[Value]) -> None:
        self.values = dict.fromkeys(start)
        self.nodes: dict[Node, None] = {}
        self._live_operands: Counter[Node] = Counter()
        pending = [node for value in self.values for node in self._killed_by(value)]
        for node in pending:
            if node in self.nodes:
                continue
            self.nodes[node] = None
            pending += (each for each in node.control_successors if not isinstance(each.op, Merge))
            for value in node.outputs:
                if value not in self.values:
                    self.values[value] = None
                    pending += self._killed_by(value)

    def _killed_by(self, value: Value) -> list[Node]:
        killed, live = [], self._live_operands
        for user, count in value.users.items():
            if isinstance(user.op, Merge):
                if user not in live:
                    live[user] = len(forward_inputs(user))
                live[user] -= 0 if is_back_edge(value.node, user) else count
            if not live[user]:
                killed.append(user)
        return killed

    @property
    def merges(self) -> list[Node]:
        """The live Merge nodes that have a dead operand."""
        return [merge for merge in self._live_operands if merge not in self.nodes]

    @property
    def is_observed(self) -> bool:
        """Whether a node must stay although it is dead: it has a role, or runs even then."""
        return any(node.role or node.op.runs_when_dead for node in self.nodes)


def forward_inputs(merge: Node) -> list[Value]:
    """List a Merge's operands, without a loop's back edges."""
    return [value for value in merge.inputs if not is_back_edge(value.node, merge)]
