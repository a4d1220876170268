"""Ops that put a border around a tensor, or blank a part of it."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from graphwright.ir import Array, Computed, Inferred, Op, Shape, ShapeError, TensorType, shapes
from graphwright.ops import indices
from graphwright.ops.registry import register


def padded_shape(shape: Shape, margins: Shape) -> Shape:
    """`margins` is flat: before and after the first axis, then the second, and so on."""
    if len(margins) != 2 * len(shape):
        raise ShapeError("each axis needs two margins")
    return tuple(map(shapes.total, zip(shape, margins[::2], margins[1::2], strict=True)))


def margin_pairs(paddings: Array, rank: int) -> list[tuple[int, int]]:
    if paddings.shape != (rank, 2) or (paddings < 0).any():
        raise ShapeError("each axis needs two margins, neither of them negative")
    return [(before, after) for before, after in paddings.tolist()]


def pad(x: Array, margins: list[tuple[int, int]], filler: Array) -> Array:
    axes = list(zip(x.shape, margins, strict=True))
    result = np.full([before + size + after for size, (before, after) in axes], filler)
    result[indices.box((before for before, _ in margins), x.shape)] = x
    return result


def _padded(x: TensorType, paddings: TensorType) -> TensorType:
    margins = indices.as_shape(paddings)
    if margins is None:
        return indices.unsized(x)
    return x.with_shape(padded_shape(x.dims(len(margins) // 2), margins))


@register("Pad", "PadV2")
class Pad(Op):
    moves_data: ClassVar = True

    def infer(self, x: TensorType, paddings: TensorType, *_: TensorType) -> Inferred:
        return _padded(x, paddings)

    def compute(self, x: Array, paddings: Array, filler: Array | None = None) -> Computed:
        indices.require_rank_at_most(x.ndim, 6)
        filler = indices.zero_like(x) if filler is None else indices.scalar(filler)
        return pad(x, margin_pairs(paddings, x.ndim), filler)


@register()
class MirrorPad(Op):
    moves_data: ClassVar = True
    mode: str

    def infer(self, x: TensorType, paddings: TensorType) -> Inferred:
        return _padded(x, paddings)

    def compute(self, x: Array, paddings: Array) -> Computed:
        indices.require_rank_at_most(x.ndim, 5)
        if self.mode not in ("REFLECT", "SYMMETRIC"):
            raise ShapeError(f"{self.mode!r} is not a mode")
        skips_edge = self.mode == "REFLECT"
        margins = margin_pairs(paddings, x.ndim)
        if any(max(pair) > size - skips_edge for size, pair in zip(x.shape, margins, strict=True)):
            raise ShapeError("a margin is wider than what it mirrors")
        return np.pad(x, margins, "reflect" if skips_edge else "symmetric") if margins else x


@register()
class MatrixBandPart(Op):
    moves_data: ClassVar = True

    def infer(self, x: TensorType, lower: TensorType, upper: TensorType) -> Inferred:
        return x.with_shape(x.shape)

    def compute(self, x: Array, lower: Array, upper: Array) -> Computed:
        rows, columns = x.shape[-2:]
        below, above = int(indices.scalar(lower)), int(indices.scalar(upper))
        if below > rows or above > columns:
            raise ShapeError("the band is wider than the matrix")
        if not x.size:
            return x
        band = np.tri(rows, columns, columns if above < 0 else above, dtype=bool)
        if below >= 0:
            band &= ~np.tri(rows, columns, -below - 1, dtype=bool)
        return np.where(band, x, indices.zero_like(x))
