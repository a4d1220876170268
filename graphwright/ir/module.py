"""A graph together with the functions that it calls."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from graphwright.ir.attributes import Attrs
from graphwright.ir.graph import Graph, Node
from graphwright.ir.op import Op


@dataclass(eq=False)
class Function:
    """`arguments` are `_Arg` nodes of the body and `results` are `_Retval` nodes.

    `body` is None for a function that passes through as it was read: a polymorphic one, or one
    with outputs that cannot be resolved.
    """

    name: str
    attrs: Attrs
    body: Graph | None
    arguments: list[Node] = field(default_factory=list)
    results: list[Node] = field(default_factory=list)
    control_results: list[Node] = field(default_factory=list)
    """Nodes that must have run when a call returns."""
    source: Any = None
    """What the file said of this function; only graphwright.formats looks."""
    opaque_references: tuple[str, ...] = ()
    """The names that a function without a body may call."""

    @property
    def graph(self) -> Graph:
        """The body of a function that is known to have one."""
        assert self.body is not None
        return self.body

    def references(self) -> list[str]:
        """Names that may be functions of the library: a direct call uses one as its op."""
        if self.body is None:
            return list(self.opaque_references)
        return referenced_names(self.body)


@dataclass(eq=False)
class Module:
    """The main graph and the function library of one GraphDef."""

    main: Graph
    functions: dict[str, Function] = field(default_factory=dict)
    gradients: dict[str, str] = field(default_factory=dict)
    """From a function's name to the name of its gradient function."""
    exported: set[str] = field(default_factory=set)
    """Functions that something other than a node refers to, such as the object graph."""
    producer: int = 0
    source: Any = None
    """What the file said besides nodes and functions; only graphwright.formats looks."""

    def graphs(self) -> list[Graph]:
        """The main graph, and the body of each function that has one."""
        return [self.main, *(f.body for f in self.functions.values() if f.body is not None)]

    def ops(self) -> Iterator[Op]:
        """The op of each node of each graph."""
        return (node.op for graph in self.graphs() for node in graph.nodes.values())

    def unique_function_name(self, wanted: str) -> str:
        """The name, with a numeric suffix if a function has it."""
        name, suffix = wanted, 0
        while name in self.functions:
            suffix += 1
            name = f"{wanted}_{suffix}"
        return name


def referenced_names(graph: Graph) -> list[str]:
    """The names of the graph's ops, and of the functions that they refer to."""
    names: dict[str, None] = {}
    for op in dict.fromkeys([node.op for node in graph.nodes.values()]):
        names.update(dict.fromkeys((op.written_name, *op.functions)))
    return list(names)
