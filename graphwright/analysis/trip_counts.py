"""Estimates the trip counts of counted loops. No rewrite's correctness may rest on them."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from graphwright.analysis.traversal import skip_identities
from graphwright.ir import Node, TensorType, Value
from graphwright.ops.control_flow import Enter, Exit, Merge

_Types = Mapping[Value, TensorType]
"""The types in a loop's first iteration."""

_MOST_TESTS = 16


def trip_count(
    predicate: Value, types: _Types, successor: Callable[[Node], TensorType | None]
) -> int | None:
    """Estimate a trip count. `successor` gives a loop variable's type in the second iteration."""
    counts, tests = [], [predicate]
    for test in tests:
        node = _source(test)
        if node.op.name == "LogicalAnd" and len(tests) < _MOST_TESTS:
            tests += node.inputs
        elif (is_inclusive := node.op.name == "LessEqual") or node.op.name == "Less":
            counter, bound = node.inputs
            seen = types.get(counter), successor(_source(counter)), types.get(bound)
            numbers = [known.ints[0] for known in seen if known and known.ints]
            if len(numbers) == 3 and (step := numbers[1] - numbers[0]) > 0:
                distance = numbers[2] - numbers[0] + is_inclusive
                counts.append(max(0, -(-distance // step)))
    return min(counts, default=None)


def _source(value: Value) -> Node:
    node = skip_identities(value).node
    return _source(node.inputs[0]) if node.op.name == "LoopCond" else node


def frame_counts(order: list[Node], types: _Types) -> dict[Node, list[int | None]]:
    """Map each node inside Switch/Merge loops to the trip counts of the loops around it."""
    frames: dict[Node, tuple[str, ...]] = {}
    counts: dict[str, int | None] = {}

    def successor(merge: Node) -> TensorType | None:
        returning = (v for v in merge.inputs if v.node.op.gives_back_edge)
        return next(map(types.get, returning), None) if isinstance(merge.op, Merge) else None

    for node in order:
        around = max((frames.get(n, ()) for n in node.predecessors()), key=len, default=())
        if isinstance(node.op, Enter):
            around = (*around, node.op.frame_name)
        elif isinstance(node.op, Exit):
            around = around[:-1]
        elif node.op.name == "LoopCond" and around and node.inputs:
            counts[around[-1]] = trip_count(node.inputs[0], types, successor)
        if around:
            frames[node] = around
    return {node: [counts.get(name) for name in around] for node, around in frames.items()}
