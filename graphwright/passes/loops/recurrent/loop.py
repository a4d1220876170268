"""What is known of a While's variables: which are constant, count the steps, or hold a sequence."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from graphwright.analysis.reachability import ancestors
from graphwright.analysis.traversal import skip_identities
from graphwright.ir import Array, Effect, Function, FunctionRef, Node, Unsupported, Value
from graphwright.ops.control_flow import While
from graphwright.passes.functions import copying, resolution
from graphwright.passes.loops.while_invariants import POSITIONAL_ATTRS
from graphwright.rewrite import Context, constant, edits

_MAX_DEPTH = 8


def operands(value: Value, *names: str) -> list[Value] | None:
    node = skip_identities(value).node
    return (
        list(map(skip_identities, node.inputs))
        if node.op.name in names and node.op.signature
        else None
    )


class Element(NamedTuple):
    """The step's element of a list that was made of a tensor before the loop."""

    variable: int
    time: Value
    sequence: Value


class Loop:
    def __init__(self, context: Context, node: Node, cond: Function, body: Function) -> None:
        self.context, self.node, self.cond, self.body = context, node, cond, body
        self.following = [skip_identities(result.inputs[0]) for result in body.results]
        """What each variable is in the next step."""
        self._positions = {
            argument.outputs[0]: i
            for each in (cond, body)
            for i, argument in enumerate(each.arguments)
        }
        self.known = functools.cache(self._known)

    def variable(self, value: Value) -> int | None:
        return self._positions.get(skip_identities(value))

    def initial(self, value: Value) -> Value | None:
        return None if (i := self.variable(value)) is None else self.node.inputs[i]

    def is_unchanging(self, variable: int) -> bool:
        return self.variable(self.following[variable]) == variable

    def _known(self, value: Value, depth: int = 0) -> Array | None:
        """The array that a value of the body or the test is in every step."""
        value = skip_identities(value)
        op, variable = value.node.op, self.variable(value)
        if variable is not None and not self.is_unchanging(variable):
            return None
        if tensor := constant(value if variable is None else self.node.inputs[variable]):
            return tensor.array
        if (
            op.effect is not Effect.NONE
            or not op.moves_data
            or not op.has_kernel
            or depth > _MAX_DEPTH
        ):
            return None
        arrays = [self.known(x, depth + 1) for x in value.node.inputs]
        try:
            return None if any(x is None for x in arrays) else op.outputs_for(*arrays)[value.index]
        except (Unsupported, ValueError):
            return None

    def is_number(self, value: Value, number: float) -> bool:
        array = self.known(value)
        return array is not None and not array.ndim and bool(array == number)

    def counts(self, value: Value) -> bool:
        """Whether it is 0 in the first step, 1 in the second, and so on."""
        if (i := self.variable(value)) is None or self.node.inputs[i].type.ints != (0,):
            return False
        terms = operands(self.following[i], "Add", "AddV2")
        return terms is not None and self.variable(terms[0]) == i and self.is_number(terms[1], 1)

    def steps(self) -> int | None:
        """How often the body runs, if the test only compares counters with constants."""
        bounds, tests = [], [result.inputs[0] for result in self.cond.results]
        for test in tests:
            if (both := operands(test, "LogicalAnd")) and len(tests) < _MAX_DEPTH:
                tests += both
            elif (
                (pair := operands(test, "Less"))
                and self.counts(pair[0])
                and (end := self.known(pair[1])) is not None
                and not end.ndim
            ):
                bounds.append(int(end))
            else:
                return None
        return min(bounds, default=None)

    def element(self, value: Value) -> Element | None:
        read = operands(value, "TensorListGetItem")
        if read is None or (i := self.variable(read[0])) is None or not self.is_unchanging(i):
            return None
        made = self.node.inputs[i].node
        if made.op.name != "TensorListFromTensor" or made.role or made.inputs[0].type.rank != 3:
            return None
        return Element(i, read[1], made.inputs[0])

    def rebuild(self, edit: Callable[[Function], None], inputs: list[Value]) -> bool:
        """Gives the loop an edited copy of its body, less the variables that nothing reads."""
        context, workspace, node = self.context, self.context.workspace, self.node
        if not copying.afford(context, self.cond, self.body):
            return False
        cond, body = (copying.clone(workspace, f, "recurrent") for f in (self.cond, self.body))
        edit(body)
        idle = [
            i for i in range(len(inputs)) if self.is_unchanging(i) and not node.outputs[i].users
        ]
        if context.may_be_differentiated:
            # TensorFlow's gradient finds the counter and its limit by position, and cannot extend
            # a While that waits for a dropped operand by a control edge.
            idle = [i for i in idle if i > 1 and not inputs[i].node.taints]
        others = [result for i, result in enumerate(body.results) if i not in idle]
        used = _needed(body, others) | _needed(cond, cond.results)
        kept = [
            i
            for i in range(len(inputs))
            if node.role
            or i not in idle
            or not used.isdisjoint((cond.arguments[i], body.arguments[i]))
        ]
        body.results = [body.results[i] for i in kept]
        for function in (cond, body):
            function.arguments = [function.arguments[i] for i in kept]
            assert function.body is not None
            needed = _needed(function, [*function.results, *function.arguments])
            for dead in [each for each in function.body.nodes.values() if each not in needed]:
                function.body.remove(dead)
            copying.register(workspace, function)
        attrs = {key: value for key, value in node.op.attrs.items() if key not in POSITIONAL_ATTRS}
        attrs |= {
            key: tuple(attrs[key][i] for i in kept)
            for key in ("T", "output_shapes")
            if attrs.get(key)
        }
        op = workspace.ops.get(
            node.op.name, attrs | {"cond": FunctionRef(cond.name), "body": FunctionRef(body.name)}
        )
        assert isinstance(op, While)
        waits = edits.anchors(context, [x for i, x in enumerate(inputs) if i not in kept])
        context.graph.keep_outputs(node, [node.outputs[i] for i in kept])
        resolution.retarget(context, node, op, [inputs[i] for i in kept], [*node.controls, *waits])
        return True


def _needed(function: Function, roots: list[Node]) -> set[Node]:
    """What is left of a frozen variable's read is a control result, but need not run."""
    assert function.body is not None
    effects = [
        n
        for n in function.body.nodes.values()
        if n.op.effect >= Effect.READS and n.op.name != "_Retval"
    ]
    if not effects:
        for node in function.body.nodes.values():
            if node.controls and node.inputs:
                function.body.set_controls(node, ())
        function.control_results = []
    return ancestors([*roots, *effects, *function.control_results])
