"""Ragged tensors. Only the op that pads them can have a result of a fixed size."""

from __future__ import annotations

from graphwright.executors.xla import callbacks
from graphwright.executors.xla.arrays import as_traced, has_xla_type, is_known, known
from graphwright.executors.xla.table import Site, lowers
from graphwright.executors.xla.values import Operand
from graphwright.ops.ragged import BAD_ROWS


@lowers("RaggedTensorToTensor")
def _padded(at: Site, shape: Operand, values: Operand, filler: Operand, *rows: Operand) -> Operand:
    """The rows may be computed if they are splits, and the shape says how long they may be."""
    is_bounded = is_known(shape) and shape.ndim and (known(shape)[1 : len(rows) + 1] >= 0).all()
    is_bounded = is_bounded and set(at["row_partition_types"]) == {"ROW_SPLITS"}
    if not has_xla_type(at["T"]) or not (is_bounded or all(map(is_known, (shape, *rows)))):
        return callbacks.on_host(at, [shape, values, filler, *rows])
    partitions = [known(x) if is_known(x) else x for x in rows]
    at.require(at.op.is_partitioned(values, *partitions), BAD_ROWS)
    return at.op.padded(known(shape), as_traced(values), as_traced(filler), *partitions)
