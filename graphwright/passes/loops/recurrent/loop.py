"""Classifies a While's variables as constants, counters and input sequences, and rebuilds it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from graphwright.analysis.reachability import ancestors
from graphwright.analysis.traversal import evaluated, skip_identities
from graphwright.ir import Array, Effect, Function, Node, Value
from graphwright.ops import versions
from graphwright.passes.functions import copying, resolution
from graphwright.passes.loops.while_invariants import with_functions
from graphwright.rewrite import Context, constant, edits

_MAX_DEPTH = 8


def operands(value: Value, op_name: str) -> list[Value] | None:
    """List the operands of the value's producer if that is the named op, skipping Identities."""
    node = skip_identities(value).node
    return list(map(skip_identities, node.inputs)) if node.op.name in versions(op_name) else None


class SequenceRead(NamedTuple):
    """A read of one time step from a tensor list that was made of `sequence` before the loop."""

    variable: int
    time: Value
    sequence: Value


class Loop:
    """A While node together with its condition and body."""

    def __init__(self, context: Context, node: Node, cond: Function, body: Function) -> None:
        self.context, self.node, self.cond, self.body = context, node, cond, body
        self.next_values = [skip_identities(result.inputs[0]) for result in body.results]
        """Each loop variable's value in the next iteration."""
        arguments = *enumerate(cond.arguments), *enumerate(body.arguments)
        self._positions = {argument.outputs[0]: i for i, argument in arguments}
        self.constant = functools.cache(self._constant)

    def variable(self, value: Value) -> int | None:
        """Find the position of the loop variable that the value is, if it is one."""
        return self._positions.get(skip_identities(value))

    def initial(self, value: Value) -> Value | None:
        """Find the While's operand for a value that is a loop variable."""
        return None if (i := self.variable(value)) is None else self.node.inputs[i]

    def is_invariant(self, variable: int) -> bool:
        """Whether the body returns this loop variable unchanged."""
        return self.variable(self.next_values[variable]) == variable

    def _constant(self, value: Value, depth: int = 0) -> Array | None:
        """Evaluate a value of the body or the condition that is the same in every iteration."""
        value = skip_identities(value)
        op, variable = value.node.op, self.variable(value)
        if variable is not None and not self.is_invariant(variable):
            return None
        if tensor := constant(value if variable is None else self.node.inputs[variable]):
            return tensor.array
        if op.effect or not op.moves_data or not op.has_kernel or depth > _MAX_DEPTH:
            return None
        return evaluated(value, lambda operand: self.constant(operand, depth + 1))

    def is_number(self, value: Value, number: float) -> bool:
        """Whether the value is this scalar in every iteration."""
        array = self.constant(value)
        return array is not None and not array.ndim and bool(array == number)

    def is_counter(self, value: Value) -> bool:
        """Whether the value is an induction variable that starts at 0 and has a step of 1."""
        if (i := self.variable(value)) is None or self.node.inputs[i].type.ints != (0,):
            return False
        terms = operands(self.next_values[i], "Add")
        return terms is not None and self.variable(terms[0]) == i and self.is_number(terms[1], 1)

    def trip_count(self) -> int | None:
        """Compute the trip count, if the condition only compares counters with constants."""
        bounds, tests = [], [result.inputs[0] for result in self.cond.results]
        for test in tests:
            if (both := operands(test, "LogicalAnd")) and len(tests) < _MAX_DEPTH:
                tests += both
                continue
            pair = operands(test, "Less")
            end = self.constant(pair[1]) if pair and self.is_counter(pair[0]) else None
            if end is None or end.ndim:
                return None
            bounds.append(int(end))
        return min(bounds, default=None)

    def element(self, value: Value) -> SequenceRead | None:
        """Recognize the value as a read from an input sequence of rank 3."""
        read = operands(value, "TensorListGetItem")
        if read is None or (i := self.variable(read[0])) is None or not self.is_invariant(i):
            return None
        made = self.node.inputs[i].node
        if made.op.name != "TensorListFromTensor" or made.role or made.inputs[0].type.rank != 3:
            return None
        return SequenceRead(i, read[1], made.inputs[0])

    def rebuild(self, edit: Callable[[Function], None], inputs: list[Value]) -> bool:
        """Give the loop an edited copy of its body, and drop the variables that nothing reads.

        Returns False, and changes nothing, if the module has no room for the copy.
        """
        context, workspace, node = self.context, self.context.workspace, self.node
        if not copying.reserve_growth(context, self.cond, self.body):
            return False
        cond, body = (copying.clone(workspace, f, "recurrent") for f in (self.cond, self.body))
        edit(body)
        variables = range(len(inputs))
        unread = [i for i in variables if self.is_invariant(i) and not node.outputs[i].users]
        if context.may_be_differentiated:
            # TensorFlow's gradient finds the counter and its limit by position, and cannot extend
            # a While that has a control dependency on a dropped operand.
            unread = [i for i in unread if i > 1 and not inputs[i].node.taints]
        others = [result for i, result in enumerate(body.results) if i not in unread]
        used = _live_nodes(body, others) | _live_nodes(cond, cond.results)
        unused = {i for i in unread if used.isdisjoint((cond.arguments[i], body.arguments[i]))}
        kept = [i for i in variables if node.role or i not in unused]
        body.results = [body.results[i] for i in kept]
        for function in (cond, body):
            function.arguments = [function.arguments[i] for i in kept]
            needed = _live_nodes(function, [*function.results, *function.arguments])
            for dead in [each for each in function.graph.nodes.values() if each not in needed]:
                function.graph.remove(dead)
            copying.register(workspace, function)
        attrs = {
            key: tuple(entries[i] for i in kept)
            for key in ("T", "output_shapes")
            if (entries := node.op.attrs.get(key))
        }
        op = with_functions(workspace, node.op, cond, body, **attrs)
        dropped = edits.anchors(context, [x for i, x in enumerate(inputs) if i not in kept])
        context.graph.keep_outputs(node, [node.outputs[i] for i in kept])
        controls = [*node.controls, *dropped]
        resolution.retarget(context, node, op, [inputs[i] for i in kept], controls)
        return True


def _live_nodes(function: Function, roots: list[Node]) -> set[Node]:
    """Find the nodes that the roots and the function's effects need.

    A function without effects loses its control dependencies, such as what is left of a frozen
    variable's read.
    """
    nodes = function.graph.nodes.values()
    effects = [n for n in nodes if n.op.effect >= Effect.READS and n.op.name != "_Retval"]
    if not effects:
        for node in nodes:
            if node.controls and node.inputs:
                function.graph.set_controls(node, ())
        function.control_results = []
    return ancestors([*roots, *effects, *function.control_results])
