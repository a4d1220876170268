"""Follows a variable through a graph and its functions, to find out whether it is only read."""

from __future__ import annotations

from typing import NamedTuple

from graphwright import limits
from graphwright.ir import Function, Module, Node, Op, Value, dtypes
from graphwright.ops.control_flow import Call, Conditional, While

READS = (
    "ReadVariableOp",
    "ResourceGather",
    "ResourceGatherNd",
    "VariableShape",
    "VarIsInitializedOp",
    "IsVariableInitialized",
    "DisableCopyOnRead",
)
PASSES_ON = ("Identity", "StopGradient", "Enter", "Switch", "RefIdentity", "RefEnter", "RefSwitch")


class Flow(NamedTuple):
    aliases: list[Value]
    """The values of the same graph that stand for the variable."""
    obstacle: Node | None = None
    """A node, perhaps of a function, that does more than read it."""


class _BlockedError(Exception):
    def __init__(self, node: Node) -> None:
        self.node = node


def takes_variable(op: Op, position: int) -> bool:
    """Any other op gets the value of a reference variable."""
    expected = op.input_dtypes
    return not expected or expected[position].is_ref or expected[position] is dtypes.RESOURCE


def callees(op: Op) -> tuple[list[str], int]:
    """The functions that get the op's operands, and the position of the first that they get."""
    if isinstance(op, Call):
        return [op.callee.name], 0
    if isinstance(op, Conditional):
        return [branch.name for branch in op.alternatives], 1
    return ([op.cond.name, op.body.name], 0) if isinstance(op, While) else ([], 0)


class Handles:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._returned: dict[tuple[str, int], list[int] | Node] = {}
        self._depth = 0

    def follow(self, variable: Value) -> Flow:
        aliases = [variable]
        try:
            for value in aliases:
                for user in value.users:
                    for position in (i for i, each in enumerate(user.inputs) if each is value):
                        aliases += (user.outputs[i] for i in self.passed_on(user, position))
        except _BlockedError as blocked:
            return Flow(aliases, blocked.node)
        return Flow(aliases)

    def passed_on(self, node: Node, position: int) -> list[int]:
        """The outputs that stand for the variable at this operand."""
        op = node.op
        if op.signature is None:
            raise _BlockedError(node)
        if not takes_variable(op, position) or op.name in (*READS, "_Retval"):
            return []
        if op.name in PASSES_ON:
            return list(range(len(node.outputs)))
        if op.name == "IdentityN":
            return [position]
        names, first = callees(op)
        each = [self._results(node, name, position - first) for name in names]
        # An output must be this variable whichever branch runs, and however often a loop does.
        if isinstance(op, While) and each == [[], [position]]:
            return [position]
        if each and not isinstance(op, While) and each.count(each[0]) == len(each):
            return each[0]
        raise _BlockedError(node)

    def _results(self, caller: Node, name: str, index: int) -> list[int]:
        if (name, index) not in self._returned:
            self._returned[name, index] = caller  # What a recursive call sees.
            function = self._module.functions.get(name)
            is_open = (
                function and index < len(function.arguments) and self._depth < limits.MAX_CALL_DEPTH
            )
            if function and is_open:
                self._returned[name, index] = self._within(function, index)
        known = self._returned[name, index]
        if isinstance(known, Node):
            raise _BlockedError(known)
        return known

    def _within(self, function: Function, index: int) -> list[int] | Node:
        self._depth += 1
        flow = self.follow(function.arguments[index].outputs[0])
        self._depth -= 1
        aliases = set(flow.aliases)
        returned = [i for i, result in enumerate(function.results) if result.inputs[0] in aliases]
        return flow.obstacle or returned
