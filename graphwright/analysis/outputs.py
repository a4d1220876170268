"""Infers the outputs of a graph that has no signatures."""

from __future__ import annotations

import re

from graphwright.analysis.traversal import closure
from graphwright.ir import Effect, Graph, Node
from graphwright.ops.control_flow import Exit, Recv, Send, Switch
from graphwright.ops.families import Contraction, Measurement
from graphwright.ops.runtime import NextElement, Restore, Save, SummaryOp, TableInitializer
from graphwright.ops.sources import Assertion, FunctionArgument, NoOp, Placeholder
from graphwright.ops.state import Assignment, SliceAssignment, VariableQuery, VariableUpdate

_SETTING_UP = VariableUpdate, VariableQuery, TableInitializer, Restore, NoOp
_OUTGOING = Save, SummaryOp, Send
_HOUSEKEEPING_SCOPE = re.compile(r"(^|/)(gradients|gradient_tape|save|Initializer)(_\d+)?/")
_INPUTS = Placeholder, NextElement, FunctionArgument, Recv


def likely_outputs(graph: Graph) -> list[Node]:
    """List the last results of the inputs, once training, saving and logging are set aside."""
    order, aside = graph.ordered(), set[Node]()
    if marked := [n.inputs[0].node for n in order if n.op.name == "_Retval" and n.inputs]:
        return list(dict.fromkeys(marked))
    for node in order:
        sources = [value.node for value in node.inputs]
        # State that is updated and then returned is an output all the same.
        is_derived = sources and all(s in aside and not _assigns(s) for s in sources)
        if is_derived or _is_housekeeping(node):
            aside.add(node)
    found = [
        node
        for node in order
        if node.inputs and node not in aside and node.op.effect is not Effect.SOURCE
        if aside.issuperset(node.readers()) and not _is_stray(node)
    ]
    for families in _INPUTS, (Contraction,):
        roots = (node for node in order if node.op.is_written_as(*families) and node not in aside)
        reached = set(closure(roots, lambda node: set(node.readers()) - aside))
        found = [node for node in found if node in reached] or found
    return found


def _assigns(node: Node) -> bool:
    return node.op.is_written_as(Assignment, SliceAssignment)


def _is_housekeeping(node: Node) -> bool:
    op = node.op
    is_assertion = isinstance(op, Assertion) and not node.outputs
    is_listed = op.is_written_as(*_SETTING_UP, *_OUTGOING) or op.name == "MakeIterator"
    return is_listed or is_assertion or bool(_HOUSEKEEPING_SCOPE.search(node.name))


def _is_stray(node: Node) -> bool:
    """Building a graph leaves unused nodes: shapes, pivots, and loop results of no interest."""
    source = node.inputs[0].node if node.op.name == "Identity" else node
    is_leftover = isinstance(source.op, Switch) or isinstance(node.op, Exit | Measurement)
    is_update = node.has_readers and all(map(_assigns, node.readers()))
    return is_leftover or is_update or (bool(node.control_successors) and not node.has_readers)
