"""Chooses the nodes that work in 16 bits, as a minimum cut.

Each float32 value is a net over the nodes that make and read it, and costs one cast unless they
all agree. Ties go to the smaller tensor, and then to float32.
"""

from __future__ import annotations

from collections.abc import Iterator

from graphwright.analysis import bonds, cuts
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
    if not eligible.required:
        return {}
    forms = eligible.required | eligible.optional
    vertices = _vertices(eligible)
    touched = dict.fromkeys(v for node in vertices for v in (*node.inputs, *node.outputs))
    floats = (value for value in touched if value.dtype is dtypes.FLOAT32)
    nets = [net for value in floats for net in _nets(value, vertices, forms)]
    for node, vertex in vertices.items():
        if retyping.is_idle_cast(forms[node]):
            nets.append(Net({vertex, _NARROW}, _CAST))
    side = cuts.source_side(len(forms) + 2, nets)
    return {node: forms[node] for node in eligible.order if vertices.get(node) in side}


def _vertices(eligible: Eligibility) -> dict[Node, int]:
    vertices = dict.fromkeys(eligible.required, _NARROW)
    for number, first in enumerate(eligible.optional, 2):
        if first not in vertices:
            group = bonds.group_of(first)
            is_free = all(node in eligible.optional for node in group)
            members = (node for node in group if node in eligible.optional)
            vertices.update(dict.fromkeys(members, number if is_free else _WIDE))
    return vertices


def _nets(value: Value, vertices: dict[Node, int], forms: dict[Node, Op]) -> Iterator[Net]:
    maker = value.node
    is_narrowed = maker in vertices and forms[maker].output_dtypes[value.index] is not value.dtype
    start = vertices[maker] if is_narrowed else _WIDE
    tensor = constant(value)
    if tensor is not None and retyping.is_worth_copying(tensor):
        return
    ends = [] if tensor is not None and not maker.role else [start]
    if maker.role & Role.KEPT:
        ends.append(_WIDE)
    for user in value.users:
        if user not in vertices:
            ends.append(_WIDE)
            continue
        pairs = zip(user.inputs, forms[user].input_dtypes, strict=True)
        ends += [
            _WIDE if wanted is value.dtype else vertices[user] for v, wanted in pairs if v is value
        ]
        if isinstance(user.op, Measurement):  # It need not wait for a cast.
            yield Net({start, vertices[user]}, 1)
    yield Net(dict.fromkeys(ends), _CAST + nbytes(value.type))
