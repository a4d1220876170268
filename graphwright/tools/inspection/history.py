"""Records where each node came from, and what each pass and rule does to it."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from graphwright.ir import Function, Graph, Module, Node
from graphwright.optimizer import safety_net
from graphwright.rewrite import RuleSet
from graphwright.rewrite.context import Context, Workspace
from graphwright.rewrite.observing import Observer
from graphwright.tools.inspection import reading

Origin: TypeAlias = tuple[tuple[str, str], ...]
"""A node of the original, as its function and its name, after the calls that lead to it."""

INLINED = "Copied out of its function"
_GONE = " "
"""No op has this name."""


class Event(NamedTuple):
    """One thing that a rule did to a node."""

    step: str
    rule: str
    what: str
    """Such as "Removed" or "Became Identity"."""
    relation: str = ""
    other: NodeHistory | None = None
    """Another node, which `relation` introduces, as in "at" or "in favour of"."""


@dataclass(eq=False, slots=True)
class NodeHistory:
    """A node that some graph has held. Its name and its op are as they were last seen."""

    name: str
    op: str
    origin: Origin | None
    events: tuple[Event, ...] = ()


@dataclass(eq=False)
class GraphHistory:
    """The main graph, or the body of a function or of a copy of one."""

    function: str | None
    """The function of the original that it stems from; empty for the main graph."""
    source: object
    """What the file said of that function, which its copies share."""
    nodes: dict[Node, NodeHistory]
    """Those that have gone too."""
    position: int
    """How much of the graph's log has been read."""
    context: Context | None = None
    """None if no pass has run on it."""


class PassSpan(NamedTuple):
    """One run of one pass on one graph."""

    step: str
    function: str
    start: float
    seconds: float
    rules: dict[str, int]


@dataclass(eq=False)
class PartHistory:
    """The history of one MetaGraphDef."""

    module: Module
    main: Graph
    graphs: dict[Graph, GraphHistory] = field(default_factory=dict)
    inlined: dict[Origin, str] = field(default_factory=dict)
    """The function of the original whose nodes took the place of each call."""
    workspace: Workspace | None = None

    def of(self, graph: Graph, function: Function | None) -> GraphHistory:
        """Look a graph up. A copy of a function starts with the names of its source."""
        if graph not in self.graphs:
            source = function and function.source
            kin = [each for each in self.graphs.values() if source and each.source is source]
            origins = {x.name: x.origin for each in kin for x in each.nodes.values() if x.origin}
            nodes = {
                node: NodeHistory(name, node.op.written_name, origins.get(name))
                for name, node in graph.nodes.items()
            }
            stem = kin[0].function if kin else None
            self.graphs[graph] = GraphHistory(stem, source, nodes, len(graph.log))
        return self.graphs[graph]

    def adopt(self, module: Module) -> None:
        """Go on with a new reading of the module, or a new main graph, whose names have stayed."""
        functions, main = self.module.functions.values(), self.main
        old = {f.name: self.of(f.body, f) for f in functions if f.body} | {"": self.graphs[main]}
        self.module, self.main = module, module.main
        for name, graph in reading.named_graphs(module):
            if graph not in self.graphs and (history := old.get(name)):
                # A node that the new graph lacks stays, so that its removal will be seen.
                pairs = history.nodes.items()
                history.nodes = {_namesake(node, graph) or node: each for node, each in pairs}
                history.source = module.functions[name].source if name else None
                history.position, history.context = len(graph.log), None
                self.graphs[graph] = history


def _namesake(node: Node, graph: Graph) -> Node | None:
    """Of a node's replicas, the first stands for it."""
    names = (node.name, f"replica_0/{node.name}") if node.alive else ()
    return next(filter(None, map(graph.nodes.get, names)), None)


def _rebuilt(known: dict[Node, NodeHistory], touched: Iterable[Node]) -> list[tuple[Node, Node]]:
    """Pair the one layer, pool or softmax of a kind that a rule removed with the one that it added.

    A rule changes weights in that way. Arithmetic and reshapes are too common to be told by kind.
    """
    kinds: dict[str, tuple[list[Node], list[Node]]] = {}
    for node in touched:
        op, each = node.op, known.get(node)
        is_old, is_new = not node.alive and each and each.op != _GONE, node.alive and not each
        is_common = op.elementwise or op.moves_data or op.reads_only_shape or not node.inputs
        if (is_old or is_new) and not is_common:
            kinds.setdefault(op.name, ([], []))[is_new].append(node)
    return [(old[0], new[0]) for old, new in kinds.values() if len(old) == len(new) == 1]


def _until_it_fails(hook: Callable[..., None]) -> Callable[..., None]:
    """Turns a hook's failure into a warning, so that it is not blamed on the running pass."""

    @functools.wraps(hook)
    def guarded(history: History, *arguments: object) -> None:
        try:
            if not history.warnings:
                hook(history, *arguments)
        except Exception:
            with safety_net.under("recording the history of each node", history.warnings):
                raise

    return guarded


