"""Ops that permute: reversals, rotations, moves of spatial blocks, and changes of data format."""

from __future__ import annotations

import abc
import itertools
import math
from typing import Any

import numpy as np

from graphwright.ir import Array, Computed, Inferred, Unsupported, shapes
from graphwright.ir.shapes import Dim, Shape, ShapeError, TensorType
from graphwright.ir.traits import CLEAR, Ports
from graphwright.ops import indices, padding
from graphwright.ops.families import DataMovement, Formatted, KeepsShape
from graphwright.ops.registry import derive, register
from graphwright.ops.strict import decline


class _Reordering(KeepsShape):
    moves_data = True


@register()
class ReverseV2(_Reordering):
    precision = CLEAR
    ports = Ports(axes=1)

    def compute(self, x: Array, axes: Array) -> Computed:
        indices.require_rank_at_most(x.ndim, 8)
        listed = indices.vector(axes)
        return np.flip(x, listed) if listed else x


derive(_Reordering, "Reverse", precision=CLEAR)


@register()
class ReverseSequence(_Reordering):
    precision = CLEAR
    seq_dim: int
    batch_dim: int

    def compute(self, x: Array, lengths: Array) -> Computed:
        indices.require_rank_at_most(x.ndim, 5)
        axes = self.batch_dim, self.seq_dim
        if min(axes) < 0 or lengths.shape != (x.shape[self.batch_dim],):
            raise ShapeError("the axes must not be negative, and each sequence needs a length")
        sequences = np.moveaxis(x, axes, (0, 1))
        indices.require_within(lengths, sequences.shape[1] + 1)
        if not x.size:
            return x
        steps, ends = np.arange(sequences.shape[1]), lengths[:, None]
        sources = np.where(steps < ends, ends - 1 - steps, steps)
        return np.moveaxis(sequences[np.arange(len(lengths))[:, None], sources], (0, 1), axes)


@register()
class Roll(_Reordering):
    def compute(self, x: Array, shifts: Array, axes: Array) -> Computed:
        if not x.ndim or shifts.shape != axes.shape:
            raise ShapeError("the input needs an axis, and each listed axis a shift")
        amounts = indices.vector(np.atleast_1d(shifts))
        if sum(map(abs, amounts)) >= 2**30:
            decline("TensorFlow sums the shifts in 32 bits")
        return np.roll(x, amounts, indices.vector(np.atleast_1d(axes))) if amounts else x


def _blocks(block_shape: Array, rank: int) -> tuple[int, ...]:
    blocks = indices.sizes(block_shape)
    if 0 in blocks or len(blocks) >= rank:
        raise ShapeError("each block size must be positive and have a spatial axis")
    indices.require_rank_at_most(len(blocks), 4)
    return blocks


