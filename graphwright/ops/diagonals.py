"""Ops that lay values along a diagonal, or read one."""

from __future__ import annotations

import math

import numpy as np

from graphwright.ir import Array, Computed, Inferred, Op, Unsupported, shapes
from graphwright.ir.shapes import Shape, ShapeError, TensorType
from graphwright.ops import indices
from graphwright.ops.registry import derive, register


@register()
class Diag(Op):
    moves_data = True

    def infer(self, x: TensorType) -> Inferred:
        return None if x.shape is None else x.with_shape(x.shape * 2)

    def compute(self, x: Array) -> Computed:
        if not x.ndim:
            raise ShapeError("the input needs an axis")
        return np.diag(x.ravel()).reshape(x.shape * 2)


@register()
class DiagPart(Op):
    moves_data = True

    def _half(self, shape: Shape) -> Shape | None:
        return shapes.merge_shapes(shape[: len(shape) // 2], shape[len(shape) // 2 :])

    def infer(self, x: TensorType) -> Inferred:
        return None if x.shape is None else x.with_shape(self._half(x.shape))

    def compute(self, x: Array) -> Computed:
        half = shapes.all_ints(self._half(x.shape)) or ()
        return x.reshape((math.prod(half),) * 2).diagonal().reshape(half)


def _matrix_size(length: int, offset: int, rows: int, columns: int) -> tuple[int, int]:
    """-1 asks for the least size that holds the diagonal, and two of them for a square."""
    least = length + max(-offset, 0), length + max(offset, 0)
    if rows == columns == -1:
        return max(least), max(least)
    size = least[0] if rows == -1 else rows, least[1] if columns == -1 else columns
    if min(size[0] - least[0], size[1] - least[1]) != 0:
        raise ShapeError("the diagonal must end at the matrix's edge")
    return size


@register()
class MatrixDiagV3(Op):
    """Single diagonals only: bands are left alone."""

    moves_data = True

    def infer(self, x: TensorType, k: TensorType, *size_and_filler: TensorType) -> Inferred:
        if not x.shape or not k.ints or len(set(k.ints)) > 1:
            return None
        length, offset = x.shape[-1], k.ints[0]
        height, width = map(indices.only_int, size_and_filler[:2])
        size: Shape = (None, None)
        if isinstance(length, int) and height is not None and width is not None:
            size = _matrix_size(length, offset, height, width)
        elif offset == 0 and height == width == -1:
            size = (length, length)
        return x.with_shape(x.shape[:-1] + size)

    def compute(self, x: Array, k: Array, rows: Array, columns: Array, filler: Array) -> Computed:
        offsets = indices.vector(np.atleast_1d(k))
        if len(offsets) > 2 or len(set(offsets)) != 1:
            raise Unsupported("only single diagonals are laid out")
        length, offset = x.shape[-1], offsets[0]
        size = _matrix_size(length, offset, int(indices.scalar(rows)), int(indices.scalar(columns)))
        result = np.full(x.shape[:-1] + size, indices.scalar(filler))
        if x.size:
            steps = np.arange(length)
            result[..., steps + max(-offset, 0), steps + max(offset, 0)] = x
        return result


derive(Op, "MatrixDiag MatrixDiagV2", moves_data=True)
