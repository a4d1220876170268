"""Which of a function's arguments TensorFlow's gradient reaches."""

from __future__ import annotations

from graphwright import limits
from graphwright.ir import DType, Function, Module, Node, Value, dtypes
from graphwright.ops.control_flow import Call, Conditional, While

_WITHOUT_GRADIENT = frozenset(
    {"StopGradient", "PreventGradient", "ZerosLike", "OnesLike"}
    | {"Floor", "Ceil", "Round", "Rint", "FloorDiv"}
)
"""From floats to floats, with the gradient None."""
_READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd")


def _carries_gradient(value: Value) -> bool:
    """Whether a gradient can flow through a value of this type."""
    dtype = value.dtype
    return dtype.is_float or dtype.kind == "complex" or dtype in (dtypes.RESOURCE, dtypes.VARIANT)


class GradientFlow:
    """Follows gradients through calls and branches. What it finds for a callee is remembered."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._known: dict[str, set[int] | None] = {}

    def reached_arguments(self, function: Function, depth: int = 0) -> set[int]:
        """The positions of the arguments whose gradient is a tensor, if only of zeros."""
        pending = [result.inputs[0] for result in function.results]
        reached: set[Node] = set()
        for value in pending:
            if value.node.op.name == "IdentityN" and "_gradient_op_type" not in value.node.op.attrs:
                pending.append(value.node.inputs[value.index])
            elif value.node not in reached and _carries_gradient(value):
                reached.add(value.node)
                pending += self._reached_operands(value.node, depth)
        return {index for index, node in enumerate(function.arguments) if node in reached}

    def gradient_types(self, function: Function) -> dict[int, DType]:
        """For each reached argument that is a float or a variable of floats, its element type."""
        values = {i: function.arguments[i].outputs[0] for i in self.reached_arguments(function)}
        types = {i: self._element_type(value) for i, value in values.items()}
        return {i: dtype for i, dtype in types.items() if dtype and dtype.is_float}

    def _element_type(self, value: Value) -> DType | None:
        """That of a variable shows only where it is read, which may be in another function."""
        if value.dtype is not dtypes.RESOURCE:
            return value.dtype
        pending, seen = [value], {value}
        for handle in pending:
            for user in handle.users:
                if user.op.name in _READS and user.op.signature:
                    return user.outputs[0].dtype
                fresh = [alias for alias in self._aliases(user, handle) if alias not in seen]
                pending += fresh
                seen.update(fresh)
        return None

    def _aliases(self, user: Node, handle: Value) -> list[Value]:
        op, position = user.op, user.inputs.index(handle)
        if op.name == "Identity":
            return user.outputs
        position -= isinstance(op, Conditional)
        names = op.functions if isinstance(op, Call | Conditional | While) else ()
        callees = filter(None, map(self._module.functions.get, names))
        return [node.outputs[0] for f in callees for node in f.arguments[position : position + 1]]

    def _reached_operands(self, node: Node, depth: int) -> list[Value]:
        op = node.op
        if isinstance(op, Call):
            callees, operands = [op.callee], node.inputs
        elif isinstance(op, Conditional):
            callees, operands = list(op.alternatives), node.inputs[1:]
        else:
            return [] if op.name in _WITHOUT_GRADIENT else node.inputs
        found = [self._of_callee(callee.name, depth) for callee in callees]
        return [x for i, x in enumerate(operands) if any(s is None or i in s for s in found)]

    def _of_callee(self, name: str, depth: int) -> set[int] | None:
        """None where it cannot be told."""
        if name not in self._known:
            self._known[name] = None  # For a recursive call.
            callee = self._module.functions.get(name)
            if callee and callee.body and depth < limits.MAX_CALL_DEPTH:
                self._known[name] = self.reached_arguments(callee, depth + 1)
        return self._known[name]