@register()
class SpaceToBatchND(DataMovement):
    def infer(self, x: TensorType, block_shape: TensorType, paddings: TensorType) -> Inferred:
        blocks, pads = block_shape.ints, indices.as_shape(paddings)
        if not x.shape or blocks is None or pads is None:
            return indices.unsized(x)
        padded = padding.padded_shape(x.shape[1 : 1 + len(blocks)], pads)
        batch = shapes.product((x.shape[0], *blocks))
        grid = map(shapes.quotient, padded, blocks)
        return x.with_shape((batch, *grid, *x.shape[1 + len(blocks) :]))

    def compute(self, x: Array, block_shape: Array, paddings: Array) -> Computed:
        blocks = _blocks(block_shape, x.ndim)
        n, rest = len(blocks), x.shape[1 + len(blocks) :]
        pads = [(0, 0), *padding.padding_pairs(paddings, n), *[(0, 0)] * len(rest)]
        padded = padding.pad(x, pads, indices.zero_like(x))
        if any(size % block for size, block in zip(padded.shape[1:], blocks, strict=False)):
            raise ShapeError("the blocks must divide the padded sizes")
        grid = tuple(size // block for size, block in zip(padded.shape[1:], blocks, strict=False))
        split = padded.reshape((len(x), *itertools.chain(*zip(grid, blocks, strict=True)), *rest))
        moved = np.moveaxis(split, range(2, 2 * n + 1, 2), range(n))
        return moved.reshape((len(x) * math.prod(blocks), *grid, *rest))


def _cropped(size: Dim, before: Dim, after: Dim) -> Dim:
    cut = shapes.total((before, after))
    if isinstance(size, int) and isinstance(cut, int):
        return indices.as_size(size - cut)
    return size if cut == 0 else None


@register()
class BatchToSpaceND(DataMovement):
    def _shape(self, shape: Shape, blocks: tuple[int, ...], crops: Shape) -> Shape:
        if len(blocks) >= len(shape) or len(crops) != 2 * len(blocks):
            raise ShapeError("each block size needs a spatial axis and two crops")
        whole = map(shapes.product, zip(shape[1:], blocks, strict=False))
        spatial = map(_cropped, whole, crops[::2], crops[1::2])
        return (shapes.quotient(shape[0], math.prod(blocks)), *spatial, *shape[1 + len(blocks) :])

    def infer(self, x: TensorType, block_shape: TensorType, crops: TensorType) -> Inferred:
        blocks, pads = block_shape.ints, indices.as_shape(crops)
        if x.shape is None or blocks is None or pads is None:
            return indices.unsized(x)
        return x.with_shape(self._shape(x.shape, blocks, pads))

    def compute(self, x: Array, block_shape: Array, crops: Array) -> Any:
        blocks = _blocks(block_shape, x.ndim)
        n, pads = len(blocks), padding.padding_pairs(crops, len(blocks))
        shape = shapes.all_ints(self._shape(x.shape, blocks, sum(pads, ())))
        if shape is None:
            raise ShapeError("the blocks must divide the batch")
        split = x.reshape((*blocks, shape[0], *x.shape[1:]))
        moved = np.moveaxis(split, range(n), range(2, 2 * n + 1, 2))
        spatial = [size * block for size, block in zip(x.shape[1:], blocks, strict=False)]
        whole = moved.reshape((shape[0], *spatial, *shape[1 + n :]))
        return indices.box_of(whole, (0, *(before for before, _ in pads)), shape[: 1 + n])


class _DepthBlocks(Formatted, DataMovement, abc.ABC):
    """Trades square blocks of pixels against channels."""

    ports = Ports()
    has_onednn_kernel = False
    block_size: int
    data_format: str

    @abc.abstractmethod
    def sizes(self, height: Dim, width: Dim, channels: Dim) -> Shape:
        """Compute the result's height, width and channels."""

    def infer(self, x: TensorType) -> Inferred:
        if self.data_format == "NHWC":
            batch, *image = x.dims(4)
            return x.with_shape((batch, *self.sizes(*image)))
        if self.data_format == "NCHW":
            batch, channels, height, width = x.dims(4)
            height, width, channels = self.sizes(height, width, channels)
            return x.with_shape((batch, channels, height, width))
        return None

    @abc.abstractmethod
    def split(self, image: tuple[int, ...], result: tuple[int, ...]) -> tuple[int, ...]:
        """Give the input six axes, of which the third and the fourth trade places."""

    def compute(self, x: Array) -> Computed:
        if self.data_format != "NHWC":
            decline("TensorFlow's CPU kernel takes NHWC only")
        channels = self.data_format.index("C")
        x = np.moveaxis(x, channels, -1)
        image = shapes.all_ints(self.sizes(*x.shape[1:])) if x.ndim == 4 else None
        if image is None or self.block_size < 2:
            raise ShapeError("the input must be a batch of images that the blocks divide")
        y = x.reshape(self.split(x.shape, image)).swapaxes(2, 3).reshape(x.shape[0], *image)
        return np.moveaxis(y, -1, channels)


@register()
class SpaceToDepth(_DepthBlocks):
    def sizes(self, height: Dim, width: Dim, channels: Dim) -> Shape:
        block = self.block_size
        depth = shapes.product((channels, block, block))
        return shapes.quotient(height, block), shapes.quotient(width, block), depth

    def split(self, image: tuple[int, ...], result: tuple[int, ...]) -> tuple[int, ...]:
        return image[0], result[0], self.block_size, result[1], self.block_size, image[3]


@register()
class DepthToSpace(_DepthBlocks):
    def sizes(self, height: Dim, width: Dim, channels: Dim) -> Shape:
        block = self.block_size
        depth = shapes.quotient(channels, block * block)
        return shapes.product((height, block)), shapes.product((width, block)), depth

    def split(self, image: tuple[int, ...], result: tuple[int, ...]) -> tuple[int, ...]:
        return *image[:3], self.block_size, self.block_size, result[2]


class _Translation(KeepsShape):
    src_format: str
    dst_format: str

    def _formats(self) -> tuple[str, str]:
        source, target = self.src_format, self.dst_format
        if sorted(source) != sorted(target) or "".join(sorted(source)) not in ("CHNW", "CDHNW"):
            raise Unsupported(f"cannot translate {source!r} to {target!r}")
        return source, target


@register()
class DataFormatDimMap(_Translation):
    def compute(self, x: Array) -> Computed:
        source, target = self._formats()
        indices.require_within(x + len(source), 2 * len(source))
        return np.asarray(np.array([target.index(axis) for axis in source], x.dtype)[x])


@register()
class DataFormatVecPermute(_Translation):
    moves_data = True

    def compute(self, x: Array) -> Computed:
        source, target = self._formats()
        if x.shape[:1] == (len(source) - 2,):
            source, target = (axes.replace("N", "").replace("C", "") for axes in (source, target))
        if x.shape not in ((len(source),), (len(source), 2)):
            raise ShapeError("expected a value, or a pair, for each axis or each spatial axis")
        return x.take([source.index(axis) for axis in target], 0)
