"""Histograms of integers, over a whole tensor or for each of its rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphwright.ir import Array, Computed, Inferred, TensorType
from graphwright.ops import indices
from graphwright.ops.families import Indexing
from graphwright.ops.numeric import namespace
from graphwright.ops.ragged import require_splits, rows_of
from graphwright.ops.registry import register

NEGATIVE = "a value to count is negative"


class Counting(Indexing):
    """An op that counts the values of a dense, a sparse or a ragged tensor."""

    def grouped(self, *encoding: Array) -> tuple[Array, Array, tuple[int, ...]]:
        """Give the values, the row of each, and the shape of the batch of histograms."""
        xp = namespace(*encoding)
        match encoding:
            case (x,) if x.ndim == 2 and self.name != "Bincount":
                return x, xp.broadcast_to(xp.arange(x.shape[0])[:, None], x.shape), x.shape[:1]
            case (splits, x):
                require_splits(splits, len(x))
                return x, rows_of(splits), (len(splits) - 1,)
            case (where, x, shape) if len(shape) > 1:
                return x, where[:, 0], (int(shape[0]),)
        x = encoding[len(encoding) > 1]
        return x, xp.zeros(x.shape, np.int32), ()

    def amounts(self, x: Array, weights: Array) -> Any:
        """Give what each value adds to its bin."""
        is_weighted = 0 not in weights.shape and not self.attr("binary_output")
        return (
            weights.reshape(x.shape) if is_weighted else namespace(x).ones(x.shape, weights.dtype)
        )


def _require_natural(x: Array) -> None:
    if x.min(initial=0) < 0:
        raise ValueError(NEGATIVE)


@register("Bincount", "DenseBincount", "SparseBincount", "RaggedBincount")
class Bincount(Counting):
    def infer(self, *operands: TensorType) -> Inferred:
        (x, *_, size, weights), is_dense = operands, self.name == "DenseBincount"
        if not is_dense or x.shape is None:
            return None
        return weights.with_shape((*x.shape[:-1], indices.as_size(indices.only_int(size))))

    def run(self, *operands: Array) -> Computed:
        *encoding, size, weights = operands
        x, rows, batch = self.grouped(*encoding)
        _require_natural(x)
        counts, kept = np.zeros((*(batch or (1,)), int(size)), weights.dtype), x < size
        np.add.at(counts, (rows[kept], x[kept]), self.amounts(x, weights)[kept])
        return (counts > 0 if self.attr("binary_output") else counts).reshape(*batch, int(size))


@register("DenseCountSparseOutput", "SparseCountSparseOutput", "RaggedCountSparseOutput")
class SparseCount(Counting):
    """Gives the bins that are not empty, as a sparse tensor."""

    has_dynamic_size = True

    def run(self, *operands: Array) -> Computed:
        *encoding, weights = operands
        (x, rows, batch), most = self.grouped(*encoding), self.attr("maxlength")
        _require_natural(x)
        kept = (x < most) | (most < 0)
        where, bins = np.unique(np.stack([rows[kept], x[kept]], 1), axis=0, return_inverse=True)
        counts = np.zeros(len(where), weights.dtype)
        np.add.at(counts, bins.ravel(), self.amounts(x, weights)[kept])
        size = most if most >= 0 else max(x.max(initial=0) + 1, self.attr("minlength"))
        values = counts > 0 if self.attr("binary_output") else counts
        return [where[:, 1 - len(batch) :], values, np.array([*batch, size])]
