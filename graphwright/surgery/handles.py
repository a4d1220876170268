"""Follows a variable through a graph and its functions, to find out whether it is only read."""

from __future__ import annotations

from typing import NamedTuple

from graphwright.analysis.call_sites import Summaries, first_argument
from graphwright.ir import Function, Module, Node, Op, Value
from graphwright.ops.control_flow import Enter, Switch, While
from graphwright.ops.families import Forwarding
from graphwright.ops.registry import class_of
from graphwright.ops.sources import FunctionResult, Identity, IdentityN
from graphwright.ops.state import VariableQuery, VariableRead

_PASS_THROUGH = Identity, IdentityN, Enter, Switch


class Uses(NamedTuple):
    """Where a variable goes."""

    aliases: list[Value]
    """The values of the same graph that alias the variable."""
    escape: Node | None = None
    """A node, perhaps of a function, that does more than read it."""


class _EscapeError(Exception):
    def __init__(self, node: Node) -> None:
        self.node = node


def takes_variable(op: Op, position: int) -> bool:
    """Whether an operand is the variable itself, and not the value of a reference variable."""
    expected = op.input_dtypes
    return not expected or expected[position].is_handle


class HandleTracker:
    """Follows handles and references through calls, branches and loops."""

    def __init__(self, module: Module) -> None:
        self._summaries = Summaries(module, self._summarize)

    def follow(self, variable: Value) -> Uses:
        """Find a variable's aliases, up to the first node that does more than read it."""
        aliases = [variable]
        try:
            for value in aliases:
                for user in value.users:
                    for position in (i for i, each in enumerate(user.inputs) if each is value):
                        aliases += (user.outputs[i] for i in self.passed_on(user, position))
        except _EscapeError as error:
            return Uses(aliases, error.node)
        return Uses(aliases)

    def passed_on(self, node: Node, position: int) -> list[int]:
        """List the outputs that alias the variable at this operand."""
        op = node.op
        if op.signature is None:
            raise _EscapeError(node)
        is_read = isinstance(op, VariableRead | VariableQuery | FunctionResult)
        if is_read or not takes_variable(op, position):
            return []
        if isinstance(op, Forwarding) and issubclass(class_of(op.value_form), _PASS_THROUGH):
            return [x.index for x in node.outputs if position in op.forwarded_operands(x.index)]
        each = [self._results(node, f.name, position - first_argument(op)) for f in op.callees]
        # An output must be this variable whichever branch runs, and however often a loop does.
        if isinstance(op, While) and each == [[], [position]]:
            return [position]
        if each and not isinstance(op, While) and each.count(each[0]) == len(each):
            return each[0]
        raise _EscapeError(node)

    def _results(self, caller: Node, name: str, index: int) -> list[int]:
        summary = self._summaries.of(name, index)
        if not isinstance(summary, list):
            raise _EscapeError(summary or caller)
        return summary

    def _summarize(self, function: Function, index: int) -> list[int] | Node | None:
        """Find which results alias an argument, or else the node through which it escapes."""
        if index >= len(function.arguments):
            return None
        aliases, escape = self.follow(function.arguments[index].outputs[0])
        return escape or [i for i, node in enumerate(function.results) if node.inputs[0] in aliases]
