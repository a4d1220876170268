"""Control dependence in Switch/Merge graphs: each node's loop frames and branch predicates."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable
from typing import TypeAlias

from graphwright.analysis.traversal import skip_identities
from graphwright.ir import Node, Taint, Value
from graphwright.ir.graph import is_back_edge
from graphwright.ops.control_flow import Enter, Exit, Merge, Recv, Switch

Condition: TypeAlias = tuple[frozenset[Hashable], ...]
"""A set of predicates for each frame, outermost first. Equal conditions run equally often."""

ALWAYS: Condition = (frozenset(),)


def conditions(order: Iterable[Node]) -> dict[Node, Condition]:
    """Compute the condition under which each node runs. The nodes are in topological order."""
    found: dict[Node, Condition] = {}

    def of(value: Value) -> Condition:
        node = value.node
        if isinstance(node.op, Switch):
            return _and(found[node], (skip_identities(node.inputs[1]), value.index))
        return found[node]

    for node in order:
        if not node.taints & Taint.FLOW:
            found[node] = ALWAYS
            continue
        operands = [of(value) for value in node.inputs if not is_back_edge(value.node, node)]
        if isinstance(node.op, Merge):
            found[node] = _merged(operands, node)
            continue
        levels = itertools.zip_longest(
            ALWAYS, *operands, *map(found.__getitem__, node.controls), fillvalue=frozenset()
        )
        condition = tuple(frozenset().union(*level) for level in levels)
        if isinstance(node.op, Enter):
            condition += (frozenset([node.op.frame_name]),)
        elif isinstance(node.op, Exit):
            condition = condition[:-1] or ALWAYS
        elif node.op.is_written_as(Recv):
            condition = _and(condition, node)
        found[node] = condition
    return found


def _and(condition: Condition, fact: Hashable) -> Condition:
    return (*condition[:-1], condition[-1] | {fact})


def _merged(operands: list[Condition], merge: Node) -> Condition:
    """Join a Merge's conditions: two sides of one predicate cancel, and all else is a new one."""
    first = operands[0] if operands else ALWAYS
    if all(operand == first for operand in operands):
        return first
    if len(operands) == 2 and operands[1][:-1] == first[:-1] and len(merge.inputs) == 2:
        left, right = first[-1], operands[1][-1]
        match [*(left - right), *(right - left)]:
            case [(Value() as a, _), (Value() as b, _)] if a is b and len(left) == len(right):
                if all(user.op.written_name != "_SwitchN" for user in a.users):
                    return (*first[:-1], left & right)
    return _and(first, merge)
