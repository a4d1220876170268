"""The structure verifier, which checks that TensorFlow would accept a graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from graphwright.analysis import collectives
from graphwright.ir import CycleError, Graph, Node, dtypes
from graphwright.ops import registry


def faults(graph: Graph) -> Iterator[str]:
    """Describe each fault of the graph. An unknown op is not one."""
    for name, node in graph.nodes.items():
        if node.name != name or not node.alive:
            yield f"node {name!r} is misnamed or deleted"
        for fault in (*_edge_faults(graph, node), *_signature_faults(node)):
            yield f"node {name!r} ({node.op.written_name}) {fault}"
    try:
        ordered = graph.ordered()
    except CycleError as error:
        yield f"there is a cycle: {error}"
    else:
        yield from collectives.faults(ordered)


def _edge_faults(graph: Graph, node: Node) -> Iterator[str]:
    for source in node.predecessors():
        if graph.nodes.get(source.name) is not source:
            yield f"depends on {source.name!r}, which is not in the graph"
    for value, count in Counter(node.inputs).items():
        outputs = value.node.outputs
        if value.users.get(node) != count or outputs[value.index : value.index + 1] != [value]:
            yield f"is not recorded as a reader of {value}"
    if any(node not in control.control_successors for control in node.controls):
        yield "is not recorded as following one of its control inputs"
    if any(not user.alive for user in (*node.readers(), *node.control_successors)):
        yield "is used by a deleted node"


def _signature_faults(node: Node) -> Iterator[str]:
    op = node.op
    if op.signature is None:
        if isinstance(op, registry.Misfit) and not op.is_valid:
            yield op.reason
        return
    expected = op.input_dtypes
    if len(expected) != len(node.inputs):
        yield f"has {len(node.inputs)} inputs, not {len(expected)}"
    for value, dtype in zip(node.inputs, expected, strict=False):
        if value.dtype not in (dtype.base, dtypes.UNKNOWN):
            yield f"reads {value} of type {value.dtype}, where it needs {dtype}"
    if fault := registry.disallowed_type(op):
        yield fault
