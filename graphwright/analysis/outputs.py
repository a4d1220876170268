"""Guesses what a graph without signatures is for."""

from __future__ import annotations

import re

from graphwright.analysis.traversal import closure
from graphwright.ir import Effect, Graph, Node
from graphwright.ops.sources import Placeholder
from graphwright.ops.traits import costs

_HOUSEKEEPING = re.compile(
    r"Assign|Apply|ResourceScatter|Summary|^Save|^Restore|^MergeV2Checkpoints|Initiali[sz]e"
    r"|^LookupTableImport|^MakeIterator|^Assert$|^NoOp$|^_Send$"
)
_HOUSEKEEPING_SCOPE = re.compile(r"(^|/)(gradients|gradient_tape|save|Initializer)(_\d+)?/")
_INPUT_PIPELINES = ("IteratorGetNext", "QueueDequeue", "_Arg", "_Recv")


def likely_outputs(graph: Graph) -> list[Node]:
    """The last results of the inputs, once training, saving and logging are set aside."""
    order, aside = graph.ordered(), set[Node]()
    if marked := [
        node.inputs[0].node for node in order if node.op.name == "_Retval" and node.inputs
    ]:
        return list(dict.fromkeys(marked))
    for node in order:
        sources = [value.node for value in node.inputs]
        # State that is updated and then returned is an output all the same.
        is_derived = sources and all(s in aside and "Assign" not in s.op.name for s in sources)
        if (
            is_derived
            or _HOUSEKEEPING.search(node.op.name)
            or _HOUSEKEEPING_SCOPE.search(node.name)
        ):
            aside.add(node)
    found = [
        node
        for node in order
        if node.inputs and node not in aside and node.op.effect is not Effect.SOURCE
        if aside.issuperset(node.readers()) and not _is_stray(node)
    ]
    for is_telling in _is_input, lambda node: costs.is_product(node.op):
        roots = (node for node in order if is_telling(node) and node not in aside)
        reached = set(closure(roots, lambda node: set(node.readers()) - aside))
        found = [node for node in found if node in reached] or found
    return found


def _is_input(node: Node) -> bool:
    return isinstance(node.op, Placeholder) or node.op.name.startswith(_INPUT_PIPELINES)


def _is_stray(node: Node) -> bool:
    """Building a graph leaves ends behind: shapes, pivots, and loop results of no interest."""
    source = node.inputs[0].node if node.op.name == "Identity" else node
    is_leftover = source.op.name == "Switch" or node.op.name in ("Exit", "Shape", "Size", "Rank")
    is_update = node.has_readers and all("Assign" in each.op.name for each in node.readers())
    return is_leftover or is_update or (bool(node.control_successors) and not node.has_readers)
