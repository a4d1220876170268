"""Removes control edges that order nothing, and nodes that only carry them."""

from __future__ import annotations

import bisect
from collections import defaultdict

from graphwright.analysis.reachability import AncestorSpans, nearby_ancestors
from graphwright.ir import Node, Role
from graphwright.passes.pruning import remove_identities
from graphwright.rewrite import Context, edits, worklist
from graphwright.rewrite.builder import inherited_attrs

_SEARCH_BUDGET = 24


def run(context: Context) -> None:
    _remove_idle(context)
    waiting = [node for node in context.graph.nodes.values() if node.controls]
    if waiting:
        _remove_implied(context, waiting)
        _remove_idle(context)
        _bundle_by_device(context, waiting)
    remove_identities(context, "dependency")


def _remove_idle(context: Context) -> None:
    graph = context.graph
    for node in worklist(context, _remove_idle):
        if not node.followers:
            continue
        if not edits.is_deliberate(node):
            context.fired["drop_idle_control_edge"] += len(node.followers)
            for follower in list(node.followers):
                graph.swap_control(follower, node, ())
            edits.sweep(context, [node])
        elif edits.is_unobserved(node):
            if edits.dissolve(context, node):
                context.fired["bypass_unread_node"] += 1
                edits.sweep(context, node.predecessors())
            elif node.op.name not in ("NoOp", "Identity"):
                no_op = context.workspace.ops.get("NoOp", inherited_attrs(node.op))
                edits.become(context, node, no_op, (), edits.lost_dependencies(context, node, ()))
                context.fired["unread_node_to_no_op"] += 1


def _remove_implied(context: Context, waiting: list[Node]) -> None:
    """A control edge is implied when its source is upstream of another of the node's inputs."""
    spans = AncestorSpans(context.graph)
    released: list[Node] = []
    for node in waiting:
        if not edits.accepts_controls(node) or node.op.name == "ControlTrigger":
            continue
        context.check_time()
        sources = node.predecessors()
        controls = sorted(node.controls, key=spans.position.__getitem__)
        positions = [spans.position[control] for control in controls]
        # A fed operand's node does not run, but a control edge from it makes it run.
        implied = {value.node for value in node.inputs if not value.node.role & Role.FED}
        reached = 0
        for low, high in sorted({span for source in sources for span in spans.before(source)}):
            start = max(reached, bisect.bisect_left(positions, low))
            reached = max(reached, bisect.bisect_right(positions, high))
            implied.update(controls[start:reached])
        if not implied.issuperset(controls):
            implied |= nearby_ancestors(sources, _SEARCH_BUDGET + 4 * len(controls))
        for control in controls:
            if control in implied and not edits.needs_anchor(control) and not _calls(node):
                context.graph.swap_control(node, control, ())
                context.fired["drop_implied_control_edge"] += 1
                released.append(control)
    edits.sweep(context, released)


def _calls(node: Node) -> bool:
    """Once TensorFlow inlines a call, only its control inputs hold back the whole body."""
    return bool(node.op.functions) or node.op.signature is None


def _bundle_by_device(context: Context, waiting: list[Node]) -> None:
    """Several control edges from one other device cost one transfer if they meet there first."""
    for node in waiting:
        if not node.alive or not node.device or not edits.accepts_controls(node):
            continue
        by_device = defaultdict(list)
        for control in node.controls:
            if control.device and control.device != node.device:
                by_device[control.device].append(control)
        for device, group in by_device.items():
            if len(group) > 1 and node.op.name != "ControlTrigger":
                no_op = context.workspace.ops.get("NoOp", {})
                bundle = edits.add(context, f"{node.name}/controls", no_op, (), group, device)
                for control in group:
                    context.graph.swap_control(node, control, (bundle,))
                context.fired["bundle_cross_device_controls"] += 1
