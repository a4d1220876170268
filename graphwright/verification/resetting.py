"""Lets a session go back to its first variables, which is far quicker than opening another."""

from __future__ import annotations

from typing import NamedTuple

from graphwright.executors.program import Program
from graphwright.formats import restoring
from graphwright.ir import Module, ShapeAttr
from graphwright.ops import OpTable
from graphwright.ops.state import Variable

_SCOPE = "graphwright_reset"


class Resettable(NamedTuple):
    """A program with an added node that assigns fed values to all its variables."""

    program: Program
    target: str
    feeds: dict[str, str]
    """From the name of each variable to that of the placeholder for its value."""


def resettable(program: Program) -> Resettable:
    """Copy the program, and add the nodes that reset it."""
    feeds, targets = {}, []

    def add_assignments(module: Module, ops: OpTable) -> None:
        graph, assignments = module.main, []
        for node in [node for node in graph.nodes.values() if isinstance(node.op, Variable)]:
            attrs = {"dtype": node.op.attr("dtype"), "shape": ShapeAttr(None)}
            value = graph.add(f"{_SCOPE}/{node.name}", ops.get("Placeholder", attrs))
            assign = restoring.setter(node, [node.op.attr("dtype")], ops)
            assign = ops.with_attrs(assign, {**assign.attrs, "validate_shape": False})
            operands = [*node.outputs, *value.outputs]
            assignments.append(graph.add(f"{value.name}/assign", assign, operands, (), node.device))
            feeds[node.name] = value.name
        targets.append(graph.add(_SCOPE, ops.get("NoOp", {}), (), assignments).name)

    return Resettable(program.edited(add_assignments), targets[0], feeds)
