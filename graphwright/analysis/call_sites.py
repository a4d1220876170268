"""Follows values across calls, branches and loops, for interprocedural analyses."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Generic, TypeVar

from graphwright.ir import Function, Graph, Module, Node, Op, Value
from graphwright.ops.control_flow import Conditional, While
from graphwright.support import limits

Summary = TypeVar("Summary")


def first_argument(op: Op) -> int:
    """Return the position of the first operand that the op passes to its functions."""
    return int(isinstance(op, Conditional))


def arguments(call: Node, function: Function) -> Iterator[tuple[Value, Value]]:
    """Pair each operand with the argument that it becomes. They are matched from the end."""
    values = [node.outputs[0] for node in function.arguments]
    return zip(call.inputs[::-1], values[::-1], strict=False)


def _results(call: Node, function: Function) -> Iterator[tuple[Value, Value]]:
    is_condition = isinstance(call.op, While) and function.name != call.op.body.name
    results = [] if is_condition else [node.inputs[0] for node in function.results]
    return zip(results, call.outputs, strict=False)


def functions_of(module: Module, op: Op) -> list[Function]:
    """List the functions that an op refers to, as far as they have a body."""
    return [f for f in map(module.functions.get, op.functions) if f and f.body]


class Summaries(Generic[Summary]):
    """Runs `analyze(function, *context)` once for each function and calling context."""

    def __init__(self, module: Module, analyze: Callable[..., Summary]) -> None:
        self._module, self._analyze, self._depth = module, analyze, 0
        self._known: dict[Hashable, Summary | None] = {}

    def of(self, name: str, *context: Hashable) -> Summary | None:
        """Summarize a function, or return None if it is opaque, recursive or nested too deeply."""
        function, key = self._module.functions.get(name), (name, *context)
        if key not in self._known:
            self._known[key] = None  # What a recursive call sees.
            if function and function.body and self._depth < limits.MAX_CALL_DEPTH:
                self._depth += 1
                self._known[key] = self._analyze(function, *context)
                self._depth -= 1
        return self._known[key]


class CallSites:
    """Indexes the calls that `add` is given by their callees."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._callers: dict[Graph | None, dict[Node, None]] = defaultdict(dict)
        self._owners: dict[Node, Function] = {}

    def add(self, call: Node) -> list[Function]:
        """Record a node that refers to functions, and return those that have a body."""
        functions = self._callees(call)
        for function in functions:
            self._callers[function.body][call] = None
            self._owners.update(dict.fromkeys(function.arguments, function))
        return functions

    def _callees(self, call: Node) -> list[Function]:
        return functions_of(self._module, call.op)

    def callers(self, body: Graph) -> list[Node]:
        """List the recorded nodes that still call this body."""
        calls = (call for call in self._callers.get(body, ()) if call.alive)
        return [call for call in calls if any(f.body is body for f in self._callees(call))]

    def suppliers(self, argument: Node) -> list[Node]:
        """List the calls that give this `_Arg` its value."""
        function = self._owners.get(argument)
        return self.callers(function.body) if function and function.body else []

    def copies(self, call: Node) -> Iterator[tuple[Value, Value]]:
        """Pair each value that the node passes to or from a function with what it becomes."""
        functions = self._callees(call)
        for function in functions:
            yield from arguments(call, function)
            yield from _results(call, function)
        if isinstance(call.op, While):
            yield from zip(call.inputs, call.outputs, strict=False)
            carried = [value for body in functions for value, _ in _results(call, body)]
            for function in functions:
                yield from zip(carried, (n.outputs[0] for n in function.arguments), strict=False)

    def sources(self, value: Value) -> list[Value]:
        """List where an argument or a call's output comes from. An entry point's have no source."""
        node = value.node
        if (owner := self._owners.get(node)) is None:
            pairs = (pair for function in self._callees(node) for pair in _results(node, function))
        else:
            pairs = (pair for call in self.suppliers(node) for pair in arguments(call, owner))
        return [source for source, target in pairs if target is value]
