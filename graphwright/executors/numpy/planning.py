"""From feeds and fetches to blocks of steps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

from graphwright.errors import InputError, suggestion
from graphwright.executors.numpy import frames, kernels
from graphwright.executors.numpy.frames import Frame
from graphwright.executors.numpy.state import Callee, Site, State
from graphwright.executors.numpy.steps import Block, Step
from graphwright.executors.semantics import required_effects
from graphwright.formats import functions, linking
from graphwright.formats.references import node_name
from graphwright.ir import Effect, Function, FunctionRef, Graph, Module, Node, Op, Value
from graphwright.ops import OpTable
from graphwright.ops.control_flow import Enter, Exit

Key: TypeAlias = Hashable
"""What a slot holds: a `Value`, a `Node` for the fact that it has run, or a `_carried` value."""
Place: TypeAlias = Callable[[Node, int], int]
"""The device of a node, given that of its caller."""

_ALIASING = frozenset({"Identity", "Switch", "Enter"})
"""In TensorFlow their outputs share a reference variable's buffer, and so follow its updates."""


def find(graph: Graph, name: str) -> Value | Node:
    """The tensor of this name, or the node if it is only to be run."""
    node = graph.nodes.get(bare := node_name(name))
    if node is None:
        raise InputError(f"there is no node {bare!r}.{suggestion(bare, graph.nodes)}")
    is_target = name.startswith("^") or (name == bare and not node.op.output_dtypes)
    if is_target or node.op.signature is None:
        return node
    return linking.find_value(graph, name)


class Scope:
    """The part of a graph that some results need, cut at the values that are given."""

    def __init__(
        self, graph: Graph, given: Sequence[Value], wanted: Iterable[Value | Node], title: str = ""
    ) -> None:
        self.given = dict.fromkeys(given)
        self.title = title
        needed: set[Node] = set()
        pending = self._unknown(wanted)
        while pending:
            if (node := pending.pop()) not in needed:
                needed.add(node)
                pending += self.sources(node)
        # The file's order has a training step read the weights before it updates them.
        self.nodes = [node for node in graph.ordered() if node in needed]
        self.branches = any(node.op.effect is Effect.FLOW for node in self.nodes)
        self.references: set[Value] = set()
        for node in self.nodes:
            aliases = node.op.name in _ALIASING and not self.references.isdisjoint(node.inputs[:1])
            for value, dtype in zip(node.outputs, node.op.output_dtypes, strict=False):
                if dtype.is_ref or aliases:
                    self.references.add(value)

    def is_given(self, key: Value | Node) -> bool:
        if isinstance(key, Node):
            return key.op.effect is Effect.SOURCE and any(v in self.given for v in key.outputs)
        return key in self.given

    def _unknown(self, keys: Iterable[Value | Node]) -> list[Node]:
        return [k if isinstance(k, Node) else k.node for k in keys if not self.is_given(k)]

    def sources(self, node: Node) -> list[Node]:
        return self._unknown((*node.inputs, *node.controls))


