"""Lists the nodes of a graph with its calls opened, as if they were inlined."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from graphwright.analysis import call_sites
from graphwright.analysis.reachability import ancestors
from graphwright.ir import Function, Graph, Module, Node
from graphwright.ops.control_flow import Call
from graphwright.tools.inspection.history import Origin

_DEEPEST = 16
_MOST_COPIES, _SLACK = 3, 2000
"""Calls that each call the next twice would never end. The rest stay closed."""


@dataclass(eq=False, slots=True)
class Placed:
    """A node, at one of the places where its graph is called."""

    node: Node
    name: str
    origin: Origin | None
    runs: bool
    """Whether a request needs it."""
    inputs: list[Placed] = field(default_factory=list)
    """For a call that is opened: the results of its function."""
    controls: list[Placed] = field(default_factory=list)
    opens: Function | None = None


class Instance(NamedTuple):
    """A graph at one place."""

    graph: Graph
    function: Function | None
    origin: Origin | None
    """That of its call."""
    nodes: dict[Node, Placed]


class Opened(NamedTuple):
    """The nodes in topological order, and the graphs that they are of."""

    nodes: list[Placed]
    instances: list[Instance]


def needed(function: Function) -> set[Node]:
    """Find the nodes that run when a function does."""
    return ancestors([*function.arguments, *function.results, *function.control_results])


class Opener:
    """Opens the calls that run, and the nodes for whose origin `chosen` names a function."""

    def __init__(
        self,
        module: Module,
        origins: Callable[[Graph, Function | None], Callable[[Node], Origin | None]],
        chosen: dict[Origin, str],
    ) -> None:
        self._module, self._origins, self._chosen = module, origins, chosen
        self._budget = _MOST_COPIES * sum(len(graph.nodes) for graph in module.graphs()) + _SLACK

    def open(self, function: Function | None, running: Collection[Node]) -> Opened:
        """Open a function's body, or the main graph, of which these nodes run."""
        opened = Opened([], [])
        self._add(opened, function, running, None, ())
        return opened

    def _add(
        self,
        opened: Opened,
        function: Function | None,
        running: Collection[Node],
        call: Placed | None,
        above: tuple[Function | None, ...],
    ) -> None:
        graph = function.graph if function else self._module.main
        scope, outer = (f"{call.name}/", call.origin) if call else ("", ())
        origin_of, placed = self._origins(graph, function), dict[Node, Placed]()
        boundary = {*function.arguments, *function.results} if call and function else ()
        for node in graph.ordered():
            if node not in boundary:
                own = origin_of(node)
                origin = None if own is None or outer is None else outer + own
                placed[node] = Placed(node, scope + node.name, origin, node in running)
        opened.instances.append(Instance(graph, function, outer, sources := placed))
        if call and function:
            sources = placed | dict(zip(function.arguments[::-1], call.inputs[::-1], strict=False))
            call.inputs = [sources[node.inputs[0].node] for node in function.results]
        for node, each in placed.items():
            each.inputs = [sources[value.node] for value in node.inputs]
            each.controls = [sources[control] for control in node.controls]
            if node.op.functions and (callee := self._callee(each, (*above, function))):
                each.opens, self._budget = callee, self._budget - len(callee.graph.nodes)
                self._add(
                    opened, callee, needed(callee) if each.runs else (), each, (*above, function)
                )
            opened.nodes.append(each)

    def _callee(self, call: Placed, above: tuple[Function | None, ...]) -> Function | None:
        op, origin = call.node.op, call.origin or ()
        # Where an outer call stays, this one was inlined within that function.
        names = filter(None, (self._chosen.get(origin[start:]) for start in range(len(origin))))
        name = next(names, op.callee.name if isinstance(op, Call) and call.runs else "")
        callee = self._module.functions.get(name)
        if callee is None or callee.body is None or callee in above or len(above) > _DEEPEST:
            return None
        fits = len(callee.arguments) == len(call.node.inputs) - call_sites.first_argument(op)
        return callee if fits and self._budget > 0 else None
