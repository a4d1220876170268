"""Finds nodes by a name or a glob pattern, as `--shard` takes them."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable

from graphwright.formats.linking import split_port
from graphwright.ir import Graph, Node
from graphwright.support.errors import InputError, suggestion


def matching(graph: Graph, pattern: str) -> list[Node]:
    """Find the node of this name, or else those that match it with `*`, `?` and `[...]`."""
    name = split_port(pattern)[0]
    names = [name] if name in graph.nodes else fnmatch.filter(graph.nodes, name)
    return [graph.nodes[name] for name in names]


def check_names(graph: Graph, patterns: Iterable[str], verb: str = "shard") -> None:
    """Raise `InputError` for a pattern that matches no node."""
    for pattern in patterns:
        if not matching(graph, pattern):
            hint = suggestion(pattern, list(graph.nodes)[:5000])
            raise InputError(f"cannot {verb} {pattern!r}: no node has such a name.{hint}")