class History(Observer):
    """Records the origin and the events of each node, and the time of each pass."""

    def __init__(self) -> None:
        self.parts: list[PartHistory] = []
        self.spans: list[PassSpan] = []
        self.rules: dict[RuleSet, str] = {}
        """Each set that was applied, and the pass that applied it."""
        self.warnings: list[str] = []
        """If there is one, the history is incomplete."""
        self._successors: dict[Node, Node] = {}
        self._step, self._opened = "", time.perf_counter()

    @_until_it_fails
    def graph_read(self, module: Module) -> None:
        self._part = PartHistory(module, module.main)
        for function, graph in reading.named_graphs(module):
            nodes = {
                node: NodeHistory(name, node.op.written_name, ((function, name),))
                for name, node in graph.nodes.items()
            }
            source = module.functions[function].source if function else None
            self._part.graphs[graph] = GraphHistory(function, source, nodes, len(graph.log))

    @_until_it_fails
    def graph_resumed(self, module: Module) -> None:
        self.parts.clear()
        self._part.adopt(module)

    @_until_it_fails
    def pass_starts(self, context: Context, name: str) -> None:
        self._step, self._started = name, time.perf_counter()
        self._part.of(context.graph, context.function).context = context

    def rules_applied(self, context: Context, rules: RuleSet) -> None:
        self.rules[rules] = self._step

    def replaced(self, node: Node, by: Node) -> None:
        self._successors[node] = by

    @_until_it_fails
    def inlined(
        self, context: Context, call: Node, callee: Function, copies: Mapping[Node, Node]
    ) -> None:
        nodes = self._part.of(context.graph, context.function).nodes
        body = self._part.of(callee.graph, callee)
        site = nodes.setdefault(call, NodeHistory(call.name, call.op.written_name, None))
        if site.origin and body.function:
            self._part.inlined[site.origin] = body.function
        event = Event(self._step, "inline_call", INLINED, "at", site)
        for node, copy in copies.items():
            inner = body.nodes.get(node) or NodeHistory(node.name, "", None)
            origin = site.origin and inner.origin and site.origin + inner.origin
            nodes[copy] = NodeHistory(
                copy.name, copy.op.written_name, origin, (*inner.events, event)
            )

    @_until_it_fails
    def rewritten(self, context: Context, rule: str, nodes: Sequence[Node]) -> None:
        graph, module = context.graph, context.workspace.module
        replaced: list[Node] = []
        if module.main is not self._part.main:  # By a custom pass, or by lowering.
            self._part.adopt(module)
            replaced = [*self._part.graphs[graph].nodes, *graph.nodes.values()]
            self._part.graphs[graph].context = context
        history = self._part.of(graph, context.function)
        known, roots = history.nodes, set(nodes)
        # The log has the nodes that a rewrite took along, besides those that it was applied at.
        touched = dict.fromkeys([*nodes, *graph.log[history.position :], *replaced])
        history.position = len(graph.log)
        at = known.get(nodes[0]) if len(nodes) == 1 else None
        for old, new in _rebuilt(known, touched):
            same = known[new] = known.pop(old)
            same.name = new.name
            same.events += (Event(self._step, rule, "Made anew", "at", at),)
        for node in touched:
            if node.alive and node not in known:
                known[node] = NodeHistory(node.name, "", None)
        made = {n.op.written_name: known[n] for n in touched if n.alive and not known[n].op}
        for node in touched:
            if (each := known.get(node)) is None or each.op == _GONE:
                continue
            op, relation, other = node.op.written_name, "at", None if node in roots else at
            if not node.alive or (replaced and graph.nodes.get(node.name) is not node):
                what, op = "Removed", _GONE
                if (heir := self._successors.pop(node, None)) in known:
                    other, relation = known[heir], "in favour of"
                elif other is None and each.op in made:
                    other, relation = made[each.op], "which made"
            elif each.name != node.name:
                what = f"Renamed from {each.name} to {node.name}"
            elif each.op != op:
                what = f"Became {op}" if each.op else f"Made, as {op},"
            elif node in roots:
                what = "Rewritten"
            else:
                continue
            each.name, each.op = node.name, op
            each.events += (Event(self._step, rule, what, relation, other),)

    @_until_it_fails
    def pass_ends(self, context: Context, name: str) -> None:
        self.rewritten(context, "", ())
        start, seconds = self._started - self._opened, time.perf_counter() - self._started
        function = context.function.name if context.function else ""
        self.spans.append(PassSpan(name, function, start, seconds, dict(context.fired)))

    def graph_done(self, workspace: Workspace) -> None:
        if not self.warnings:
            self._part.workspace = workspace
            self.parts.append(self._part)
