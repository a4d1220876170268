"""Flattens a tree of one associative op in a single rewrite, at its outermost node."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from graphwright.ir import Node, Value
from graphwright.rewrite import constant, may_look_through

Operands: TypeAlias = Callable[[Node], list[Value] | None]
"""A node's operands, if it is of the kind that the tree is made of."""


def leaves(root: Node, operands_of: Operands) -> list[Value] | None:
    """The tree's leaves; None if nothing is nested, or the root's reader will take it all.

    Flattening level by level would copy the operands once for each level.
    """
    own = operands_of(root)
    if own is None or not any(_nested(value, root, operands_of) for value in own):
        return None
    result = root.outputs[0]
    if reader := result.sole_user:
        is_continued = may_look_through(reader, reader) and result in (operands_of(reader) or ())
        if is_continued and may_look_through(root, reader):
            return None
    found, pending = [], own[::-1]
    while pending:
        value = pending.pop()
        if inner := _nested(value, root, operands_of):
            pending += reversed(inner)
        else:
            found.append(value)
    return found


def _nested(value: Value, root: Node, operands_of: Operands) -> list[Value] | None:
    inner = operands_of(value.node)
    if inner is None or not value.has_one_use or not may_look_through(value.node, root):
        return None
    # Constants alone are on their way to being folded.
    return None if all(map(constant, inner)) else inner
