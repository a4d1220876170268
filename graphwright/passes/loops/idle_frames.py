"""Removes a Switch/Merge loop whose first test is false."""

from __future__ import annotations

from collections import defaultdict

from graphwright.ir import Effect, Node, Role, Taint
from graphwright.ops.control_flow import Enter
from graphwright.passes.loops import first_test
from graphwright.passes.loops.deadness import DeadRegion, entries
from graphwright.rewrite import Context, edits


def remove(context: Context) -> None:
    frames: dict[str, list[Node]] = defaultdict(list)
    tests = []
    for node in context.graph.nodes.values():
        if isinstance(node.op, Enter):
            frames[node.op.frame_name].append(node)
        elif node.op.name == "LoopCond" and node.op.signature is not None:
            tests.append(node)
    for test in tests:
        context.check_time()
        if test.alive and first_test.of_frame(test) is False:
            _skip(context, test, frames)


def _skip(context: Context, test: Node, frames: dict[str, list[Node]]) -> None:
    variables = {switch: enter for switch in test.readers() if (enter := _enter_of(switch))}
    if not variables:
        return
    frame = frames[next(iter(variables.values())).op.attr("frame_name")]
    body = DeadRegion(switch.outputs[1] for switch in variables)
    head, exits = _outside_body([enter for enter in frame if enter.alive], body)
    if body.is_observed or not all(_may_go(node, test, variables) for node in head):
        return
    if not all(_leaves_unchanged(node, variables) for node in exits):
        return
    doomed = {**head, **body.nodes}
    successors = (after for node in doomed for after in (*node.readers(), *node.control_successors))
    if not all(after in doomed or after in exits for after in successors):
        return

    # An Exit waited for its own variable, and for all that the test read.
    tested = [wait for enter in _tested(test, head) for wait in _waits(context, enter)]
    start = edits.join_controls(context, f"{test.name}/start", tested, test.device)
    upstream = [source for node in doomed for source in node.predecessors()]
    initial = {node: variables[node.inputs[0].node] for node in exits}
    for node, enter in initial.items():
        context.graph.set_inputs(node, enter.inputs)
        context.graph.set_controls(node, [*enter.controls, *start])
    for node in doomed:
        context.graph.remove(node)
    for node in exits:
        if node.alive:
            edits.replace_with_identity(context, node, node.inputs, node.controls)
    edits.remove_unused(context, [*upstream, *start])
    context.record(first_test.SKIP_LOOP, *list(exits)[:1])


def _enter_of(switch: Node) -> Node | None:
    """Where the loop variable that this Switch tests comes in."""
    if switch.op.name != "Switch" or switch.op.signature is None:
        return None
    merged = switch.inputs[0]
    if merged.node.op.name != "Merge" or merged.index or len(first := entries(merged.node)) != 1:
        return None
    enter = first[0].node
    return enter if isinstance(enter.op, Enter) and not enter.taints & Taint.MUTABLE else None


def _outside_body(
    enters: list[Node], body: DeadRegion
) -> tuple[dict[Node, None], dict[Node, None]]:
    """The nodes of the frame that do run, and apart from them its Exit nodes."""
    head: dict[Node, None] = {}
    exits: dict[Node, None] = {}
    pending = list(enters)
    for node in pending:
        if node.op.name == "Exit" and node not in body.nodes:
            exits[node] = None
        elif node not in head and node not in body.nodes:
            head[node] = None
            pending += (*node.readers(), *node.control_successors)
    return head, exits


def _may_go(node: Node, test: Node, variables: dict[Node, Node]) -> bool:
    if node.role:
        return False
    is_plumbing = node is test or node in variables or node.op.name in ("Enter", "Merge")
    return is_plumbing or node.op.effect <= Effect.READS


def _leaves_unchanged(node: Node, variables: dict[Node, Node]) -> bool:
    if node.op.signature is None or node.controls or node.role & Role.OPAQUE:
        return False
    return node.inputs[0].node in variables


def _tested(test: Node, head: dict[Node, None]) -> list[Node]:
    """The Enter nodes that the first test depends on."""
    found, pending = {test}, [test]
    for node in pending:
        fresh = [s for s in dict.fromkeys(node.predecessors()) if s in head and s not in found]
        found.update(fresh)
        pending += fresh
    return [node for node in pending if isinstance(node.op, Enter)]


def _waits(context: Context, enter: Node) -> list[Node]:
    return [*enter.controls, *edits.anchors(context, enter.inputs)]
