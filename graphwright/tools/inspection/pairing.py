"""Pairs the graphs of the original with those of the result, and their nodes by their origins.

Without a history, as of a server's run, a node's name with its calls opened stands for its origin.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from graphwright.analysis.calls import CallGraph
from graphwright.analysis.reachability import ancestors
from graphwright.ir import Function, Graph, Module, Node
from graphwright.tools.inspection import opening
from graphwright.tools.inspection.history import Event, NodeHistory, Origin, PartHistory
from graphwright.tools.inspection.opening import Instance, Opened, Opener, Placed

_LONGEST_TRAIL = 100


@dataclass(eq=False, slots=True)
class NodePair:
    """A node of the original and what it has become. Either may be missing."""

    before: Placed | None
    after: Placed | None = None
    scope: str = ""
    """Where both are drawn."""
    events: list[tuple[Event, NodePair | None]] = field(default_factory=list)
    """Each with the other node that it names."""
    graph: Graph | None = None
    """The one that holds it in the result."""


@dataclass(eq=False)
class GraphPair:
    """A function of the original and one that stems from it. The main graphs have none."""

    before: Function | None
    after: Function | None
    runs: bool
    nodes: list[NodePair]


class Pairing:
    """Pairs two modules, given the nodes of each whose results a request asks for."""

    def __init__(
        self, before: Module, after: Module, fetched: Collection[str], history: PartHistory | None
    ) -> None:
        self._before, self._after, self._history = before, after, history
        self._stems: dict[str, str] = {}
        """The function of the original for each of the result, as far as their callers tell."""
        self._inlined = dict(history.inlined) if history else {}
        self._openers = Opener(before, _stated, self._inlined), Opener(after, self._recorded, {})
        self._called: tuple[set[str], set[str]] = set(), set()
        """The functions that a request runs, and that are not opened where they are called."""
        self._shown: set[Function] = set()
        mains = before.main.nodes, after.main.nodes
        old, new = (ancestors(nodes[k] for k in fetched if k in nodes) for nodes in mains)
        sides = self._open(1, None, new), self._open(0, None, old)
        self.graphs = [GraphPair(None, None, True, self._paired(*sides))]
        for function in _callers_first(after):
            if function.name in self._called[1] or function not in self._shown:
                self._add(self._stem_of(function), function)
        for function in _callers_first(before):
            if function not in self._shown:
                self._add(function, None)

    def _stem_of(self, function: Function) -> Function | None:
        name = self._stems.get(function.name, function.name)
        if self._history:
            name = self._history.of(function.graph, function).function or ""
        stem = self._before.functions.get(name)
        return stem if stem and stem.body else None

    def _add(self, before: Function | None, after: Function | None) -> None:
        if after:
            runs = after.name in self._called[1]
        else:
            runs = before is not None and before.name in self._called[0]
        new, old = (
            self._open(side, each, opening.needed(each) if runs else ()) if each else None
            for side, each in ((1, after), (0, before))
        )
        self.graphs.append(GraphPair(before, after, runs, self._paired(new, old)))

    def _open(self, side: int, function: Function | None, running: Collection[Node]) -> Opened:
        """The result comes first, as the original is to open whatever that does."""
        opened = self._openers[side].open(function, running)
        self._shown.update(each.function for each in opened.instances if each.function)
        for each in (each for each in opened.nodes if each.node.op.functions):
            if each.runs and not each.opens:
                self._called[side].update(each.node.op.functions)
            elif side and each.origin and each.opens and (stem := self._stem_of(each.opens)):
                self._inlined[each.origin] = stem.name
        return opened

    def _recorded(self, graph: Graph, function: Function | None) -> Callable[[Node], Origin | None]:
        known = self._history.of(graph, function).nodes if self._history else {}
        return lambda node: known[node].origin if node in known else None

    def _paired(self, after: Opened | None, before: Opened | None) -> list[NodePair]:
        pairs = [NodePair(x, scope=_scope(x.name)) for x in (before.nodes if before else ())]
        if after is None:
            return pairs
        key = "origin" if self._history else "name"
        originals = {getattr(pair.before, key): pair for pair in pairs}
        names = {pair.before.name: pair for pair in pairs if pair.before}
        holders: dict[Placed, NodePair] = {}
        for each in after.nodes:
            if (pair := originals.get(getattr(each, key))) is None or pair.after:
                pairs.append(pair := NodePair(None))
            elif pair.before:
                names[each.name] = pair
                if each.node.op.functions:
                    callees = each.node.op.functions, pair.before.node.op.functions
                    self._stems.update(zip(*callees, strict=False))
            pair.after, holders[each] = each, pair
        scopes = {pair.scope for pair in pairs}
        for pair in pairs:
            if pair.after and not pair.before:
                pair.scope = _scope_of_new(pair.after.name, names, scopes)
        for instance in after.instances:
            self._attach_events(instance, holders, originals)
        return pairs

    def _attach_events(
        self, instance: Instance, holders: dict[Placed, NodePair], originals: dict[Origin, NodePair]
    ) -> None:
        if self._history is None:
            return
        shown: dict[NodeHistory, NodePair] = {}
        for node, each in self._history.of(instance.graph, instance.function).nodes.items():
            if placed := instance.nodes.get(node):
                shown[each] = holders[placed]
                shown[each].graph = instance.graph
            elif each.origin and (pair := originals.get((instance.origin or ()) + each.origin)):
                shown[each] = pair

        def heir(other: NodeHistory | None) -> NodePair | None:
            """A node that was made and removed again is on neither side; its own heir may be."""
            for _ in range(_LONGEST_TRAIL):
                if other is None or other in shown:
                    return shown[other] if other else None
                other = other.events[-1].other if other.events else None
            return None

        for each, pair in shown.items():
            pair.events += ((event, heir(event.other)) for event in each.events)


def _stated(_: Graph, function: Function | None) -> Callable[[Node], Origin]:
    name = function.name if function else ""
    return lambda node: ((name, node.name),)


def _callers_first(module: Module) -> list[Function]:
    ordered, recursive = CallGraph(module).callees_first()
    return [function for function in (*recursive, *ordered[::-1]) if function.body]


def _scope(name: str) -> str:
    return name.rpartition("/")[0]


def _scope_of_new(name: str, originals: dict[str, NodePair], scopes: set[str]) -> str:
    """A rule names what it makes after the node that it was applied at, so it is drawn there."""
    prefix = name
    while prefix := _scope(prefix):
        if prefix in originals:
            return originals[prefix].scope
        if prefix in scopes:
            return prefix
    return _scope(name)
