"""Ops that put a border around a tensor, or blank a part of it."""

from __future__ import annotations

import numpy as np

from graphwright.ir import Array, Computed, Inferred, Op, Shape, ShapeError, TensorType, shapes
from graphwright.ir.traits import Ports
from graphwright.ops import indices
from graphwright.ops.families import DataMovement, KeepsShape
from graphwright.ops.images import summed_rows
from graphwright.ops.numeric import namespace
from graphwright.ops.registry import register


def padded_shape(shape: Shape, pads: Shape) -> Shape:
    """Pad a shape. `pads` is flat: before and after the first axis, then the second, and so on."""
    if len(pads) != 2 * len(shape):
        raise ShapeError("each axis needs two paddings")
    return tuple(map(shapes.total, zip(shape, pads[::2], pads[1::2], strict=True)))


def padding_pairs(paddings: Array, rank: int) -> list[tuple[int, int]]:
    """Read a paddings operand as one pair for each axis."""
    if paddings.shape != (rank, 2) or (paddings < 0).any():
        raise ShapeError("each axis needs two paddings, neither of them negative")
    return [(before, after) for before, after in paddings.tolist()]


def pad(x: Array, pads: list[tuple[int, int]], filler: Array) -> Array:
    """Pad an array with a constant."""
    axes = list(zip(x.shape, pads, strict=True))
    result = np.full([before + size + after for size, (before, after) in axes], filler)
    indices.box_of(result, (before for before, _ in pads), x.shape)[...] = x
    return result


class Padding(DataMovement):
    """An op that adds elements before and after each axis."""

    ports = Ports((0,), (1,))

    def infer(self, x: TensorType, paddings: TensorType, *_: TensorType) -> Inferred:
        pads = indices.as_shape(paddings)
        if pads is None:
            return indices.unsized(x)
        return x.with_shape(padded_shape(x.dims(len(pads) // 2), pads))


@register("Pad", "PadV2")
class Pad(Padding):
    def compute(self, x: Array, paddings: Array, filler: Array | None = None) -> Computed:
        indices.require_rank_at_most(x.ndim, 6)
        filler = indices.zero_like(x) if filler is None else indices.scalar(filler)
        return pad(x, padding_pairs(paddings, x.ndim), filler)


@register()
class MirrorPad(Padding):
    mode: str

    def compute(self, x: Array, paddings: Array) -> Computed:
        indices.require_rank_at_most(x.ndim, 5)
        if self.mode not in ("REFLECT", "SYMMETRIC"):
            raise ShapeError(f"{self.mode!r} is not a mode")
        skips_edge = self.mode == "REFLECT"
        pads = padding_pairs(paddings, x.ndim)
        if any(max(pair) > size - skips_edge for size, pair in zip(x.shape, pads, strict=True)):
            raise ShapeError("a padding is wider than what it mirrors")
        return np.pad(x, pads, "reflect" if skips_edge else "symmetric") if pads else x


@register()
class MirrorPadGrad(Op):
    is_backward = True

    def infer(self, dy: TensorType, paddings: TensorType) -> Inferred:
        if (pads := paddings.ints) is None:
            return indices.unsized(dy)
        cut = padded_shape(dy.dims(len(pads) // 2), tuple(-pad for pad in pads))
        return dy.with_shape(tuple(map(indices.as_size, cut)))

    def run(self, dy: Array, paddings: Array) -> Computed:
        xp, mode = namespace(dy), self.attr("mode").lower()
        for axis, pads in enumerate(padding_pairs(paddings, dy.ndim)):
            if any(pads):
                sources = np.pad(np.arange(size := dy.shape[axis] - sum(pads)), pads, mode)
                dy = xp.moveaxis(summed_rows(xp.moveaxis(dy, axis, 0), sources, size), 0, axis)
        return dy


@register()
class MatrixBandPart(KeepsShape):
    moves_data = True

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
