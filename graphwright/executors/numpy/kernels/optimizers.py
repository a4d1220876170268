"""Applies the formulas of training updates to variables."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphwright.executors.numpy.kernels.table import kernel
from graphwright.executors.numpy.kernels.variables import updated
from graphwright.executors.numpy.state import VariableBuffer
from graphwright.ir import Array, Op, shapes
from graphwright.ops import indices, training


def _rounds(rows: Array) -> list[Any]:
    """Split the rows into sets without repeats, as TensorFlow applies each mention in order."""
    order = np.argsort(rows, kind="stable")
    ranks = np.empty(len(rows), np.intp)
    ranks[order] = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
    return [ranks == rank for rank in range(ranks.max(initial=-1) + 1)]


@kernel(*training.FORMULAS)
def apply(op: Op, *operands: Any) -> VariableBuffer | None:
    formula, named = training.FORMULAS[op.name], training.named_operands(op, operands)
    variables = {name: x for name, x in named.items() if type(x) is VariableBuffer}
    if (rows := named.pop("indices", None)) is None:
        named |= {name: variable.read() for name, variable in variables.items()}
        for name in variables:
            shapes.merge_shapes(named[name].shape, named["grad"].shape)
        for variable, value in zip(variables.values(), formula(op, **named), strict=True):
            variable.assign(np.asarray(value, named["var"].dtype))
    else:
        tables, gradient = {name: v.writable() for name, v in variables.items()}, named["grad"]
        indices.require_within(rows, len(tables["var"]))
        shapes.merge_shapes(gradient.shape, (*rows.shape, *tables["var"].shape[1:]))
        for chosen in _rounds(rows):
            named |= {name: table[rows[chosen]] for name, table in tables.items()}
            named["grad"] = gradient[chosen]
            for table, value in zip(tables.values(), formula(op, **named), strict=True):
                table[rows[chosen]] = value
    return updated(op, variables["var"])
