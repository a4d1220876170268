"""Edges on which no converting node may stand, so that both ends must share a layout or a type."""

from __future__ import annotations

from graphwright.ir import Node, Value
from graphwright.ir.graph import is_back_edge
from graphwright.ops.traits.layouts import NORMS


def partners(node: Node) -> list[Node]:
    if node.op.name not in NORMS and not node.op.effect:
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
    names = maker.op.written_name, reader.op.written_name  # An opaque end binds the other too.
    if names[0] in NORMS:  # Only a kernel like the maker's can read its reserves.
        return value.index >= 3 and names[1] in NORMS
    match names:
        case ("Enter" | "NextIteration", "Merge") | ("Switch", "Exit"):
            return True
        case "Merge", "Switch":
            is_loop = any(is_back_edge(operand.node, maker) for operand in maker.inputs)
            return is_loop and reader.inputs[0] is value
    return False
