"""Common subexpression elimination: merges nodes that apply the same op to the same operands."""

from __future__ import annotations

from collections.abc import Hashable

from graphwright.ir import Effect, Node, Op, Role, Taint, dtypes
from graphwright.rewrite import EXACT, Context, declare, worklist

MERGE_DUPLICATE = declare(
    "merge_duplicate", EXACT, "Nodes that apply the same op to the same operands become one."
)


def run(context: Context) -> None:
    """Merge duplicates by hash-consing. The table outlasts a round, so its keys may be stale."""
    if not context.allows(MERGE_DUPLICATE):
        return
    graph = context.graph
    table: dict[Hashable, Node] = context.cache.setdefault(run, {})
    mergeable: dict[Op, bool] = {}
    for node in worklist(context, run):
        op = node.op
        if op not in mergeable:
            mergeable[op] = _is_mergeable(op)
        if not mergeable[op] or node.role & Role.OPAQUE or node.taints & Taint.MUTABLE:
            continue
        key = _key(node)
        original = table.setdefault(key, node)
        if original is node:
            continue
        if not original.alive or _key(original) != key:
            table[key] = node
            continue
        if node.role:
            if original.role:
                continue
            table[key], node, original = node, original, node
        for old, new in zip(node.outputs, original.outputs, strict=True):
            graph.replace_uses(old, new)
        for successor in list(node.control_successors):
            graph.swap_control(successor, node, (original,))
        graph.remove(node)
        for observer in context.workspace.observers:
            observer.replaced(node, original)
        context.record(MERGE_DUPLICATE, node)


def _is_mergeable(op: Op) -> bool:
    if op.effect is not Effect.NONE:
        return op.name == "Switch"
    # A tensor list with one owner is updated in place; a shared one is copied at each update.
    return dtypes.VARIANT not in op.output_dtypes


def _key(node: Node) -> Hashable:
    op, inputs = node.op, node.inputs
    swappable = op.commutative and inputs[0].dtype.kind in ("float", "int", "uint", "bool")
    return (
        op.equivalent,
        node.device,
        frozenset(inputs) if swappable else tuple(inputs),
        frozenset(node.controls) if node.controls else None,
    )
