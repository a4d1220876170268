"""An event file that holds one graph, as TensorBoard reads it."""

from __future__ import annotations

import struct

import google_crc32c

from graphwright.formats import sorted_table, wire

FILE_NAME = "events.out.tfevents.0.graphwright"

_FILE_VERSION, _GRAPH_DEF = 3, 4


def of_graph(graph: wire.Chunks) -> bytes:
    opening = wire.delimited(_FILE_VERSION, b"brain.Event:2")
    return _record(opening) + _record(b"".join(wire.framed(_GRAPH_DEF, graph)))


def _record(event: bytes) -> bytes:
    return _with_checksum(struct.pack("<Q", len(event))) + _with_checksum(event)


def _with_checksum(data: bytes) -> bytes:
    return data + struct.pack("<I", sorted_table.masked(google_crc32c.value(data)))
