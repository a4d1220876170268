"""Finds the variables, tables and other resources that a part of a graph touches."""

from __future__ import annotations

from collections.abc import Iterable

from graphwright.analysis.calls import CallGraph
from graphwright.ir import Node
from graphwright.ops.resource_keys import ResourceKey, resource_key
from graphwright.ops.state import makes_resource

_UNKNOWN = ResourceKey("unknown", "", "")
"""Stands for whatever state an unknown op keeps."""


def key_of(node: Node) -> ResourceKey | None:
    """Identify the resource that a node creates, if it creates one."""
    return resource_key(node) if makes_resource(node.op) else None


def touched_by(calls: CallGraph, nodes: Iterable[Node]) -> set[ResourceKey]:
    """Find the resources that these nodes, or the functions that they call, refer to."""
    found = calls.with_inner_nodes(list(nodes))
    keys = set(filter(None, map(key_of, found)))
    return keys | {_UNKNOWN} if any(node.op.signature is None for node in found) else keys
