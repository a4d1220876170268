"""The editing API: compound edits that keep a graph's types, ordering, deadness and frames intact.

A node depends on all that it reads. When a rewrite stops reading a node, that dependency can go
too, unless the node is tainted (see `Taint`); then it must live on as a control dependency.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from graphwright.analysis.effects import is_transparent, taints_of
from graphwright.analysis.reachability import nearby_ancestors
from graphwright.ir import Extras, Node, Op, Role, Taint, Value
from graphwright.ir.op import READS, SOURCE
from graphwright.ops.control_flow import Functional, Merge, Recv, Switch
from graphwright.ops.sources import FunctionArgument, FunctionResult, RequiredInput
from graphwright.rewrite.context import Context

_SEARCH_BUDGET = 12
_TRACE_BUDGET = 200
_WIDEST_BYPASSED = 32


def inherited_attrs(op: Op) -> dict[str, Any]:
    """The private attributes that go on to a node's replacement. A call's describe the call."""
    if isinstance(op, Functional):
        return {key: value for key, value in op.attrs.items() if key == "_class"}
    return {key: value for key, value in op.attrs.items() if key[:1] == "_"}


def add(
    context: Context,
    name: str,
    op: Op,
    inputs: Sequence[Value] = (),
    controls: Iterable[Node] = (),
    device: str = "",
    extras: Extras | None = None,
) -> Node:
    """Add a node, and work out its taints and types."""
    node = context.graph.add(name, op, inputs, controls, device, extras)
    node.taints = taints_of(node)
    context.workspace.inference.refresh(node)
    return node


def set_attrs(context: Context, node: Node, /, **changes: Any) -> None:
    """Change some attributes of a node. None removes one."""
    context.graph.set_op(node, context.workspace.op_like(node.op, **changes), node.extras)


def replace_op(
    context: Context, node: Node, op: Op, inputs: Sequence[Value], controls: Iterable[Node]
) -> None:
    """Compute a node's outputs another way, under the same name."""
    graph, before = context.graph, node.predecessors()
    if op is not node.op:
        # Shape hints and full types describe the outputs, which stay.
        graph.set_op(node, op, node.extras if len(op.output_dtypes) == len(node.outputs) else None)
    graph.set_inputs(node, inputs)
    if controls or node.controls:
        graph.set_controls(node, controls)
    node.taints = taints_of(node)
    graph.touch(context.workspace.inference.refresh(node))
    remove_unused(context, before)


def replace_with_identity(
    context: Context, node: Node, values: Sequence[Value], controls: Iterable[Node]
) -> None:
    """Make the node an Identity or IdentityN of these values, or a NoOp if there are none."""
    op = context.workspace.ops.identity(tuple(x.dtype for x in values), inherited_attrs(node.op))
    replace_op(context, node, op, values, controls)


def replace_with_value(context: Context, node: Node, value: Value) -> None:
    """Have the node's readers read this value. If its name must stay, it becomes an Identity."""
    controls = lost_dependencies(context, node, [value])
    if not bypass(context, node, [value], controls):
        replace_with_identity(context, node, [value], controls)


def detach_name(context: Context, node: Node) -> Node:
    """If the node is fetched, clone it and leave an Identity under its name. Return the clone."""
    if not node.role & Role.KEPT:
        return node
    name = f"{node.name}/{node.op.name}"
    clone = add(context, name, node.op, node.inputs, node.controls, node.device)
    for old, new in zip(node.outputs, clone.outputs, strict=True):
        new.type = old.type
        context.graph.replace_uses(old, new)
    replace_with_identity(context, node, clone.outputs, [clone] if node.op.effect else ())
    return clone


def needs_anchor(node: Node) -> bool:
    """Whether a control edge from this node differs from a dependency on one of its outputs.

    One from a Switch ignores the branch, and one from a fed node defeats the feed. Once TensorFlow
    inlines a call, If or While, one from it depends only on the functions' control results.
    """
    if node.role & Role.FED:
        return not node.op.is_written_as(RequiredInput)
    return isinstance(node.op, Switch) or bool(node.op.functions and node.taints)


def anchor(context: Context, value: Value) -> Node:
    """The source for a control edge that means exactly what reading the value would."""
    node = value.node
    if not needs_anchor(node):
        return node
    for user in value.users:
        if user.op.name == "Identity" and not user.controls and not user.role & Role.FED:
            return user
    identity = context.workspace.ops.get("Identity", {"T": value.dtype})
    return add(context, f"{node.name}/anchor", identity, [value], device=node.device)


def anchors(context: Context, values: Iterable[Value]) -> list[Node]:
    """Control inputs that carry the order, deadness and loop frame of these values."""
    return [anchor(context, value) for value in values if value.node.taints]


def join_controls(context: Context, name: str, controls: list[Node], device: str) -> list[Node]:
    """A NoOp that depends on all these nodes, as a list of one; empty if there are none."""
    no_op = context.workspace.ops.get("NoOp", {})
    return [add(context, name, no_op, (), controls, device)] if controls else []


def start_controls(context: Context, node: Node) -> list[Node]:
    """The control inputs for work that must run when, where and only if this node does."""
    controls = [*node.controls, *anchors(context, node.inputs)]
    return join_controls(context, f"{node.name}/start", controls, node.device)


def controls_for_read(context: Context, reader: Node, buffer: Value) -> list[Node]:
    """The control inputs under which a buffer is read no earlier than this node reads it."""
    return [*reader.controls, *anchors(context, [v for v in reader.inputs if v is not buffer])]


