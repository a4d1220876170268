"""Chooses the nodes that work in 16 bits, as a minimum cut.

Each float32 value is a hyperedge over its producer and its readers, and costs one cast unless
they all agree. Ties go to the smaller tensor, and then to float32.
"""

from __future__ import annotations

from collections.abc import Iterator

from graphwright.analysis import cuts, tied_edges
from graphwright.analysis.cuts import SINK, SOURCE, Net
from graphwright.ir import Node, Op, Role, Value, dtypes
from graphwright.ir.sizes import nbytes
from graphwright.ops.families import Measurement
from graphwright.passes.precision import retyping
from graphwright.passes.precision.eligibility import Eligibility
from graphwright.rewrite import constant

_NARROW, _WIDE = SOURCE, SINK
_CAST = 2**80
"""The weight of one cast, beside which its bytes only settle ties."""


def choose(eligible: Eligibility) -> dict[Node, Op]:
    """Map each node that is to work in 16 bits to its new op."""
    if not eligible.required:
        return {}
    narrow_ops = eligible.required | eligible.optional
    vertices = _vertices(eligible)
    touched = dict.fromkeys(v for node in vertices for v in (*node.inputs, *node.outputs))
    floats = (value for value in touched if value.dtype is dtypes.FLOAT32)
    nets = [net for value in floats for net in _nets(value, vertices, narrow_ops)]
    for node, vertex in vertices.items():
        if retyping.is_no_op_cast(narrow_ops[node]):
            nets.append(Net({vertex, _NARROW}, _CAST))
    side = cuts.source_side(len(narrow_ops) + 2, nets)
    return {node: narrow_ops[node] for node in eligible.order if vertices.get(node) in side}


def _vertices(eligible: Eligibility) -> dict[Node, int]:
    vertices = dict.fromkeys(eligible.required, _NARROW)
    for number, first in enumerate(eligible.optional, 2):
        if first not in vertices:
            group = tied_edges.group_of(first)
            is_free = all(node in eligible.optional for node in group)
            members = (node for node in group if node in eligible.optional)
            vertices.update(dict.fromkeys(members, number if is_free else _WIDE))
    return vertices


def _nets(value: Value, vertices: dict[Node, int], narrow_ops: dict[Node, Op]) -> Iterator[Net]:
    producer = value.node
    start = _WIDE
    if producer in vertices and narrow_ops[producer].output_dtypes[value.index] is not value.dtype:
        start = vertices[producer]
    tensor = constant(value)
    if tensor is not None and retyping.is_worth_copying(tensor):
        return
    ends = [] if tensor is not None and not producer.role else [start]
    if producer.role & Role.KEPT:
        ends.append(_WIDE)
    for user in value.users:
        if user not in vertices:
            ends.append(_WIDE)
            continue
        for operand, wanted in zip(user.inputs, narrow_ops[user].input_dtypes, strict=True):
            if operand is value:
                ends.append(_WIDE if wanted is value.dtype else vertices[user])
        if isinstance(user.op, Measurement):  # It need not wait for a cast.
            yield Net({start, vertices[user]}, 1)
    yield Net(dict.fromkeys(ends), _CAST + nbytes(value.type))
