"""Resizing and cropping images, which are [batch, height, width, channels]."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphwright.ir import Array, Computed, Inferred, Op, ShapeError, TensorType
from graphwright.ir.traits import CLEAR, SMOOTH, THRESHOLD
from graphwright.ops import indices
from graphwright.ops.numeric import namespace
from graphwright.ops.registry import derive, register
from graphwright.ops.windows import stated_shape


class Resampling(Op):
    """A resize of images, or its gradient."""

    def scale(self, size: int, new_size: int) -> np.float32:
        """Give the distance between two new pixels, in old ones."""
        if min(size, new_size) < 1:
            raise ShapeError("an image must have a positive size")
        has_corners = bool(self.attr("align_corners")) and new_size > 1
        return np.float32(size - has_corners) / np.float32(new_size - has_corners)

    def sources(self, size: int, new_size: int) -> tuple[Array, Array, Array]:
        """Give for each new position the two old ones around it, and the weight of the second."""
        centre = np.float32(0.5 * self.attr("half_pixel_centers"))
        exact = (np.arange(new_size, dtype=np.float32) + centre) * self.scale(size, new_size)
        if "Nearest" in self.name:
            shift = np.float32(0.5 * self.attr("align_corners"))
            nearest = np.floor(exact + shift).clip(0, size - 1)
            return nearest.astype(np.int32), nearest.astype(np.int32), np.zeros_like(exact)
        exact -= centre
        low, high = (f(exact).clip(0, size - 1).astype(np.int32) for f in (np.floor, np.ceil))
        return low, high, exact - np.floor(exact)

    def transposed(self, dy: Array, sizes: tuple[int, ...]) -> Array:
        """Compute the gradient of images of these sizes."""
        for axis, size in zip((1, 2), sizes, strict=True):
            (low, high, weight), xp = self.sources(size, dy.shape[axis]), namespace(dy)
            rows, weight = xp.moveaxis(dy, axis, 0), weight.reshape(-1, 1, 1, 1)
            if "Nearest" not in self.name:
                rows = xp.concatenate([rows * (1 - weight), rows * weight])
                low = np.concatenate([low, high])
            dy = xp.moveaxis(summed_rows(rows, low, size), 0, axis)
        return dy.astype(self.output_dtypes[0].numpy)


def summed_rows(rows: Any, targets: Array, count: int) -> Any:
    """Add each row to one of `count` rows of zeros."""
    total = namespace(rows).zeros((count, *rows.shape[1:]), rows.dtype)
    if not isinstance(total, np.ndarray):
        return total.at[targets].add(rows)
    for target, row in zip(targets, rows, strict=True):
        total[target] += row
    return total


class ToSize(Resampling):
    """A resampling whose second operand is the new height and width."""

    def infer(self, images: TensorType, size: TensorType, *__: TensorType) -> Inferred:
        batch, _, _, channels = images.dims(4)
        return TensorType(self.output_dtypes[0], (batch, *stated_shape(size, 2), channels))


@register("ResizeBilinear")
class Resize(ToSize):
    """A resize by linear interpolation, or to the nearest pixel."""

    def run(self, images: Array, size: Array) -> Computed:
        x = images.astype(self.output_dtypes[0].numpy)
        for axis, new_size in zip((2, 1), indices.vector(size)[::-1], strict=True):
            low, high, weight = self.sources(x.shape[axis], new_size)
            first = x.take(low, axis)
            along = weight.reshape(-1, *[1] * (3 - axis))
            x = first if "Nearest" in self.name else first + (x.take(high, axis) - first) * along
        return x


derive(Resize, "ResizeNearestNeighbor", precision=CLEAR, conditioning=SMOOTH)


class ToOriginal(Resampling):
    """The gradient of a resampling, whose second operand is the original images."""

    is_backward = True

    def infer(self, _: TensorType, images: TensorType, *__: TensorType) -> Inferred:
        return images.with_shape(images.dims(4))


@register()
class ResizeBilinearGrad(ToOriginal):
    def run(self, dy: Array, images: Array) -> Computed:
        return self.transposed(dy, images.shape[1:3])


@register()
class ResizeNearestNeighborGrad(ToSize):
    is_backward = True

    def run(self, dy: Array, size: Array) -> Computed:
        return self.transposed(dy, indices.vector(size))


@register()
class CropAndResize(Op):
    conditioning, critical_operands = THRESHOLD, (1,)

    def infer(self, x: TensorType, boxes: TensorType, _: TensorType, size: TensorType) -> Inferred:
        # Empty boxes may have any shape, and then give no crops.
        is_matrix = boxes.shape is not None and boxes.shape[1:] == (4,)
        count = boxes.dims(2)[0] if is_matrix else None
        return TensorType(self.output_dtypes[0], (count, *stated_shape(size, 2), x.dims(4)[3]))

    def run(self, images: Array, boxes: Array, owners: Array, size: Array) -> Any:
        indices.require_within(owners, len(images))
        return self.crops(images, boxes, owners, size, self.attr("method"))

    def crops(self, images: Array, boxes: Array, owners: Array, size: Array, method: str) -> Any:
        """Sample the boxes by this method. It takes JAX's arrays too."""
        xp, boxes = namespace(images, boxes, owners), boxes.reshape(-1, 4)
        height, width = indices.vector(size)
        y = _grid(boxes[:, 0], boxes[:, 2], images.shape[1], height)[:, :, None, None]
        x = _grid(boxes[:, 1], boxes[:, 3], images.shape[2], width)[:, None, :, None]
        pixels = xp.asarray(images, np.float32)

        def at(row: Array, column: Array) -> Any:
            rows, columns = row.clip(0, images.shape[1] - 1), column.clip(0, images.shape[2] - 1)
            rows, columns = rows[..., 0].astype("i4"), columns[..., 0].astype("i4")
            return pixels[owners[:, None, None], rows, columns]

        if method == "nearest":
            crops = at(xp.floor(y + 0.5), xp.floor(x + 0.5))
        else:
            left, right = xp.floor(x), xp.ceil(x)
            top, bottom = (
                at(row, left) + (at(row, right) - at(row, left)) * (x - left)
                for row in (xp.floor(y), xp.ceil(y))
            )
            crops = top + (bottom - top) * (y - xp.floor(y))
        inside = (y >= 0) & (y <= images.shape[1] - 1) & (x >= 0) & (x <= images.shape[2] - 1)
        return xp.where(inside, crops, np.float32(self.attr("extrapolation_value")))


def _grid(start: Array, stop: Array, size: int, count: int) -> Any:
    if count == 1:
        return 0.5 * (start + stop)[:, None] * (size - 1)
    step = (stop - start) * (size - 1) / (count - 1)
    return start[:, None] * (size - 1) + np.arange(count, dtype=np.float32) * step[:, None]
