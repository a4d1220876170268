"""Which variables, tables and other shared resources a part of a graph touches."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import TypeAlias

from graphwright.analysis.calls import CallGraph
from graphwright.ir import Module, Node, Op
from graphwright.ops.state import ANONYMOUS, makes_resource

Key: TypeAlias = tuple[str, str]
"""A container and a name. Nodes with the same key stand for one resource."""

UNKNOWN: Key = "", ""
"""Whatever state an unknown op keeps."""


def key_of(node: Node) -> Key | None:
    op = node.op
    if not makes_resource(op):
        return None
    shared = op.attr("shared_name")
    return str(op.attr("container") or ""), node.name if shared in (None, "", ANONYMOUS) else shared


class Resources:
    def __init__(self, module: Module) -> None:
        self._module, self._calls = module, CallGraph(module)
        self._called = functools.cache(self._within_functions)

    def touched_by(self, nodes: Iterable[Node]) -> set[Key]:
        listed = list(nodes)
        return _own(listed) | self.within_callees(listed)

    def within_callees(self, nodes: Iterable[Node]) -> set[Key]:
        """Those that functions name for themselves, instead of being handed them."""
        ops = {node.op for node in nodes if node.op.functions}
        return set[Key]().union(*map(self._called, ops))

    def _within_functions(self, op: Op) -> set[Key]:
        bodies = [self._module.functions[name].body for name in self._calls.reachable(op.functions)]
        nodes = [node for body in bodies if body for node in body.nodes.values()]
        return _own(nodes) | ({UNKNOWN} if None in bodies else set())


def _own(nodes: list[Node]) -> set[Key]:
    found = {key for node in nodes if (key := key_of(node))}
    return found | {UNKNOWN} if any(node.op.signature is None for node in nodes) else found
