"""What a run needs of a graph, given what is fed and what is fetched."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

from graphwright.analysis import collectives
from graphwright.analysis.calls import CallGraph
from graphwright.errors import InputError
from graphwright.formats import linking
from graphwright.formats.references import node_name
from graphwright.ir import Module, Node, Op
from graphwright.ops.collectives import Collective


class Dependence:
    """The main graph, cut at the feeds."""

    def __init__(self, module: Module, feeds: Iterable[str] = ()) -> None:
        self.module = module
        self.fed = {linking.find_value(module.main, name) for name in feeds}
        self._calls = CallGraph(module)
        self.called = functools.cache(self._called)
        """The nodes of every function that an op may call, however indirectly."""

    def source(self, fetch: str) -> Node | None:
        """The node that has to run for a fetch. None if a feed answers it."""
        node = linking.find_node(self.module.main, node_name(fetch))
        if fetch.startswith("^") or (fetch == node.name and not node.outputs):
            return None if self._is_replaced(node) else node
        return None if linking.find_value(self.module.main, fetch) in self.fed else node

    def _is_replaced(self, node: Node) -> bool:
        """As in TensorFlow, waiting for a fed node runs it, unless it is a placeholder."""
        return node.op.name in ("Placeholder", "PlaceholderV2") and node.outputs[0] in self.fed

    def needed(self, fetches: Iterable[str]) -> list[Node]:
        """The nodes of the main graph that run, nearest to the fetches first."""
        found = dict.fromkeys(node for node in map(self.source, fetches) if node is not None)
        pending = list(found)
        for node in pending:
            sources = [value.node for value in node.inputs if value not in self.fed]
            sources += [control for control in node.controls if not self._is_replaced(control)]
            for source in sources:
                if source not in found:
                    found[source] = None
                    pending.append(source)
        return pending

    def running(self, fetches: Iterable[str]) -> list[Node]:
        """The needed nodes, and then those of the functions that they may call."""
        nodes = self.needed(fetches)
        callers = dict.fromkeys(node.op for node in nodes if self._callees(node.op))
        return [*nodes, *dict.fromkeys(inner for op in callers for inner in self.called(op))]

    def require_no_deadlock(self, fetches: Iterable[str]) -> None:
        needed = set(self.needed(fetches))
        if any(isinstance(node.op, Collective) for node in needed):
            order = [node for node in self.module.main.ordered() if node in needed]
            if fault := next(collectives.faults(order), None):
                raise InputError(f"the run could never end: {fault}")

    def _callees(self, op: Op) -> list[str]:
        return [name for name in (op.written_name, *op.functions) if name in self.module.functions]

    def _called(self, op: Op) -> list[Node]:
        names, nodes = self._callees(op), list[Node]()
        seen = set(names)
        for name in names:
            function = self.module.functions[name]
            if function.body is not None:
                nodes += function.body.nodes.values()
            else:  # Only the names of its ops are known.
                nodes += (Node(name, Op(used, {})) for used in function.opaque_references)
            fresh = [callee for callee in self._calls.callees(function) if callee not in seen]
            seen.update(fresh)
            names += fresh
        return nodes

    def holders(self, test: Callable[[Node], bool]) -> dict[Node, Node]:
        """From each node of the main graph to itself, or a node that it calls, that passes."""
        within = functools.cache(lambda op: next(filter(test, self.called(op)), None))
        nodes = self.module.main.nodes.values()
        found = ((node, node if test(node) else within(node.op)) for node in nodes)
        return {node: culprit for node, culprit in found if culprit is not None}
