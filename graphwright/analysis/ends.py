"""Guesses what a graph without signatures is for."""

from __future__ import annotations

import re

from graphwright.ir import Effect, Graph, Node
from graphwright.ops.sources import Placeholder

_HOUSEKEEPING = re.compile(
    r"Assign|Apply|ResourceScatter|Summary|^Save|^Restore|^MergeV2Checkpoints|Initiali[sz]e"
    r"|^LookupTableImport|^MakeIterator|^Assert$|^NoOp$|^_Send$"
)
_HOUSEKEEPING_SCOPE = re.compile(r"(^|/)(gradients|gradient_tape|save|Initializer)(_\d+)?/")
_INPUT_PIPELINES = ("IteratorGetNext", "QueueDequeue", "_Arg", "_Recv")


def likely_outputs(graph: Graph) -> list[Node]:
    """The last results of the inputs, once training, saving and logging are set aside."""
    aside, from_inputs = set[Node](), dict[Node, None]()
    for node in graph.ordered():
        sources = [value.node for value in node.inputs]
        # State that is updated and then returned is an output all the same.
        is_derived = sources and all(s in aside and "Assign" not in s.op.name for s in sources)
        if (
            is_derived
            or _HOUSEKEEPING.search(node.op.name)
            or _HOUSEKEEPING_SCOPE.search(node.name)
        ):
            aside.add(node)
        elif _is_input(node) or any(source in from_inputs for source in sources):
            from_inputs[node] = None
    candidates = from_inputs or [node for node in graph.ordered() if node not in aside]
    return [
        node
        for node in candidates
        if (node.inputs and node.op.effect is not Effect.SOURCE) or node.op.name == "_Retval"
        if aside.issuperset(node.readers()) and not _is_stray(node)
    ]


def _is_input(node: Node) -> bool:
    return isinstance(node.op, Placeholder) or node.op.name.startswith(_INPUT_PIPELINES)


def _is_stray(node: Node) -> bool:
    """Building a graph leaves ends behind: shapes, pivots, and loop results of no interest."""
    source = node.inputs[0].node if node.op.name == "Identity" else node
    is_leftover = source.op.name == "Switch" or node.op.name in ("Exit", "Shape", "Size", "Rank")
    return is_leftover or (bool(node.followers) and not node.has_readers)
