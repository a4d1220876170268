"""Edges on which no converting node may stand, so that both ends must share a layout or a type."""

from __future__ import annotations

from graphwright.ir import Node, Value
from graphwright.ir.graph import is_back_edge
from graphwright.ops.control_flow import Enter, Exit, Merge, NextIteration, Switch
from graphwright.ops.normalization import BatchNorm


def partners(node: Node) -> list[Node]:
    if not isinstance(node.op, BatchNorm) and not node.op.effect:
        return []
    before = [value.node for value in node.inputs if _binds(value, node)]
    return before + [user for value in node.outputs for user in value.users if _binds(value, user)]


def group_of(first: Node) -> list[Node]:
    """The node, its partners, their partners and so on."""
    group, seen = [first], {first}
    for node in group:
        fresh = [partner for partner in dict.fromkeys(partners(node)) if partner not in seen]
        seen.update(fresh)
        group += fresh
    return group


def _binds(value: Value, reader: Node) -> bool:
    maker = value.node
    source, target = maker.op, reader.op  # A Misfit at one end ties the other end too.
    if source.is_written_as(BatchNorm):  # Only a kernel of its own kind can read its reserve space.
        return value.index >= 3 and target.is_written_as(BatchNorm)
    if source.is_written_as(Merge) and target.is_written_as(Switch):
        is_loop = any(is_back_edge(operand.node, maker) for operand in maker.inputs)
        return is_loop and reader.inputs[0] is value
    if target.is_written_as(Merge):
        return source.is_written_as(Enter, NextIteration)
    return source.is_written_as(Switch) and target.is_written_as(Exit)
