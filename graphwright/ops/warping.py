"""The projective transform behind the layers that rotate, zoom and shift images."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphwright.ir import Array, Inferred, Op, ShapeError, TensorType
from graphwright.ir.traits import THRESHOLD
from graphwright.ops import indices
from graphwright.ops.numeric import namespace
from graphwright.ops.registry import register
from graphwright.ops.windows import stated_shape


@register("ImageProjectiveTransformV2", "ImageProjectiveTransformV3")
class ProjectiveTransform(Op):
    """Each transform maps a new pixel to a place in the old image. It takes JAX's arrays too."""

    conditioning, critical_operands = THRESHOLD, (1,)
    interpolation: str
    fill_mode: str

    def infer(self, x: TensorType, _: TensorType, size: TensorType, *__: TensorType) -> Inferred:
        image = x.dims(4)
        return x.with_shape((image[0], *stated_shape(size, 2), image[3]))

    def _mapped(self, place: Any, size: int) -> Any:
        """Bring a coordinate back into the image, unless what lies outside is filled."""
        xp, last = namespace(place), size - 1
        if self.fill_mode == "REFLECT":
            place = xp.where((place := place % (2 * size)) < size, place, 2 * size - 1 - place)
        elif self.fill_mode == "WRAP":
            turns = xp.trunc(place / max(last, 1)) - (place < 0)
            place = xp.where(place == last, place, place - size * turns)
        return place if self.fill_mode == "CONSTANT" else place.clip(0, last)

    def run(self, images: Array, transforms: Array, size: Array, filler: Any = 0) -> Any:
        xp, (batch, height, width, _) = namespace(images, transforms, filler), images.shape
        is_known = self.fill_mode in ("CONSTANT", "NEAREST", "REFLECT", "WRAP")
        if not is_known or self.interpolation not in ("NEAREST", "BILINEAR"):
            raise ValueError("the interpolation or the fill mode is not known")
        if transforms.shape not in ((1, 8), (batch, 8)):
            raise ShapeError("expected one transform of 8 numbers, or one for each image")
        rows, columns = (xp.arange(count, dtype=np.float32) for count in indices.sizes(size))
        t, rows = xp.moveaxis(transforms, 1, 0)[..., None, None], rows[:, None]
        depth = t[6] * columns + t[7] * rows + 1
        x = self._mapped((t[0] * columns + t[1] * rows + t[2]) / depth, width)
        y = self._mapped((t[3] * columns + t[4] * rows + t[5]) / depth, height)
        filler, owners = xp.asarray(filler).astype(images.dtype), xp.arange(batch)[:, None, None]

        def at(row: Any, column: Any) -> Any:
            is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            row, column = (xp.where(is_inside, k, 0).astype(np.int32) for k in (row, column))
            return xp.where(is_inside[..., None], xp.asarray(images)[owners, row, column], filler)

        def between(place: Any, sample: Any) -> Any:
            low, share = xp.floor(place), (place - xp.floor(place))[..., None]
            ends = (sample(k).astype(np.float32) for k in (low, low + 1))
            return (1 - share) * next(ends) + share * next(ends)

        if self.interpolation == "NEAREST":
            pixels = at(*(xp.trunc(k + xp.sign(k) / 2) for k in (y, x)))
        else:
            pixels = between(y, lambda row: between(x, lambda column: at(row, column)))
        return xp.where(depth[..., None] == 0, filler, pixels.astype(images.dtype))
