"""Tensor lists and optionals. No collective carries one, so all its versions share a sharding."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from graphwright.analysis.traversal import closure
from graphwright.ir import Node, Role, Value, dtypes
from graphwright.ops.lists import access_of
from graphwright.ops.sources import FunctionBoundary, IdentityN
from graphwright.passes.sharding.nest import Nest


def is_container(value: Value) -> bool:
    """Whether a value may be a list or an optional."""
    return value.dtype is dtypes.VARIANT


class Family:
    """The containers that come from each other, through ops, loops and branches.

    A list of lists, as the gradient of a nested loop has, is of the family of its elements.
    """

    def __init__(self, nodes: list[Node]) -> None:
        accesses = [access_of(node.op) for node in nodes]
        self.is_opaque = not all(accesses) or any(node.role & Role.FED for node in nodes)
        """Some op treats them in a way that is not known."""
        self.keeps_values = all(access and access.keeps_values for access in accesses)
        self.is_resized = any(access and access.resizes for access in accesses)


def families(nest: Nest) -> dict[Value, Family]:
    """Find the family of each container."""
    neighbors: dict[Value, list[Value]] = defaultdict(list)
    users: dict[Value, list[Node]] = defaultdict(list)
    outermost = nest.context.graph.nodes
    for node in nest.nodes():
        is_boundary = isinstance(node.op, FunctionBoundary) and outermost.get(node.name) is not node
        passes_on = is_boundary or nest.bodies(node) or isinstance(node.op, IdentityN)
        for group in _groups(nest, node):
            if linked := list(filter(is_container, group)):
                neighbors[linked[0]] += linked
                users[linked[0]] += [] if passes_on else [node]
                for value in linked[1:]:
                    neighbors[value].append(linked[0])
    found: dict[Value, Family] = {}
    for value in neighbors:
        if value not in found:
            members = closure([value], neighbors.__getitem__)
            found |= dict.fromkeys(members, Family([n for x in members for n in users[x]]))
    return found


def _groups(nest: Nest, node: Node) -> Iterator[list[Value]]:
    if nest.bodies(node):
        yield from (port.values for port in nest.ports(node))
    elif isinstance(node.op, IdentityN):
        yield from map(list, zip(node.inputs, node.outputs, strict=True))
    else:
        yield [*node.inputs, *node.outputs]