def lost_dependencies(context: Context, node: Node, kept: Collection[Value]) -> list[Node]:
    """The control inputs that a replacement of `node` needs, if it reads only `kept`."""
    if not node.taints:
        return [control for control in node.controls if control_matters(control)]
    controls = dict.fromkeys(node.controls)
    traced, pending = {node}, list(node.inputs)
    for value in pending:
        source = value.node
        if not source.taints or value in kept or source in traced:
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
    # Once TensorFlow inlines a call, its results do not depend on its effects; a control edge does.
    return [
        control
        for control in controls
        if control_matters(control)
        and (control not in implied or needs_anchor(control) or control.op.functions)
    ]


def _is_worth_tracing(node: Node, traced: set[Node], kept: Collection[Value]) -> bool:
    """Whether to depend on this node's inputs instead: it is likely to go, or is being bypassed."""
    if not is_transparent(node) or node.op.name == "Identity":
        return False
    return (
        not node.inputs
        or node.outputs[0].type.items is not None
        or all(len(v.users) <= len(traced) and traced.issuperset(v.users) for v in node.outputs)
        or any(value in kept for value in node.inputs)
    )


def control_matters(control: Node) -> bool:
    """Whether a control edge from here can matter: for meaning, or to schedule real work."""
    if control.taints:
        is_bare_source = control.op.effect is SOURCE and not control.predecessors()
        return not is_bare_source or isinstance(control.op, FunctionArgument)
    return bool(control.inputs or control.controls) and control.op.effect is not SOURCE


def accepts_controls(node: Node) -> bool:
    """Whether a control input holds the node back: a Merge ignores a dead one, and a function's
    result cannot have any."""
    return not isinstance(node.op, Merge | FunctionResult)


def _is_cheap_to_forward(sources: int, targets: int) -> bool:
    """Whether joining each source to each target takes no more edges than a node between them."""
    return sources * targets <= sources + targets


def bypass(context: Context, node: Node, values: Sequence[Value], controls: list[Node]) -> bool:
    """Delete a node whose outputs equal `values` once `controls` have run, if that is safe."""
    if node.role:
        return False
    for value in values:
        if not _may_read_directly(node, value):
            return False
    readers, successors = node.readers() if controls else [], node.control_successors
    if controls and not (
        _is_cheap_to_forward(len(controls), len(readers) + len(successors))
        and all(map(accepts_controls, readers))
    ):
        return False
    if successors and not (
        all(map(accepts_controls, successors)) and not any(needs_anchor(v.node) for v in values)
    ):
        return False
    graph = context.graph
    for old, new in zip(node.outputs, values, strict=False):
        graph.replace_uses(old, new)
    if controls:
        for reader in readers:
            graph.add_controls(reader, controls)
    if successors:
        producers = [value.node for value in values if control_matters(value.node)]
        _redirect(context, node, [*controls, *producers])
    graph.remove(node)
    for observer in context.workspace.observers if values else ():
        observer.replaced(node, values[0].node)
    remove_unused(context, node.predecessors())
    return True


def _may_read_directly(node: Node, value: Value) -> bool:
    source = value.node
    declared = source.op.output_dtypes
    may_be_ref = declared[value.index].is_ref if declared else source.taints & Taint.MUTABLE
    if may_be_ref or source.op.is_written_as(Recv):
        return False
    if not node.device or node.device == source.device:
        return True
    # The node is a transfer between devices, which its readers may cause anyway.
    return all(reader.device == node.device for reader in node.readers())


def _redirect(context: Context, node: Node, sources: list[Node]) -> None:
    """Make the control successors of `node` depend on `sources` instead."""
    for successor in list(node.control_successors):
        context.graph.swap_control(successor, node, sources)


def bypass_controls(context: Context, node: Node) -> bool:
    """Delete an unread node without effects, handing its dependencies to its control successors."""
    successors = node.control_successors
    # A barrier is asked once for each successor that leaves it, so its answer must take no search.
    if len(successors) > 1 and len(node.controls) + len(node.inputs) > _WIDEST_BYPASSED:
        return False
    values = [value for value in node.inputs if value.node.taints]
    if any(needs_anchor(value.node) for value in values):
        return False
    needed = dict.fromkeys((*node.controls, *(value.node for value in values)))
    sources = [source for source in needed if control_matters(source)]
    if not _is_cheap_to_forward(len(sources), len(successors)):
        return False
    # Many successors should not move again and again along a chain of NoOps, or of calls to inline.
    is_link = (is_unused(source) or source.op.functions for source in sources)
    if len(successors) > _WIDEST_BYPASSED and any(is_link):
        return False
    if sources and not all(map(accepts_controls, successors)):
        return False
    direct = _crossings(sources, successors)
    if direct > _crossings(sources, [node]) + _crossings([node], successors):
        return False
    _redirect(context, node, sources)
    context.graph.remove(node)
    return True


def _crossings(sources: Iterable[Node], targets: Collection[Node]) -> int:
    return sum(source.device != target.device for source in sources for target in targets)


def is_unused(node: Node) -> bool:
    """Whether the node matters only as a link between control edges, if at all."""
    return not (node.role or node.has_readers) and node.op.effect <= READS


def remove_unused(context: Context, candidates: Iterable[Node]) -> None:
    """Delete those of these nodes that nothing needs any more, and so on upstream."""
    pending = list(candidates)
    while pending:
        node = pending.pop()
        if not node.alive or not is_unused(node):
            continue
        if not node.control_successors:
            context.graph.remove(node)
        elif node.op.effect is SOURCE or not bypass_controls(context, node):
            continue
        pending += node.predecessors()
