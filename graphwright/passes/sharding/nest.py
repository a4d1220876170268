"""A graph together with the bodies of its loops and branches, which are sharded with it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from graphwright.analysis.compilation import MUST_COMPILE
from graphwright.analysis.effects import mark_taints
from graphwright.ir import Effect, Function, FunctionRef, Node, Op, Role, ShapeAttr, Value
from graphwright.ir.sizes import Types
from graphwright.ops.control_flow import Call, Case, Conditional, While
from graphwright.passes.functions import callees, copying, inlining
from graphwright.rewrite import Context, Workspace, edits
from graphwright.support.errors import InputError

_MOST_NODES = 2_000_000
"""Nested calls can grow without end when they are inlined."""


class Port(NamedTuple):
    """The values that one operand or one result of a loop or a conditional passes through."""

    operand: Value | None
    arguments: list[Value]
    returned: list[Value]
    output: Value | None

    @property
    def values(self) -> list[Value]:
        """All of them."""
        return [x for x in (self.operand, *self.arguments, *self.returned, self.output) if x]


class Nest:
    """A graph without calls, in which each loop and conditional has functions of its own.

    So a value in a body has one type, in the symbols of the outermost graph, and one sharding.
    """

    def __init__(self, context: Context) -> None:
        self.context, self.workspace = context, context.workspace
        self._contexts: dict[str, Context] = {}
        if context.function:
            self._join_effects(context, context.function)

    def bodies(self, node: Node) -> list[Function]:
        """List a node's own functions. There are none if they could not be opened."""
        op, functions = node.op, self.workspace.module.functions
        is_open = isinstance(op, While | Conditional) and op.callees[0].name in self._contexts
        return [functions[callee.name] for callee in op.callees] if is_open else []

    def context_of(self, body: Function) -> Context:
        """Give the context in which to edit a body."""
        return self._contexts[body.name]

    def contexts(self) -> list[Context]:
        """List the contexts of all graphs, outer ones first."""
        found = [self.context]
        for context in found:
            holders = (node for node in context.graph.ordered() if node.op.functions)
            found += (self.context_of(body) for node in holders for body in self.bodies(node))
        return found

    def nodes(self, roots: Iterable[Node] | None = None) -> Iterator[Node]:
        """Yield all nodes in order, or just these, each followed by those of its bodies."""
        for node in self.context.graph.ordered() if roots is None else roots:
            yield node
            for body in self.bodies(node) if node.op.functions else ():
                yield from self.nodes(body.graph.ordered())

    def ports(self, node: Node) -> list[Port]:
        """List a loop's variables; or a conditional's arguments, and then its results."""
        bodies, is_loop = self.bodies(node), isinstance(node.op, While)
        taken = zip(*([x.outputs[0] for x in f.arguments] for f in bodies), strict=True)
        given = zip(*([x.inputs[0] for x in f.results] for f in bodies[is_loop:]), strict=True)
        if is_loop:
            columns = zip(node.inputs, taken, given, node.outputs, strict=True)
            return [Port(x, list(a), list(r), y) for x, a, r, y in columns]
        inward = (Port(x, list(a), [], None) for x, a in zip(node.inputs[1:], taken, strict=True))
        outward = (Port(None, [], list(r), y) for r, y in zip(given, node.outputs, strict=True))
        return [*inward, *outward]

    def flatten(self) -> None:
        """Inline every call that allows it, and open every loop and conditional."""
        self._flatten(self.context)

    def _flatten(self, context: Context) -> None:
        pending = deque(node for node in context.graph.ordered() if node.op.functions)
        while pending:
            context.check_time()
            if not (node := pending.popleft()).alive:
                continue
            if not self.bodies(node) and (functions := self._openable(context, node)):
                if isinstance(node.op, Call):
                    self._warn_if_compiled(*functions)
                    copies = inlining.inline(context, node, *functions)
                    pending += (copy for copy in copies if copy.op.functions)
                else:
                    self._open(context, node, functions)
            if len(context.graph.nodes) > _MOST_NODES:
                raise InputError("cannot lower to replicas: inlining its calls makes it too large")
            for body in self.bodies(node) if node.alive else ():
                self._flatten(self.context_of(body))

    def _warn_if_compiled(self, function: Function) -> None:
        if function.attrs.get(MUST_COMPILE):
            self.workspace.warn(
                "jit_compile is dropped, as XLA would compile all replicas for one device. "
                "Random ops draw other numbers without it"
            )

    def _openable(self, context: Context, node: Node) -> list[Function]:
        op, library = node.op, self.workspace.module.functions
        found = [library[callee.name] for callee in op.callees if callee.name in library]
        if len(found) < len(op.callees) or node.role & Role.FED:
            return []
        if isinstance(op, Call) and not context.allows(inlining.INLINE_CALL):
            return []
        taken = len(node.inputs) - isinstance(op, Conditional)
        given = (
            [1, len(node.outputs)] if isinstance(op, While) else [len(node.outputs)] * len(found)
        )
        fits = [(len(f.arguments), len(f.results)) for f in found] == [(taken, n) for n in given]
        return found if fits and all(callees.can_open(context, f) for f in found) else []

    def _open(self, context: Context, node: Node, functions: list[Function]) -> None:
        copies = []
        for function in functions:
            copies.append(copy := copying.clone(self.workspace, function, "opened"))
            copying.register(self.workspace, copy)
            inner = self._contexts[copy.name] = Context(self.workspace, copy.graph, copy)
            inner.fired = context.fired
            mark_taints(copy.graph, self.workspace.effects, copy.arguments)
            self._join_effects(inner, copy)
        op = with_bodies(self.workspace, node.op, copies, [value.type for value in node.outputs])
        context.graph.set_op(node, op)

    @staticmethod
    def _join_effects(context: Context, function: Function) -> None:
        """Have one NoOp stand for all effects, as the outputs of a kept node would be gathered."""
        nodes = function.graph.nodes.values()
        writers = [node for node in nodes if node.op.effect is Effect.WRITES]
        effects = list(dict.fromkeys((*function.control_results, *writers)))
        for node in (node for node in function.control_results if node.role == Role.KEPT):
            node.role = 0
        function.control_results = edits.join_controls(context, "effects", effects, "")
        for node in function.control_results:
            node.role = Role.KEPT


def with_bodies(
    workspace: Workspace, op: Op, bodies: Sequence[Function], results: Types, **attrs: Any
) -> Op:
    """Make a loop or a conditional like this one, for other functions and so other operands."""
    references = tuple(FunctionRef(body.name) for body in bodies)
    taken = tuple(node.op.attrs["T"] for node in bodies[-1].arguments)
    given = tuple(node.op.attrs["T"] for node in bodies[-1].results)
    if isinstance(op, While):
        attrs |= {"T": taken, "cond": references[0], "body": references[1]}
    elif isinstance(op, Case):
        attrs |= {"Tin": taken, "Tout": given, "branches": references}
    else:
        attrs |= {"Tin": taken, "Tout": given}
        attrs |= {"then_branch": references[0], "else_branch": references[1]}
    attrs["output_shapes"] = tuple(ShapeAttr(known.static_dims) for known in results)
    by_position = ("_num_original_outputs", "_read_only_resource_inputs", "_output_shapes")
    attrs = {key: value for key, value in op.attrs.items() if key not in by_position} | attrs
    for body in bodies:
        workspace.effects.add(body)
    is_stateful = any(workspace.effects.of(body.name) for body in bodies)
    name = type(op).__name__ if is_stateful else op.name
    return workspace.effects.annotate(workspace.ops.get(name, attrs))
