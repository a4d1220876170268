"""Removes a Switch/Merge loop whose condition is false on entry."""

from __future__ import annotations

from collections import defaultdict

from graphwright.analysis.traversal import closure
from graphwright.ir import Effect, Node, Role, Taint
from graphwright.ops.control_flow import Enter, LoopCond, Merge
from graphwright.passes.loops import entry_condition
from graphwright.passes.loops.deadness import DeadRegion, forward_inputs
from graphwright.rewrite import Context, edits


def remove(context: Context) -> None:
    """Delete each such frame. Its Exit nodes become Identities of the initial values."""
    frames: dict[str, list[Node]] = defaultdict(list)
    conditions = []
    for node in context.graph.nodes.values():
        if isinstance(node.op, Enter):
            frames[node.op.frame_name].append(node)
        elif isinstance(node.op, LoopCond):
            conditions.append(node)
    for loop_cond in conditions:
        context.check_time()
        if loop_cond.alive and entry_condition.of_frame(loop_cond) is False:
            _skip(context, loop_cond, frames)


def _skip(context: Context, loop_cond: Node, frames: dict[str, list[Node]]) -> None:
    variables = {switch: enter for switch in loop_cond.readers() if (enter := _enter_of(switch))}
    if not variables:
        return
    frame = frames[next(iter(variables.values())).op.attr("frame_name")]
    body = DeadRegion(switch.outputs[1] for switch in variables)
    header, exits = _outside_body([enter for enter in frame if enter.alive], body)
    if body.is_observed or not all(_is_removable(node, loop_cond, variables) for node in header):
        return
    if not all(_exits_initial_value(node, variables) for node in exits):
        return
    removed = {**header, **body.nodes}
    successors = (
        successor for node in removed for successor in (*node.readers(), *node.control_successors)
    )
    if not all(successor in removed or successor in exits for successor in successors):
        return

    # An Exit depended on its own variable, and on all that the condition read.
    needed = [
        control
        for enter in _enters_of_condition(loop_cond, header)
        for control in _dependencies(context, enter)
    ]
    start = edits.join_controls(context, f"{loop_cond.name}/start", needed, loop_cond.device)
    upstream = [source for node in removed for source in node.predecessors()]
    initial = {node: variables[node.inputs[0].node] for node in exits}
    for node, enter in initial.items():
        context.graph.set_inputs(node, enter.inputs)
        context.graph.set_controls(node, [*enter.controls, *start])
    for node in removed:
        context.graph.remove(node)
    for node in exits:
        if node.alive:
            edits.replace_with_identity(context, node, node.inputs, node.controls)
    edits.remove_unused(context, [*upstream, *start])
    context.record(entry_condition.SKIP_LOOP, *list(exits)[:1])


def _enter_of(switch: Node) -> Node | None:
    """Find the Enter of the loop variable that this Switch routes."""
    if switch.op.name != "Switch":
        return None
    merged = switch.inputs[0]
    if (
        merged.node.op.name != "Merge"
        or merged.index
        or len(first := forward_inputs(merged.node)) != 1
    ):
        return None
    enter = first[0].node
    return enter if isinstance(enter.op, Enter) and not enter.taints & Taint.MUTABLE else None


def _outside_body(
    enters: list[Node], body: DeadRegion
) -> tuple[dict[Node, None], dict[Node, None]]:
    """Split the nodes of the frame that do run into the loop's header and its Exit nodes."""

    def successors(node: Node) -> list[Node]:
        is_last = node.op.name == "Exit" or node in body.nodes
        return [] if is_last else [*node.readers(), *node.control_successors]

    live = [node for node in closure(enters, successors) if node not in body.nodes]
    exits = {node: None for node in live if node.op.name == "Exit"}
    return {node: None for node in live if node not in exits}, exits


def _is_removable(node: Node, loop_cond: Node, variables: dict[Node, Node]) -> bool:
    if node.role:
        return False
    is_entry = isinstance(node.op, Enter | Merge) and not node.op.is_ref_form
    return is_entry or node is loop_cond or node in variables or node.op.effect <= Effect.READS


def _exits_initial_value(node: Node, variables: dict[Node, Node]) -> bool:
    if node.controls or node.role & Role.OPAQUE:
        return False
    return node.inputs[0].node in variables


def _enters_of_condition(loop_cond: Node, header: dict[Node, None]) -> list[Node]:
    """List the Enter nodes that the loop's condition depends on."""
    upstream = closure([loop_cond], lambda node: filter(header.__contains__, node.predecessors()))
    return [node for node in upstream if isinstance(node.op, Enter)]


def _dependencies(context: Context, enter: Node) -> list[Node]:
    return [*enter.controls, *edits.anchors(context, enter.inputs)]
