"""Follows the hints of the graph's author: `_recompute_hint` and `_swap_to_host`."""

from __future__ import annotations

from graphwright.ir import Node, Value
from graphwright.ops.families import Measurement
from graphwright.ops.sources import SWAP_IN
from graphwright.passes.memory import steps
from graphwright.passes.memory.ordering import Schedule
from graphwright.passes.memory.steps import Action, MemoryStep
from graphwright.passes.memory.techniques import RECOMPUTE_HINT, SWAP_HINT, Techniques, has_hint
from graphwright.rewrite import Context, edits


def plan(context: Context, schedule: Schedule, techniques: Techniques) -> list[MemoryStep]:
    """List the steps that run the schedule and do what the hints ask."""
    order = schedule.order
    hinted = _hinted(context, order, techniques) if techniques.recomputes_hinted else set()
    readers = (node for node in order if SWAP_HINT in node.op.attrs)
    marked = {node: _swapped_operands(context, node, techniques) for node in readers}
    swapped = {value for values in marked.values() for value in values}
    position = {node: index for index, node in enumerate(order)}
    found: list[MemoryStep] = []
    for node in order:
        if hinted and techniques.is_backward(node) and not isinstance(node.op, Measurement):
            pending = [node]
            for reader in pending:
                fresh = {value.node for value in reader.inputs} & hinted
                hinted -= fresh
                pending += fresh
            copied = sorted(pending[1:], key=position.__getitem__)
            found += [MemoryStep(Action.RECOMPUTE, each, each.outputs) for each in copied]
        found += [MemoryStep(Action.SWAP_IN, value.node, [value]) for value in marked.get(node, ())]
        found.append(MemoryStep(Action.RUN, node))
        found += [MemoryStep(Action.SWAP_OUT, node, [v]) for v in node.outputs if v in swapped]
    for node in sorted(hinted, key=position.__getitem__):
        context.skip(node, f"no node in the scope {techniques.scope or 'gradients/'} reads it")
    return found


def _hinted(context: Context, order: list[Node], techniques: Techniques) -> set[Node]:
    found = set()
    for node in order:
        if RECOMPUTE_HINT in node.op.attrs and node.inputs and not techniques.is_backward(node):
            if steps.may_recompute(node):
                found.add(node)
            else:
                context.skip(node, "it has an effect, or is marked to stay, so it runs only once")
    return found


def _swapped_operands(context: Context, node: Node, techniques: Techniques) -> list[Value]:
    stated = node.op.attrs[SWAP_HINT]
    positions = stated if type(stated) is tuple else (stated,)
    if not techniques.swaps_hinted:
        return []
    if not techniques.is_on_gpu(node):
        reason = f"{SWAP_HINT} needs a node that is placed on a GPU, or --target gpu"
    elif not all(type(at) is int and 0 <= at < len(node.inputs) for at in positions):
        reason = f"{SWAP_HINT} names an operand that it does not have"
    elif not all(steps.may_swap(node.inputs[at]) for at in positions):
        reason = f"{SWAP_HINT} names a variable, or a tensor that is not in a GPU's memory"
    else:
        return list(dict.fromkeys(node.inputs[at] for at in positions))
    context.skip(node, reason)
    return []


def clear(context: Context) -> None:
    """Remove the hints that were followed, or TensorFlow would act on them a second time."""
    for node in context.graph.nodes.values():
        if not has_hint(node.op) or node.op.signature is None:
            continue
        if f"Recomputed/{node.name}" in context.graph.nodes:
            edits.set_attrs(context, node, **{RECOMPUTE_HINT: None})
        if any(value.node.op.name == SWAP_IN for value in node.inputs):
            edits.set_attrs(context, node, **{SWAP_HINT: None})
