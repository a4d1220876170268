"""An event file that holds one graph, as TensorBoard reads it."""

from __future__ import annotations

from graphwright.formats import records, wire

FILE_NAME = "events.out.tfevents.0.graphwright"

_FILE_VERSION, _GRAPH_DEF = 3, 4


def of_graph(graph: wire.Chunks) -> bytes:
    """Encodes an event file for a GraphDef."""
    opening = wire.delimited(_FILE_VERSION, b"brain.Event:2")
    return records.encode([opening, b"".join(wire.framed(_GRAPH_DEF, graph))])
