"""Merges nodes that apply the same op to the same operands."""

from __future__ import annotations

from collections.abc import Hashable

from graphwright.ir import Effect, Node, Op, Role, Taint, dtypes
from graphwright.rewrite import EXACT, Context, declare, worklist

MERGE_DUPLICATE = declare(
    "merge_duplicate", EXACT, "Nodes that apply the same op to the same operands become one."
)
_UNTOUCHABLE = Role.PINNED | Role.FED


def run(context: Context) -> None:
    if not context.allows(MERGE_DUPLICATE):
        return
    graph = context.graph
    table: dict[Hashable, Node] = context.cache.setdefault(run, {})
    mergeable: dict[Op, bool] = {}
    for node in worklist(context, run):
        op = node.op
        if op not in mergeable:
            mergeable[op] = _is_mergeable(op)
        if not mergeable[op] or node.role & _UNTOUCHABLE or node.taints & Taint.MUTABLE:
            continue
        key = _key(node)
        twin = table.setdefault(key, node)
        if twin is node:
            continue
        if not twin.alive or _key(twin) != key:
            table[key] = node
            continue
        if node.role:
            if twin.role:
                continue
            table[key], node, twin = node, twin, node
        for old, new in zip(node.outputs, twin.outputs, strict=True):
            graph.replace_uses(old, new)
        for follower in list(node.control_successors):
            graph.swap_control(follower, node, (twin,))
        graph.remove(node)
        context.record(MERGE_DUPLICATE, node)


def _is_mergeable(op: Op) -> bool:
    if op.effect is not Effect.NONE:
        return op.name == "Switch" and op.signature is not None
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
