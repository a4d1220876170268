"""Edits that keep a graph's ordering, deadness and loop frames intact.

A node waits for all that it reads. When a rewrite stops reading something, the wait can go too,
unless that node is guarded (see `Guard`); then it must live on as a control edge.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from graphwright.analysis.effects import guards_of, is_transparent
from graphwright.analysis.reachability import nearby_ancestors
from graphwright.ir import Effect, Guard, Node, Op, Role, Value
from graphwright.ops.control_flow import Merge, Switch
from graphwright.rewrite.context import Context

_SEARCH_BUDGET = 12
_TRACE_BUDGET = 200
_WIDEST_DISSOLVED = 32


def add(
    context: Context,
    name: str,
    op: Op,
    inputs: Sequence[Value] = (),
    controls: Iterable[Node] = (),
    device: str = "",
) -> Node:
    """A new node, with its guards and types worked out."""
    node = context.graph.add(name, op, inputs, controls, device)
    node.guards = guards_of(node)
    context.workspace.inference.refresh(node)
    return node


def become(
    context: Context, node: Node, op: Op, inputs: Sequence[Value], controls: Iterable[Node]
) -> None:
    """Compute a node's outputs another way, under the same name."""
    graph, before = context.graph, node.predecessors()
    if op is not node.op:
        extras = node.extras if len(op.output_dtypes) == len(node.outputs) else None
        graph.set_op(node, op)
        node.extras = extras  # Shape hints and full types describe the outputs, which stay.
    graph.set_inputs(node, inputs)
    if controls or node.controls:
        graph.set_controls(node, controls)
    node.guards = guards_of(node)
    graph.log += context.workspace.inference.refresh(node)
    sweep(context, before)


def needs_anchor(node: Node) -> bool:
    """Whether a control edge from this node differs from waiting for one of its outputs.

    One from a Switch ignores the branch, and one from a fed node defeats the feed. Once TensorFlow
    inlines a call, If or While, one from it waits only for the functions' control results.
    """
    if node.role & Role.FED:
        return node.op.written_name not in ("Placeholder", "PlaceholderV2")
    return isinstance(node.op, Switch) or bool(node.op.functions and node.guards)


def anchor(context: Context, value: Value) -> Node:
    """A node that a control edge can come from, to wait exactly as reading the value would."""
    node = value.node
    if not needs_anchor(node):
        return node
    for user in value.users:
        if user.op.name == "Identity" and not user.controls and not user.role & Role.FED:
            return user
    identity = context.workspace.ops.get("Identity", {"T": value.dtype})
    return add(context, f"{node.name}/anchor", identity, [value], device=node.device)


def lost_dependencies(context: Context, node: Node, kept: Collection[Value]) -> list[Node]:
    """The control inputs that a replacement of `node` needs, if it reads only `kept`."""
    if not node.guards:
        return [control for control in node.controls if is_deliberate(control)]
    controls = dict.fromkeys(node.controls)
    traced, pending = {node}, list(node.inputs)
    for value in pending:
        source = value.node
        if not source.guards or value in kept or source in traced:
            continue
        if len(pending) < _TRACE_BUDGET and _is_worth_tracing(source, traced, kept):
            traced.add(source)
            pending += source.inputs
            controls.update(dict.fromkeys(source.controls))
        else:
            controls[anchor(context, value)] = None
    if not controls:
        return []
    sources = [value.node for value in kept]
    implied = nearby_ancestors(sources, _SEARCH_BUDGET).union(sources)
    # Once TensorFlow inlines a call, its results do not wait for its effects; a control edge does.
    return [
        control
        for control in controls
        if is_deliberate(control)
        and (control not in implied or needs_anchor(control) or control.op.functions)
    ]


def _is_worth_tracing(node: Node, traced: set[Node], kept: Collection[Value]) -> bool:
    """Whether to wait for this node's inputs instead: it is likely to go, or is being bypassed."""
    if not is_transparent(node) or node.op.name == "Identity":
        return False
    return (
        not node.inputs
        or node.outputs[0].type.items is not None
        or all(len(v.users) <= len(traced) and traced.issuperset(v.users) for v in node.outputs)
        or any(value in kept for value in node.inputs)
    )


