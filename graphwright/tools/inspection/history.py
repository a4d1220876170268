"""Records what each pass and rule does to each node."""

from __future__ import annotations

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from graphwright.ir import Graph, Module, Node
from graphwright.optimizer import safety_net
from graphwright.rewrite import RuleSet
from graphwright.rewrite.context import Context, Workspace
from graphwright.rewrite.observing import Observer
from graphwright.rewrite.rules import Numerics
from graphwright.tools.inspection import reading, reasons


class NodeEvent(NamedTuple):
    """One thing that a rule did to a node."""

    step: str
    rule: str
    what: str
    """Such as "removed" or "became Identity"."""
    other: str = ""
    """The node that the rule was applied at, if that is another; or the new name."""


class PassSpan(NamedTuple):
    """One run of one pass on one graph."""

    step: str
    function: str
    start: float
    seconds: float
    rules: dict[str, int]


@dataclass
class PartHistory:
    """The history of one MetaGraphDef, by function name (empty for the main graph) and node."""

    events: dict[str, dict[str, list[NodeEvent]]] = field(default_factory=lambda: defaultdict(dict))
    reasons: dict[str, dict[str, list[str]]] = field(default_factory=dict)


def _until_it_fails(hook: Callable[..., None]) -> Callable[..., None]:
    """Turns a hook's failure into a warning, so that it is not blamed on the running pass."""

    @functools.wraps(hook)
    def guarded(history: History, *arguments: object) -> None:
        if not history.warnings:
            with safety_net.under("recording the history of each node", history.warnings):
                hook(history, *arguments)

    return guarded


class History(Observer):
    """An observer that records the events of each node and the time of each pass."""

    def __init__(self) -> None:
        self.parts: list[PartHistory] = []
        self.spans: list[PassSpan] = []
        self.rules: dict[RuleSet, Numerics] = {}
        """Each set that was applied, and the loosest class that was allowed of it."""
        self.warnings: list[str] = []
        """If there is one, the history is incomplete."""
        self._opened = time.perf_counter()

    @_until_it_fails
    def graph_read(self, module: Module) -> None:
        self._part, self._visited = PartHistory(), set[str]()
        self._follow(module)

    @_until_it_fails
    def graph_resumed(self, module: Module) -> None:
        self.parts.clear()
        self._follow(module)

    def _follow(self, module: Module) -> None:
        self._positions: dict[Graph, int] = {}
        self._known: dict[str, dict[Node, tuple[str, str]]] = {}
        """The name and the op that each node had when last seen."""
        for function, graph in reading.named_graphs(module):
            self._snapshot(function, graph)

    def _snapshot(self, function: str, graph: Graph) -> None:
        self._positions[graph] = len(graph.log)
        self._known[function] = {n: (n.name, n.op.written_name) for n in graph.nodes.values()}

    @_until_it_fails
    def pass_starts(self, context: Context, name: str) -> None:
        self._step, self._started = name, time.perf_counter()
        self._visited.add(function := _name_of(context))
        if context.graph not in self._positions:
            self._snapshot(function, context.graph)

    def rules_applied(self, context: Context, rules: RuleSet) -> None:
        self.rules[rules] = context.numerics

    @_until_it_fails
    def rewritten(self, context: Context, rule: str, nodes: Sequence[Node]) -> None:
        graph, function = context.graph, _name_of(context)
        if graph not in self._positions:
            self._follow_custom_pass(graph, rule)
        known, roots = self._known[function], set(nodes)
        at = nodes[0].name if len(nodes) == 1 else ""
        # The log has the nodes that a rewrite took along, besides those that it was applied at.
        for node in dict.fromkeys([*nodes, *graph.log[self._positions[graph] :]]):
            (name, old_op), op = known.get(node, (node.name, None)), node.op.written_name
            if not node.alive:
                what = "removed" if known.pop(node, None) else ""
            elif name != node.name:
                self._add(function, name, NodeEvent(self._step, rule, "renamed to", node.name))
                self._add(function, node.name, NodeEvent(self._step, rule, "renamed from", name))
                what = ""
            elif old_op != op:
                what = f"became {op}" if old_op else f"made, as {op}"
            else:
                what = "rewritten" if node in roots else ""
            if node.alive:
                known[node] = node.name, op
            if what:
                other = "" if node in roots else at
                self._add(function, name, NodeEvent(self._step, rule, what, other))
        self._positions[graph] = len(graph.log)

    def _follow_custom_pass(self, graph: Graph, rule: str) -> None:
        """Matches the nodes of the new graph that a custom pass returns, by name."""
        before = dict(self._known[""].values())
        for name in before.keys() - graph.nodes.keys():
            self._add("", name, NodeEvent(self._step, rule, "removed"))
        self._positions[graph] = len(graph.log)
        self._known[""] = {n: (k, before[k]) for k, n in graph.nodes.items() if k in before}

    def _add(self, function: str, name: str, event: NodeEvent) -> None:
        self._part.events[function].setdefault(name, []).append(event)

    @_until_it_fails
    def pass_ends(self, context: Context, name: str) -> None:
        self.rewritten(context, "", ())
        start, seconds = self._started - self._opened, time.perf_counter() - self._started
        self.spans.append(PassSpan(name, _name_of(context), start, seconds, dict(context.fired)))

    @_until_it_fails
    def graph_done(self, workspace: Workspace) -> None:
        why = reasons.Explainer(workspace, self.rules)
        for function, graph in reading.named_graphs(workspace.module):
            self._part.reasons[function] = {
                name: why.of(graph, node) if function in self._visited else [reasons.UNVISITED]
                for name, node in graph.nodes.items()
            }
        self.parts.append(self._part)
        del self._positions, self._known


def _name_of(context: Context) -> str:
    return context.function.name if context.function else ""
