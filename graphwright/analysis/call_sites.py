"""Connects the values on both sides of calls, branches and loops."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from graphwright.ir import Function, Graph, Module, Node, Value
from graphwright.ops.control_flow import While


class CallSites:
    """Holds the nodes that `add` has been shown."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._callers: dict[Graph | None, dict[Node, None]] = defaultdict(dict)
        self._owners: dict[Node, Function] = {}

    def add(self, call: Node) -> list[Function]:
        """Note a node that refers to functions, and return those that have a body."""
        functions = self.callees(call)
        for function in functions:
            self._callers[function.body][call] = None
            self._owners.update(dict.fromkeys(function.arguments, function))
        return functions

    def callees(self, call: Node) -> list[Function]:
        found = map(self._module.functions.get, call.op.functions)
        return [function for function in found if function and function.body]

    def callers(self, body: Graph) -> list[Node]:
        calls = (call for call in self._callers.get(body, ()) if call.alive)
        return [call for call in calls if any(f.body is body for f in self.callees(call))]

    def suppliers(self, argument: Node) -> list[Node]:
        """The nodes that give this `_Arg` its value."""
        function = self._owners.get(argument)
        return self.callers(function.body) if function and function.body else []

    def copies(self, call: Node) -> Iterator[tuple[Value, Value]]:
        """Each value that the node passes to or from a function, with the value that it becomes."""
        for function in self.callees(call):
            yield from _arguments(call, function)
            yield from _results(call, function)
        if isinstance(call.op, While):
            yield from zip(call.inputs, call.outputs, strict=False)
            for function in self.callees(call):
                arguments = (node.outputs[0] for node in function.arguments)
                yield from zip(self._carried(call), arguments, strict=False)

    def sources(self, value: Value) -> list[Value]:
        """Where an argument or a call's output comes from. None are known for an entry point."""
        node = value.node
        if (owner := self._owners.get(node)) is None:
            pairs = (pair for function in self.callees(node) for pair in _results(node, function))
        else:
            pairs = (pair for call in self.suppliers(node) for pair in _arguments(call, owner))
        return [source for source, target in pairs if target is value]

    def _carried(self, loop: Node) -> list[Value]:
        return [value for body in self.callees(loop) for value, _ in _results(loop, body)]


def _arguments(call: Node, function: Function) -> Iterator[tuple[Value, Value]]:
    """A branch's selector comes before its arguments, so they are matched from the end."""
    arguments = [node.outputs[0] for node in function.arguments]
    return zip(call.inputs[::-1], arguments[::-1], strict=False)


def _results(call: Node, function: Function) -> Iterator[tuple[Value, Value]]:
    is_test = isinstance(call.op, While) and function.name != call.op.body.name
    results = [] if is_test else [node.inputs[0] for node in function.results]
    return zip(results, call.outputs, strict=False)