def is_deliberate(control: Node) -> bool:
    """Whether a control edge from here can matter: for meaning, or to schedule real work."""
    if control.guards:
        is_bare_source = control.op.effect is Effect.SOURCE and not control.predecessors()
        return not is_bare_source or control.op.name == "_Arg"
    return bool(control.inputs or control.controls) and control.op.effect is not Effect.SOURCE


def accepts_controls(node: Node) -> bool:
    """A Merge ignores dead control inputs, and a function's result cannot have any."""
    return not isinstance(node.op, Merge) and node.op.name != "_Retval"


def is_cheap_to_forward(sources: int, targets: int) -> bool:
    """Whether joining each source to each target takes no more edges than a node between them."""
    return sources * targets <= sources + targets


def bypass(context: Context, node: Node, values: Sequence[Value], controls: list[Node]) -> bool:
    """Delete a node whose outputs equal `values` once `controls` have run, if that is safe."""
    if node.role or not all(_may_read_directly(node, value) for value in values):
        return False
    readers, followers = node.readers(), list(node.followers)
    if controls and not (
        is_cheap_to_forward(len(controls), len(readers) + len(followers))
        and all(map(accepts_controls, readers))
    ):
        return False
    if followers and not (
        all(map(accepts_controls, followers)) and not any(needs_anchor(v.node) for v in values)
    ):
        return False
    graph = context.graph
    for old, new in zip(node.outputs, values, strict=False):
        graph.replace_uses(old, new)
    if controls:
        for reader in readers:
            graph.add_controls(reader, controls)
    if followers:
        _redirect(context, node, [*controls, *(v.node for v in values if is_deliberate(v.node))])
    graph.remove(node)
    sweep(context, node.predecessors())
    return True


def _may_read_directly(node: Node, value: Value) -> bool:
    source = value.node
    declared = source.op.output_dtypes
    may_be_ref = declared[value.index].is_ref if declared else source.guards & Guard.MUTABLE
    if may_be_ref or source.op.written_name in ("_Recv", "_HostRecv"):
        return False
    if not node.device or node.device == source.device:
        return True
    # The node is a transfer between devices, which its readers may cause anyway.
    return all(reader.device == node.device for reader in node.readers())


def _redirect(context: Context, node: Node, sources: list[Node]) -> None:
    """Make the followers of `node` wait for `sources` instead."""
    for follower in list(node.followers):
        context.graph.swap_control(follower, node, sources)


def dissolve(context: Context, node: Node) -> bool:
    """Delete an unread node without effects, handing what it waits for to its followers."""
    # A barrier is asked once for each follower that leaves it, so its answer must take no search.
    if len(node.followers) > 1 and len(node.controls) + len(node.inputs) > _WIDEST_DISSOLVED:
        return False
    values = [value for value in node.inputs if value.node.guards]
    if any(needs_anchor(value.node) for value in values):
        return False
    waited = dict.fromkeys((*node.controls, *(value.node for value in values)))
    sources = [source for source in waited if is_deliberate(source)]
    followers = node.followers
    if not is_cheap_to_forward(len(sources), len(followers)):
        return False
    # Many followers should not move again and again along a chain of NoOps, or of calls to inline.
    is_link = (is_unobserved(source) or source.op.functions for source in sources)
    if len(followers) > _WIDEST_DISSOLVED and any(is_link):
        return False
    if sources and not all(map(accepts_controls, followers)):
        return False
    if _crossings(sources, followers) > _crossings(sources, [node]) + _crossings([node], followers):
        return False
    _redirect(context, node, sources)
    context.graph.remove(node)
    return True


def _crossings(sources: Iterable[Node], targets: Collection[Node]) -> int:
    return sum(source.device != target.device for source in sources for target in targets)


def is_unobserved(node: Node) -> bool:
    """Whether the node matters only as a link between control edges, if at all."""
    return node.op.effect <= Effect.READS and not node.role and not node.has_readers


def sweep(context: Context, candidates: Iterable[Node]) -> None:
    """Delete those of these nodes that nothing needs any more, and so on upstream."""
    pending = list(candidates)
    while pending:
        node = pending.pop()
        if not node.alive or not is_unobserved(node):
            continue
        if not node.followers:
            context.graph.remove(node)
        elif node.op.effect is Effect.SOURCE or not dissolve(context, node):
            continue
        pending += node.predecessors()
