"""Ops that lay values along a diagonal, or read one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from graphwright.ir import Array, Computed, Inferred, Op, shapes
from graphwright.ir.shapes import Shape, ShapeError, TensorType
from graphwright.ops import indices
from graphwright.ops.families import KeepsShape
from graphwright.ops.numeric import namespace
from graphwright.ops.registry import register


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


class _Band(NamedTuple):
    """The diagonals `low` to `high`. They are packed one to a row, the highest first."""

    low: int
    high: int

    @classmethod
    def of(cls, k: Sequence[int]) -> _Band:
        if len(k) not in (1, 2) or k[0] > k[-1]:
            raise ShapeError("k must be one offset, or two that ascend")
        return cls(k[0], k[-1])

    @property
    def stack(self) -> tuple[int, ...]:
        """The axis that counts the packed diagonals. A single one goes without."""
        return () if self.low == self.high else (self.high - self.low + 1,)

    def packed_shape(self, rows: int, columns: int) -> tuple[int, ...]:
        if not all(-rows < k < columns for k in self if k):
            raise ShapeError("a diagonal lies outside the matrix")
        return (*self.stack, min(rows + min(self.high, 0), columns - max(self.low, 0)))

    def matrix_size(self, length: int, rows: int, columns: int) -> tuple[int, int]:
        """-1 asks for the least size that holds the diagonals, and two of them for a square."""
        least = length - min(self.high, 0), length + max(self.low, 0)
        if rows == columns == -1:
            return max(least), max(least)
        size = least[0] if rows == -1 else rows, least[1] if columns == -1 else columns
        if min(size[0] - least[0], size[1] - least[1]) != 0:
            raise ShapeError("the diagonal must end at the matrix's edge")
        return size


def _band(k: Array | None) -> _Band:
    return _Band.of((0,) if k is None else indices.vector(np.atleast_1d(k)))


def _known_band(k: TensorType | None) -> _Band | None:
    return _Band(0, 0) if k is None else _Band.of(k.ints) if k.ints else None


def _flat(x: Any) -> Any:
    return x.reshape(*x.shape[:-2], math.prod(x.shape[-2:]))


class Banded(Op):
    """An op on the packed diagonals of matrices. Its kernel takes JAX's arrays too."""

    moves_data = True

    def places(self, xp: Any, band: _Band, rows: int, columns: int, longest: int) -> Any:
        """Give where each packed element lies in the flattened matrix, or -1 if it is padding."""
        above, below = (self.attr("align") or "LEFT_LEFT").split("_")
        d = xp.arange(band.high, band.low - 1, -1).reshape(*band.stack, 1)
        row, column = xp.maximum(-d, 0), xp.maximum(d, 0)
        length = xp.minimum(rows - row, columns - column)
        is_right = xp.where(d > 0, above == "RIGHT", below == "RIGHT")
        step = xp.arange(longest) - is_right * (longest - length)
        return xp.where((step >= 0) & (step < length), (row + step) * columns + column + step, -1)

    def unpacked(self, packed: Array, band: _Band, other: Any) -> Any:
        """Lay the diagonals over the matrices `other`."""
        if 0 in other.shape:
            return other
        xp, flat = namespace(packed, other), _flat(other)
        places = self.places(xp, band, other.shape[-2], other.shape[-1], packed.shape[-1])
        if xp is np:
            (flat := flat.copy())[..., places[places >= 0]] = packed[..., places >= 0]
        else:
            flat = flat.at[..., places].set(packed, mode="drop", wrap_negative_indices=False)
        return flat.reshape(other.shape)


@register("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3")
class MatrixDiag(Banded):
    def infer(self, x: TensorType, k: TensorType | None = None, *rest: TensorType) -> Inferred:
        if not x.shape or (band := _known_band(k)) is None:
            return None
        length, (height, width) = x.shape[-1], list(map(indices.only_int, rest[:2])) or (-1, -1)
        size: Shape = (None, None)
        if isinstance(length, int) and height is not None and width is not None:
            size = band.matrix_size(length, height, width)
        elif band.low <= 0 <= band.high and height == width == -1:
            size = (length, length)
        return x.with_shape(x.shape[: -1 - len(band.stack)] + size)

    def compute(self, x: Array, k: Array | None = None, *rest: Array) -> Any:
        band, filler = _band(k), indices.scalar(rest[2]) if rest else indices.zero_like(x)
        if band.stack and x.shape[-2:-1] != band.stack:
            raise ShapeError(f"expected {band.stack[0]} diagonals")
        stated = [int(indices.scalar(size)) for size in rest[:2]] or (-1, -1)
        size = band.matrix_size(x.shape[-1], *stated)
        shape = x.shape[: -1 - len(band.stack)] + size
        return self.unpacked(x, band, namespace(x, filler).broadcast_to(filler, shape))


@register("MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3")
class MatrixSetDiag(Banded, KeepsShape):
    def compute(self, x: Array, packed: Array, k: Array | None = None) -> Any:
        band, (*batch, rows, columns) = _band(k), x.shape
        if packed.shape != (*batch, *band.packed_shape(rows, columns)):
            raise ShapeError("the diagonals do not fit the matrices")
        return self.unpacked(packed, band, x)


@register("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3")
class MatrixDiagPart(Banded):
    def infer(self, x: TensorType, k: TensorType | None = None, *_: TensorType) -> Inferred:
        if x.shape is None or len(x.shape) < 2 or (band := _known_band(k)) is None:
            return None
        size = shapes.all_ints(x.shape[-2:])
        return x.with_shape(
            x.shape[:-2] + (band.packed_shape(*size) if size else (*band.stack, None))
        )

    def compute(self, x: Array, k: Array | None = None, filler: Array | None = None) -> Any:
        xp, band, (*batch, rows, columns) = namespace(x, filler), _band(k), x.shape
        indices.require_small(x.shape)
        places = self.places(xp, band, rows, columns, band.packed_shape(rows, columns)[-1])
        filler = indices.zero_like(x) if filler is None else indices.scalar(filler)
        if 0 in x.shape:
            return xp.broadcast_to(filler, (*batch, *places.shape))
        return xp.where(places >= 0, _flat(x).take(places, -1), filler)