class Planner:
    def __init__(
        self,
        module: Module,
        ops: OpTable | None = None,
        state: State | None = None,
        place: Place = lambda _, device: device,
    ) -> None:
        self.module = module
        self.state = state or State()
        self._ops = ops or OpTable()
        self._place = place
        self._functions: dict[FunctionRef, Function | None] = {}
        self._bodies: dict[tuple[Op, int, FunctionRef], Block] = {}
        self._constant = functools.cache(kernels.constant)

    def _main(
        self, feeds: Iterable[str], fetches: Iterable[str]
    ) -> tuple[Scope, list[Value | Node]]:
        graph = self.module.main
        given = [self.fed(name) for name in feeds]
        wanted = [find(graph, name) for name in fetches]
        return Scope(graph, given, wanted), wanted

    def fed(self, name: str) -> Value:
        find(self.module.main, name)
        return linking.find_value(self.module.main, name)

    def _function(self, reference: FunctionRef) -> Function | None:
        if reference not in self._functions:
            found = self.module.functions.get(reference.name)
            if found is not None and found.body is None:
                found = functions.instantiate(found, found.name, dict(reference.attrs), self._ops)
            self._functions[reference] = found
        return self._functions[reference]

    def missing_ops(self, feeds: Iterable[str], fetches: Iterable[str]) -> set[str]:
        missing: set[str] = set()
        visited: set[Op] = set()
        scopes = [self._main(feeds, fetches)[0]]
        while scopes:
            fresh = {node.op for node in scopes.pop().nodes} - visited
            visited |= fresh
            for op in fresh:
                if not kernels.has_kernel(op):
                    missing.add(op.written_name)
                    continue
                for reference in kernels.callees(op):
                    if (function := self._function(reference)) is None:
                        missing.add(reference.name)
                    else:
                        scopes.append(_body_scope(function, required_effects(function, op)))
        return missing

    def main(
        self, feeds: Sequence[str], fetches: Sequence[str]
    ) -> tuple[Block, list[Value | Node]]:
        """The block gives the fetched values; the list says which fetches are values."""
        scope, wanted = self._main(feeds, fetches)
        if len(scope.given) < len(feeds):
            raise InputError("a tensor is fed twice, under different names")
        unfed = [n.name for n in scope.nodes if n.op.name in ("Placeholder", "PlaceholderV2")]
        if unfed:
            raise InputError(f"these placeholders need a value: {', '.join(unfed)}")
        return self._top(scope, [key for key in wanted if isinstance(key, Value)], 0), wanted

    def single(self, node: Node) -> Block:
        """A block that takes the node's operands."""
        step = self._step(node, Scope(Graph(), (), ()), 0)
        count = node.op.input_count or 0
        step.inputs, step.outputs = range(count), range(count, end := count + len(node.outputs))
        return Block([step], [None] * end, list(range(count, end)), self.state)

    def _callee(self, caller: Op, device: int, reference: FunctionRef) -> Callee:
        if (key := (caller, device, reference)) not in self._bodies:
            function = self._function(reference)
            assert function is not None
            scope = _body_scope(function, required_effects(function, caller))
            results = [node.inputs[0] for node in function.results]
            self._bodies[key] = self._top(scope, results, device)
        return self._bodies[key].run

    def _top(self, scope: Scope, results: Sequence[Value], device: int) -> Block:
        root = Frame(units=list(scope.nodes))
        if any(isinstance(n.op, (Enter, Exit)) or frames.is_carrier(n) for n in scope.nodes):
            seen_in = frames.nest(root := Frame(), scope.nodes, scope.sources)
            for value in results:
                if seen_in.get(value.node, root) is not root:
                    raise InputError(f"{value} is inside a loop, so it cannot be fetched")
        return self._block(root, scope, list(scope.given), results, device)

    def _block(
        self, frame: Frame, scope: Scope, given: Sequence[Key], results: Sequence[Key], device: int
    ) -> Block:
        """Number the slots, and free each after its last reader."""
        slots = {key: i for i, key in enumerate(given)}
        planned = [(unit, *_reads(unit, scope)) for unit in frame.units]
        last_reader = {key: unit for unit, data, controls in planned for key in data + controls}
        read = {*last_reader, *results}
        constants: list[Any] = [None] * len(slots)

        def allot(key: Key, initial: Any = None) -> int | None:
            if key not in read or key in slots:
                return None
            slots[key] = len(constants)
            constants.append(initial)
            return slots[key]

        steps: dict[frames.Unit, Step] = {}
        for unit, data, controls in planned:
            if isinstance(unit, Frame):
                step = self._loop(unit, scope, device)
                step.outputs = [allot(node.outputs[0]) for node in unit.exits]
            elif unit.op.name == "Const" and not controls:
                self._place(unit, device)
                allot(unit.outputs[0], self._constant(unit.op))
                allot(unit, True)
                continue
            else:
                step = self._step(unit, scope, device)
                step.outputs, step.done = [allot(value) for value in unit.outputs], allot(unit)
            try:
                step.inputs, step.controls = [slots[k] for k in data], [slots[k] for k in controls]
            except KeyError as error:
                raise InputError(f"{error} is inside a loop, so it cannot be fed") from None
            steps[unit] = step
        kept = set(results)
        for key, unit in last_reader.items():
            if key not in kept:
                steps[unit].frees.append(slots[key])
        return Block(list(steps.values()), constants, [slots[key] for key in results], self.state)

    def _loop(self, frame: Frame, scope: Scope, device: int) -> Step:
        given = [*(node.outputs[0] for node in frame.enters), *map(_carried, frame.carriers)]
        results = [node.outputs[0] for node in (*frame.carriers, *frame.exits)]
        kernel = functools.partial(
            frames.iterate, frame, self._block(frame, scope, given, results, device)
        )
        return Step(f"the loop {frame.name!r}", kernel, [None] * len(frame.exits), suspends=True)

    def _step(self, node: Node, scope: Scope, device: int) -> Step:
        device = self._place(node, device)
        site = Site(node, device, self.state, functools.partial(self._callee, node.op, device))
        step = kernels.bind(site, f"node {node.name!r} ({node.op.name}){scope.title}")
        step.is_dead = frames.deadness(node) if scope.branches else None
        if not scope.references.isdisjoint(node.inputs):
            step.dereferences = _by_value(node, scope.references)
        return step


def _body_scope(function: Function, effects: Sequence[Node]) -> Scope:
    assert function.body is not None
    given = [node.outputs[0] for node in function.arguments]
    wanted: list[Value | Node] = [*effects]
    for result in function.results:
        wanted += (*result.inputs, *result.controls)
    return Scope(function.body, given, wanted, f" in function {function.name!r}")


def _carried(carrier: Node) -> Key:
    return carrier, "in the previous iteration"


def _reads(unit: frames.Unit, scope: Scope) -> tuple[list[Key], list[Key]]:
    """The operands and the control inputs. Only values cross the border of a frame."""
    if isinstance(unit, Frame):
        return [node.outputs[0] for node in unit.enters], []

    def seen(value: Value) -> Key:
        return _carried(value.node) if frames.is_carrier(value.node) else value

    controls = [
        seen(node.outputs[0])
        if isinstance(node.op, (Enter, Exit)) or frames.is_carrier(node)
        else node
        for node in unit.controls
        if not scope.is_given(node)
    ]
    return list(map(seen, unit.inputs)), controls


def _by_value(node: Node, references: Container[Value]) -> list[int]:
    as_is = [dtype.is_ref for dtype in node.op.input_dtypes]
    as_is[0] |= node.op.name in _ALIASING
    return [i for i, value in enumerate(node.inputs) if value in references and not as_is[i]]
