"""Unique, as optimizers use it to sum a sparse gradient's repeated rows.

The size of its result depends on the data, which XLA cannot compile. But if all that follows only
updates variables, the result can be padded with rows that update nothing.
"""

from __future__ import annotations

from collections.abc import Container

import jax.numpy as jnp

from graphwright.executors.xla import callbacks
from graphwright.executors.xla.table import NO_ROW, Site, lowers
from graphwright.executors.xla.values import Operand, is_known
from graphwright.ir import Node, Value

_SCATTERS = [f"{kind}Scatter{how}" for kind in ("", "Resource") for how in ("Add", "Sub")]


@lowers("Unique")
def unique(at: Site, x: Operand) -> list[Operand]:
    if is_known(x) or not _only_updates(at.node, at.trace.context.fetched):
        return callbacks.on_host(at, [x])
    rows, places = jnp.unique(x, return_inverse=True, size=x.size, fill_value=NO_ROW)
    return [rows, places.astype(at.dtype(1))]


def _only_updates(unique: Node, fetched: Container[Value]) -> bool:
    rows, places = unique.outputs
    padded = [rows]
    for value in padded:
        if value in fetched or not value.users:
            return False
        for user in value.users:
            name = user.op.name
            if "SparseApply" in name or name in _SCATTERS:
                continue
            is_count = name in ("Shape", "StridedSlice") and value.dtype.is_integer
            is_scaling = name in ("Mul", "Neg", "Square") and value.dtype.is_float
            is_sum = name == "UnsortedSegmentSum" and user.inputs[1:] == [places, value]
            if not (is_scaling or is_sum or (is_count and (name == "Shape") == (value is rows))):
                return False
            padded += [output for output in user.outputs if output not in padded]
    sums = (
        user.op.name == "UnsortedSegmentSum" and user.outputs[0] in padded for user in places.users
    )
    return rows.dtype.kind == "int" and places not in fetched and all(sums)
