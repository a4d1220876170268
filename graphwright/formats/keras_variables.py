"""Mends the saver that `tf.saved_model.save` writes for a Keras 3 model.

Keras hands the saver a copy of each variable, while the signatures read the original, which
nothing restores. Python's loader goes by the object graph and does not notice. A session does.
"""

from __future__ import annotations

import re

from graphwright.formats.model import Part
from graphwright.formats.references import node_name
from graphwright.protos.graph_pb2 import GraphDef, NodeDef

_INITIAL_VALUE = "/Initializer/ReadVariableOp"
_PARTS = "", _INITIAL_VALUE, "/Assign", "/IsInitialized/VarIsInitializedOp", "/Read/ReadVariableOp"
"""The endings of the nodes that a `tf.Variable` consists of."""


def mended(part: Part) -> Part:
    """Returns the part with a saver of the original variables, and without their copies."""
    header = part.header
    is_suspect = header.HasField("object_graph_def") and header.HasField("saver_def")
    if not is_suspect or not re.search(_INITIAL_VALUE.encode(), part.graph_bytes):
        return part
    graph = GraphDef.FromString(bytes(part.graph_bytes))
    nodes = {node.name: node for node in graph.node}
    names = header.saver_def.save_tensor_name, header.saver_def.restore_op_name
    calls = [nodes[name] for name in map(node_name, names) if name in nodes]
    originals = _originals(nodes, calls)
    if not originals:
        return part
    for call in calls:
        call.input[:] = [originals.get(name, name) for name in call.input]
    gone = {copy + ending for copy in originals for ending in _PARTS}
    for index in reversed([i for i, node in enumerate(graph.node) if node.name in gone]):
        del graph.node[index]
    return Part([graph.SerializeToString(deterministic=True)], header)


def _originals(nodes: dict[str, NodeDef], calls: list[NodeDef]) -> dict[str, str]:
    """Maps each copy that only the saver's calls use to its original, if they leave that out."""
    saved = {name for call in calls for name in call.input}
    handles = {name for name, node in nodes.items() if node.op == "VarHandleOp"}
    unsaved = handles - saved
    originals = {
        copy: read.input[0]
        for copy in saved & handles
        if (read := nodes.get(copy + _INITIAL_VALUE)) and read.input
        if read.input[0] in unsaved
    }
    owners = {copy + ending: copy for copy in originals for ending in _PARTS}
    savers = {call.name for call in calls}
    for name in nodes.keys() - savers:
        for owner in (owners.get(node_name(each)) for each in nodes[name].input):
            if owner and owner != owners.get(name):
                originals.pop(owner, None)
    return originals
