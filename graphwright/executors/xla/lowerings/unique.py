"""Unique, as optimizers use it to sum a sparse gradient's repeated rows.

The size of its result depends on the data, which XLA cannot compile. But if all that follows only
updates variables, the result can be padded with rows that update nothing.
"""

from __future__ import annotations

from collections.abc import Container

import jax.numpy as jnp

from graphwright.executors.xla import callbacks
from graphwright.executors.xla.arrays import is_known
from graphwright.executors.xla.table import NO_ROW, Site, lowers
from graphwright.executors.xla.values import Operand
from graphwright.ir import Node, Op, Value
from graphwright.ops.collectives import Communication
from graphwright.ops.families import ADD, SUB
from graphwright.ops.state import SparseOptimizerUpdate, VariableScatter


@lowers("Unique")
def _unique(at: Site, x: Operand) -> list[Operand]:
    if is_known(x) or not _only_updates(at.node, at.trace.context.fetched):
        return callbacks.on_host(at, [x])
    rows, places = jnp.unique(x, return_inverse=True, size=x.size, fill_value=NO_ROW)
    return [rows, places.astype(at.dtype(1))]


def _only_updates(unique: Node, fetched: Container[Value]) -> bool:
    rows, places = unique.outputs
    parts = [places]  # A replica sums its own part of the gradient.
    parts += (user.outputs[0] for user in places.users if user.op.name == "Slice")
    padded = [rows]
    for value in padded:
        if value in fetched or not value.users:
            return False
        for user in value.users:
            if _ignores_padding(user.op):
                continue
            is_sum = user.op.name == "UnsortedSegmentSum"
            is_sum = is_sum and user.inputs[1] in parts and user.inputs[2] is value
            if not (is_sum or _passes_padding_on(user, value, rows)):
                return False
            padded += [output for output in user.outputs if output not in padded]
    readers = (user for part in parts for user in part.users if user.op.name != "Shape")
    are_sums = (user.outputs[0] in (*parts, *padded) for user in readers)
    return rows.dtype.kind == "int" and not any(x in fetched for x in parts) and all(are_sums)


def _ignores_padding(op: Op) -> bool:
    if isinstance(op, VariableScatter):
        return not op.is_nd and op.combiner in (ADD, SUB)
    return isinstance(op, SparseOptimizerUpdate)


def _passes_padding_on(user: Node, value: Value, rows: Value) -> bool:
    """Whether `user` keeps the padding harmless in the rows, their sums, or their count."""
    name = user.op.name
    if value is rows:
        return name == "Shape"
    if value.dtype.is_float:
        is_linear = name in ("Mul", "Neg", "Square", "Reshape", "Slice", "Shape", "Size")
        return is_linear or isinstance(user.op, Communication)
    is_bound = name in ("Reshape", "Slice") or isinstance(user.op, Communication)
    return user.inputs[0] is not value if is_bound else name in ("StridedSlice", "Mul", "FloorDiv")
