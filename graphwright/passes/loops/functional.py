"""If, Case and While whose selector or first test is known."""

from __future__ import annotations

from collections.abc import Iterator

from graphwright.ir import Node, Role, Tensor, dtypes
from graphwright.ops.control_flow import Conditional, While
from graphwright.rewrite import Context, edits
from graphwright.rewrite.builder import inherited_attrs


def _rewritable(context: Context) -> Iterator[Node]:
    for node in [node for node in context.graph.nodes.values() if node.op.functions]:
        if node.alive and not node.role & (Role.PINNED | Role.FED):
            yield node


def call_chosen_branches(context: Context) -> None:
    for node in _rewritable(context):
        if isinstance(node.op, Conditional):
            _call_chosen_branch(context, node, node.op)


def skip_idle_loops(context: Context) -> None:
    for node in _rewritable(context):
        if isinstance(node.op, While) and first_test(context, node, node.op) is False:
            _skip_loop(context, node, node.op)


def _call_chosen_branch(context: Context, node: Node, op: Conditional) -> None:
    selector, *arguments = node.inputs
    if selector.type.shape != () or selector.type.ints is None or not op.alternatives:
        return
    workspace = context.workspace
    attrs = {
        **inherited_attrs(op),
        "f": op.chosen(selector.type.ints[0]),
        "Tin": op.attr("Tin"),
        "Tout": op.attr("Tout"),
    }
    name = "PartitionedCall" if op.name.startswith("Stateless") else "StatefulPartitionedCall"
    call = workspace.effects.annotate(workspace.ops.get(name, attrs))
    waits = [edits.anchor(context, selector)] if selector.node.guards else []
    edits.become(context, node, call, arguments, [*node.controls, *waits])
    context.fired["call_chosen_branch"] += 1


def first_test(context: Context, loop: Node, op: While) -> bool | None:
    """Whether the loop's body runs at least once, if that is known."""
    workspace = context.workspace
    cond = workspace.module.functions.get(op.cond.name)
    if cond is None or cond.body is None or len(cond.arguments) != len(loop.inputs):
        return None
    declared = {arg: [value.type] for arg, value in zip(cond.arguments, loop.inputs, strict=True)}
    types = workspace.inference.suppose(cond.body, declared)
    known = {}
    # Inference does not follow comparisons, so evaluate what is made of known integers.
    for node in cond.body.ordered():
        for value in node.outputs:
            found = types[value]
            if found.shape == () and found.ints is not None:
                known[value] = Tensor.of(found.ints[0], found.dtype).array
        decides = node.op.elementwise and node.op.output_dtypes == (dtypes.BOOL,)
        if (decides or node.op.name == "Identity") and not node.op.effect:
            if all(value in known for value in node.inputs):
                known[node.outputs[0]] = node.op.compute(*(known[value] for value in node.inputs))
    answer = known.get(cond.results[0].inputs[0]) if len(cond.results) == 1 else None
    return None if answer is None else bool(answer)


def _skip_loop(context: Context, node: Node, op: While) -> None:
    if context.workspace.effects.of(op.cond.name):
        return
    attrs = {**inherited_attrs(op), "T": op.attr("T")}
    identity = context.workspace.ops.get("IdentityN", attrs)
    edits.become(context, node, identity, node.inputs, node.controls)
    context.fired["skip_loop"] += 1
