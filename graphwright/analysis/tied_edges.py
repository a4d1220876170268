"""Edges that can hold no Cast or Transpose, so that both ends must share a type and a layout."""

from __future__ import annotations

from graphwright.analysis.traversal import closure
from graphwright.ir import Node, Value
from graphwright.ir.graph import is_back_edge
from graphwright.ops.control_flow import Enter, Exit, Merge, NextIteration, Switch
from graphwright.ops.normalization import BatchNorm


def neighbors(node: Node) -> list[Node]:
    """List the nodes that a tied edge joins to this one."""
    if not isinstance(node.op, BatchNorm) and not node.op.effect:
        return []
    before = [value.node for value in node.inputs if _is_tied(value, node)]
    return before + [user for v in node.outputs for user in v.users if _is_tied(v, user)]


def group_of(first: Node) -> list[Node]:
    """List all nodes that tied edges connect to this one, itself first."""
    return closure([first], neighbors)


def _is_tied(value: Value, reader: Node) -> bool:
    producer = value.node
    source, target = producer.op, reader.op  # A Misfit at one end ties the other end too.
    if source.is_written_as(BatchNorm):  # Only a kernel of its own kind can read its reserve space.
        return value.index >= 3 and target.is_written_as(BatchNorm)
    if source.is_written_as(Merge) and target.is_written_as(Switch):
        is_loop = any(is_back_edge(operand.node, producer) for operand in producer.inputs)
        return is_loop and reader.inputs[0] is value
    if target.is_written_as(Merge):
        return source.is_written_as(Enter, NextIteration)
    return source.is_written_as(Switch) and target.is_written_as(Exit)
