"""Flattens a tree of one associative op in a single rewrite, at its outermost node."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from graphwright.ir import Node, Value
from graphwright.rewrite import constant, is_open

Operands: TypeAlias = Callable[[Node], list[Value] | None]
"""A node's operands, if it is of the kind that the tree is made of."""


def leaves(root: Node, operands_of: Operands) -> list[Value] | None:
    """None if nothing is nested, or if the root's reader will take the whole tree.

    Flattening level by level would copy the operands once for each level.
    """
    own = operands_of(root)
    if own is None or not any(_nested(value, root, operands_of) for value in own):
        return None
    result = root.outputs[0]
    if result.has_one_use:
        (reader,) = result.users
        is_continued = is_open(reader, reader) and result in (operands_of(reader) or ())
        if is_continued and is_open(root, reader):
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
    if inner is None or not value.has_one_use or not is_open(value.node, root):
        return None
    # Constants alone are on their way to being folded.
    return None if all(map(constant, inner)) else inner
