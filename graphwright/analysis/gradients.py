"""Finds the arguments of a function that TensorFlow's gradient reaches."""

from __future__ import annotations

from collections.abc import Iterator

from graphwright.analysis import call_sites
from graphwright.analysis.traversal import closure
from graphwright.ir import DType, Function, Module, Node, Value, dtypes
from graphwright.ops.control_flow import Call, Conditional
from graphwright.ops.state import VariableRead


class GradientFlow:
    """Follows gradients backwards through calls and branches."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._summaries = call_sites.Summaries(module, self.reached_arguments)

    def reached_arguments(self, function: Function) -> set[int]:
        """Find the positions of the arguments whose gradient is a tensor, if only of zeros."""
        pending = [result.inputs[0] for result in function.results]
        reached: set[Node] = set()
        for value in pending:
            if value.node.op.name == "IdentityN" and "_gradient_op_type" not in value.node.op.attrs:
                pending.append(value.node.inputs[value.index])
            elif value.node not in reached and (value.dtype.is_inexact or value.dtype.is_container):
                reached.add(value.node)
                pending += self._reached_operands(value.node)
        return {index for index, node in enumerate(function.arguments) if node in reached}

    def gradient_types(self, function: Function) -> dict[int, DType]:
        """Map each reached argument that is a float or a float variable to its element type."""
        values = {i: function.arguments[i].outputs[0] for i in self.reached_arguments(function)}
        types = {i: self._element_type(value) for i, value in values.items()}
        return {i: dtype for i, dtype in types.items() if dtype and dtype.is_float}

    def _element_type(self, value: Value) -> DType | None:
        """A variable's type shows only where it is read, which may be in another function."""
        if value.dtype is not dtypes.RESOURCE:
            return value.dtype
        users = (user for alias in closure([value], self._aliases) for user in alias.users)
        return next((user.op.dtype for user in users if isinstance(user.op, VariableRead)), None)

    def _aliases(self, handle: Value) -> Iterator[Value]:
        for user in handle.users:
            yield from user.outputs if user.op.name == "Identity" else ()
            for function in call_sites.functions_of(self._module, user.op):
                yield from (to for x, to in call_sites.arguments(user, function) if x is handle)

    def _reached_operands(self, node: Node) -> list[Value]:
        op = node.op
        if not isinstance(op, Call | Conditional):
            return [] if op.stops_gradient else node.inputs
        found = [self._summaries.of(callee.name) for callee in op.callees]
        operands = enumerate(node.inputs[call_sites.first_argument(op) :])
        return [x for i, x in operands if any(each is None or i in each for each in found)]
