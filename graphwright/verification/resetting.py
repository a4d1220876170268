"""Lets a session go back to its first variables, which is far quicker than opening another."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from graphwright.executors.program import Program
from graphwright.formats import graph_def
from graphwright.formats.model import Part
from graphwright.ir import ShapeAttr
from graphwright.ops import OpTable
from graphwright.ops.state import Variable


class Resettable(NamedTuple):
    """A program with an added node that assigns fed values to all its variables."""

    program: Program
    target: str
    feeds: dict[str, str]
    """From the name of each variable to that of the placeholder for its value."""


def resettable(program: Program) -> Resettable:
    """A copy of the program, with the nodes that reset it."""
    ops = OpTable()
    module = graph_def.read(program.part.graph_bytes, ops)
    graph, feeds, assignments = module.main, {}, []
    for node in [node for node in graph.nodes.values() if isinstance(node.op, Variable)]:
        dtype, name = node.op.attr("dtype"), f"graphwright_reset/{node.name}"
        value = graph.add(name, ops.get("Placeholder", {"dtype": dtype, "shape": ShapeAttr(None)}))
        if node.op.name == "VarHandleOp":
            assign = ops.get("AssignVariableOp", {"dtype": dtype})
        else:
            assign = ops.get("Assign", {"T": dtype, "validate_shape": False})
        operands = [*node.outputs, *value.outputs]
        assignments.append(graph.add(f"{name}/assign", assign, operands, (), node.device))
        feeds[node.name] = value.name
    target = graph.add("graphwright_reset", ops.get("NoOp", {}), (), assignments)
    part = Part(graph_def.write(module), program.part.header)
    return Resettable(dataclasses.replace(program, part=part, ops=OpTable()), target.name, feeds)
