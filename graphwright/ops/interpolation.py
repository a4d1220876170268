"""Resizes in which each new pixel is a weighted sum of several old ones, one axis after another."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from graphwright.ir import Array, ShapeError
from graphwright.ir.traits import THRESHOLD
from graphwright.ops import indices
from graphwright.ops.images import Resampling, ToOriginal, ToSize, summed_rows
from graphwright.ops.numeric import namespace
from graphwright.ops.registry import derive, register

_Taps = tuple[Array, Array]
"""A row for each new pixel: the old positions that it reads, and their weights."""

_CUBIC_STEPS = 1024
"""TensorFlow's bicubic weights come from a table, with so many entries between two pixels."""


def _steps(count: float) -> Array:
    return np.arange(count, dtype=np.float32)


def _cubic(x: Array, a: float = -0.5) -> Any:
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, a * (((x - 5) * x + 8) * x - 4)
    return np.select([x < 1, x < 2], [near, far])


def _mitchell(x: Array) -> Array:
    near, far = (7 / 6 * x - 2) * x * x + 8 / 9, ((2 - 7 / 18 * x) * x - 10 / 3) * x + 16 / 9
    return np.select([x < 1, x < 2], [near, far])


_KERNELS: dict[str, tuple[float, Callable[[Array], Array]]] = {
    **{
        f"lanczos{k}": (k, lambda x, k=k: np.sinc(x) * np.sinc(x / k) * (x <= k)) for k in (1, 3, 5)
    },
    "gaussian": (1.5, lambda x: np.exp(-2 * x * x) * (x < 1.5)),
    "box": (1, lambda x: np.sign(0.5 - x) + 1),
    "triangle": (1, lambda x: np.maximum(1 - x, 0)),
    "keyscubic": (2, _cubic),
    "mitchellcubic": (2, _mitchell),
}
"""The radius of each kernel, and its weight at a distance."""


def _normalized(places: Array, weights: Array, size: int) -> _Taps:
    """Share out the weights of the positions that lie outside the image."""
    weights = weights * ((places >= 0) & (places < size))
    total = weights.sum(1, keepdims=True)
    return places, weights / np.where(total == 0, 1, total)


def _bicubic(op: Resampling, size: int, new_size: int) -> _Taps:
    centre = np.float32(0.5 * op.attr("half_pixel_centers"))
    exact = (_steps(new_size)[:, None] + centre) * op.scale(size, new_size) - centre
    whole, offsets = np.floor(exact), _steps(4) - 1
    distances = np.abs(np.rint((exact - whole) * _CUBIC_STEPS) / _CUBIC_STEPS - offsets)
    if centre:
        return _normalized(whole + offsets, _cubic(distances.astype(float)), size)
    return whole + offsets, _cubic(distances.astype(float), -0.75)


def _area(op: Resampling, size: int, new_size: int) -> _Taps:
    edges = _steps(new_size + 1)[:, None] * (scale := op.scale(size, new_size))
    places = np.floor(edges[:-1]) + _steps(np.ceil(scale) + 1)
    covered = np.minimum(places + 1, edges[1:]) - np.maximum(places, edges[:-1])
    return places, np.maximum(covered, 0) / scale if scale else np.ones_like(places)


def _scaled(op: Resampling, size: int, new_size: int, scale: Array, shift: Array) -> _Taps:
    if not scale > 0 or (name := op.attr("kernel_type").lower()) not in _KERNELS:
        raise ValueError("a scale is not positive, or the kernel is not known")
    step, (radius, kernel) = 1 / scale, _KERNELS[name]
    exact = (_steps(new_size)[:, None] + 0.5) * step - step * shift
    width = np.maximum(step, 1) if op.attr("antialias") else np.float32(1)
    first = np.ceil(exact - radius * width - 0.5).clip(0, size - 1)
    places = first + _steps(min(2 * np.ceil(radius * width) + 1, size))
    weights = kernel(np.abs(places + 0.5 - exact) * (1 / width))
    return _normalized(places, weights * ((exact >= 0) & (exact <= size)), size)


def _taps(
    op: Resampling, sizes: Sequence[int], new_sizes: Sequence[int], transform: Sequence[Array]
) -> Iterator[tuple[int, Array, Array]]:
    """Give each spatial axis with its taps. `transform` holds the scales and the shifts, if any."""
    if len(sizes) != 2 or min(*sizes, *new_sizes) < 1:
        raise ShapeError("an image must have four axes, and a positive size")
    method: Any = _scaled if transform else _area if op.name == "ResizeArea" else _bicubic
    for axis, size, *rest in zip((1, 2), sizes, new_sizes, *transform, strict=True):
        places, weights = method(op, size, *rest)
        yield axis, places.clip(0, size - 1).astype(np.int32), weights.astype(np.float32)


@register("ResizeBicubic", "ResizeArea")
class Interpolation(ToSize):
    def run(self, images: Array, size: Array, *transform: Array) -> Any:
        xp, x = namespace(images), images.astype(np.float32)
        for axis, places, weights in _taps(self, x.shape[1:-1], indices.vector(size), transform):
            weights = weights.reshape(weights.shape + (1,) * (3 - axis))
            # What has no weight must not spread a NaN.
            x = (xp.where(weights == 0, 0, x.take(places, axis)) * weights).sum(axis + 1)
        return x


@register("ResizeBicubicGrad", "ScaleAndTranslateGrad")
class InterpolationGradient(ToOriginal):
    def run(self, dy: Array, images: Array, *transform: Array) -> Any:
        xp = namespace(dy)
        for axis, places, weights in _taps(self, images.shape[1:-1], dy.shape[1:-1], transform):
            rows = xp.moveaxis(dy, axis, 0).repeat(places.shape[1], 0) * weights.reshape(
                -1, 1, 1, 1
            )
            dy = xp.moveaxis(summed_rows(rows, places.ravel(), images.shape[axis]), 0, axis)
        return dy.astype(images.dtype)


derive(Interpolation, "ScaleAndTranslate", conditioning=THRESHOLD, critical_operands=(2, 3))
