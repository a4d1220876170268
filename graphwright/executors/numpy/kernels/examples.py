"""Parses serialized tf.Example messages."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from graphwright.executors.numpy.kernels.table import kernel
from graphwright.formats import examples
from graphwright.ir import Array, Op
from graphwright.ops import encodings, sparse
from graphwright.ops.encodings import ExampleFeature


@kernel(*encodings.EXAMPLE_PARSERS)
def _parse(op: Op, *operands: Array) -> list[Array]:
    """One example alone, as a scalar, gives results without the axis of the batch."""
    if (serialized := operands[0]).ndim > 1:
        raise ValueError("the examples must be a scalar or a vector")
    parsed, outputs = list(map(examples.features, serialized.flat)), dict[int, Array]()
    wanted = encodings.example_features(op, operands.__getitem__)
    defaults = iter(operands[len(operands) - len(op.attr("dense_shapes")) :])
    for feature in wanted:
        rows = [examples.values(each, feature.key, feature.dtype) for each in parsed]
        if feature.kind == "dense":
            dense = _dense(feature, rows, next(defaults))
            outputs[feature.output] = dense if serialized.ndim else dense[0, ...]
            continue
        count = sum(other.kind == feature.kind for other in wanted)
        lists = [() if row is None else row for row in rows]
        where, outputs[feature.output], shape = sparse.from_rows(lists)
        if feature.kind == "ragged":
            outputs[feature.output + count] = np.cumsum([0, *map(len, lists)])
        else:
            outputs[feature.output - count] = where[:, 1 - serialized.ndim :]
            outputs[feature.output + count] = shape[1 - serialized.ndim :]
    return [outputs[port] for port in range(len(op.output_dtypes))]


def _dense(feature: ExampleFeature, rows: Sequence[Array | None], default: Array) -> Array:
    """If the first size is not known, the rows are padded with the default."""
    name = f"the feature {feature.key.decode(errors='replace')!r}"
    is_padded, known = None in feature.shape[:1], [n for n in feature.shape if n is not None]
    size = math.prod(known)
    for number, row in enumerate(rows):
        if row is None and not (is_padded or default.size):
            raise ValueError(f"example {number} lacks {name}, which has no default")
        if row is not None and (len(row) % size if is_padded else len(row) - size):
            raise ValueError(
                f"in example {number}, {name} has {len(row)} values for the shape {feature.shape}"
            )
    if is_padded:
        longest = max((len(row) for row in rows if row is not None), default=0)
        size, known = longest, [longest // size, *known]
    table = np.empty((len(rows), size), default.dtype)
    if default.size:
        table[...] = default.ravel()
    for own, row in zip(table, rows, strict=True):
        if row is not None:
            own[: len(row)] = row
    return table.reshape(len(rows), *known)
