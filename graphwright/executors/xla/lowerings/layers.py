"""Matrix products, pooling, fake quantization, and the ops built on them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphwright.executors.xla.arrays import is_float, opaque
from graphwright.executors.xla.derivatives import constant, straight_through, without_derivative
from graphwright.executors.xla.lowerings.convolution import pulled_back
from graphwright.executors.xla.table import LOWERINGS, PRECISION, Site, lowers, share
from graphwright.executors.xla.values import Ints, Traced
from graphwright.ir import Array, Node, Op
from graphwright.ops import names_of, quantization, signals
from graphwright.ops.fused import Fused
from graphwright.ops.indexing import InTopK
from graphwright.ops.interpolation import Interpolation, InterpolationGradient
from graphwright.ops.normalization import FusedBatchNorm, FusedBatchNormGrad
from graphwright.ops.patches import ExtractPatches
from graphwright.ops.pooling import MaxPoolGrad
from graphwright.ops.warping import ProjectiveTransform

share(*names_of(FusedBatchNormGrad), "LRN", "LSTMBlockCell", "GRUBlockCell", "ResizeBilinearGrad")
share("ResizeBilinear", "ResizeNearestNeighbor", "ResizeNearestNeighborGrad", static=[1])
share(*names_of(Interpolation), static=[1, 2, 3])
share(*names_of(InterpolationGradient), static=[2, 3])
share(*names_of(ExtractPatches, InTopK), "Cross")
share("MirrorPadGrad", static=[1])
share(*signals.TRANSFORMS, static=[1])
lowers("Einsum")(lambda at, *xs: jnp.einsum(at["equation"], *xs, precision=PRECISION))


@lowers("CropAndResize")
def crop(at: Site, images: Traced, boxes: Traced, owners: Traced, size: Array) -> Traced:
    """The boxes have the gradient of bilinear sampling, whatever the method."""
    at.within(owners, images.shape[0])
    y = at.op.crops(images, constant(boxes), owners, size, at["method"])
    return straight_through(y, y + at.op.crops(constant(images), boxes, owners, size, "bilinear"))


@lowers(*names_of(ProjectiveTransform))
def _warp(at: Site, images: Traced, transforms: Traced, size: Array, filler: Traced = 0) -> Any:
    reason = "TensorFlow only approximates its gradient, by the inverse transform"
    y = at.op.run(images, constant(transforms), size, filler)
    return without_derivative(at.trace.describe(at.node, reason), [y], [images])


@lowers(*names_of(FusedBatchNorm))
def batch_norm(at: Site, x: Traced, scale: Traced, offset: Traced, *moving: Traced) -> list[Traced]:
    """No gradient reaches the statistics, or comes from them."""
    y, *statistics = at.op.run(x, scale, offset, *map(constant, moving))
    return [y if x.size else x, *(constant(jnp.asarray(each)) for each in statistics)]


@lowers("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def _matrix_product(at: Site, x: Traced, y: Traced) -> Traced:
    x = x.mT if at["transpose_a"] else x.mT.conj() if at["adj_x"] else x
    y = y.mT if at["transpose_b"] else y.mT.conj() if at["adj_y"] else y
    return jnp.matmul(x.astype(at.dtype()), y.astype(at.dtype()), precision=PRECISION)


@lowers("BiasAdd", "BiasAddV1")
def _bias_add(at: Site, x: Traced, bias: Traced) -> Traced:
    axis = at.op.channel_axis(x.ndim)
    return x + bias.reshape(x.shape[axis], *[1] * (x.ndim - axis - 1))


@lowers("BiasAddGrad")
def _bias_gradient(at: Site, dy: Traced) -> Traced:
    others = tuple(axis for axis in range(dy.ndim) if axis != at.op.channel_axis(dy.ndim))
    return dy.sum(others).astype(dy.dtype)


def _pooled(at: Site, x: Traced, start: Any, combine: Callable[..., Traced]) -> Traced:
    window, strides = at.op.spatial_window(), (dim.stride for dim in at.op.dimensions())
    pads = [(0, 0), *at.op.pads(x.shape, window), (0, 0)]
    start = np.array(start, x.dtype)
    return lax.reduce_window(x, start, combine, (1, *window, 1), (1, *strides, 1), pads)


@lowers("MaxPool", "MaxPool3D")
def _max_pool(at: Site, x: Traced) -> Traced:
    lowest = -np.inf if is_float(x) else jnp.iinfo(x.dtype).min
    x = at.op.channels_last(x)
    y = _pooled(at, x, lowest, lax.max)
    if x.ndim == 5:  # JAX would give the gradient to the first of equal elements only.
        y = straight_through(y, _sum_of_largest(at, x, constant(y)))
    return at.op.in_own_format(y)


def _sum_of_largest(at: Site, x: Traced, y: Traced) -> Traced:
    window, strides = at.op.spatial_window(), [dim.stride for dim in at.op.dimensions()]
    x = jnp.pad(x, [(0, 0), *at.op.pads(x.shape, window), (0, 0)])
    total = jnp.zeros_like(y)
    for offsets in np.ndindex(window):
        spans = zip(offsets, y.shape[1:], strides, strict=False)
        tap = x[(slice(None), *(slice(a, a + count * k, k) for a, count, k in spans))]
        total += jnp.where(MaxPoolGrad.ties(tap, y), tap, 0)
    return total


@lowers("AvgPool", "AvgPool3D")
def _average_pool(at: Site, x: Traced) -> Traced:
    promoted = at.op.channels_last(x).astype(jnp.promote_types(x.dtype, np.float32))
    mean = _pooled(at, promoted, 0, lax.add) / at.op.population(promoted.shape, promoted.dtype)
    return at.op.in_own_format(mean).astype(x.dtype)


@lowers("MaxPoolGrad", "MaxPool3DGrad")
def _max_pool_gradient(at: Site, x: Traced, _: Traced, dy: Traced) -> Traced:
    return jax.vjp(functools.partial(_max_pool, at), x)[1](dy)[0]


@lowers("AvgPoolGrad", "AvgPool3DGrad")
def _average_pool_gradient(at: Site, sizes: Ints, dy: Traced) -> Traced:
    return pulled_back(functools.partial(_average_pool, at), sizes, dy)


@lowers(*names_of(Fused))
def _unfused(at: Site, *operands: Traced) -> Any:
    def apply(op: Op, *arrays: Traced) -> Any:
        arrays = tuple(jnp.asarray(x, arrays[0].dtype) if type(x) is float else x for x in arrays)
        arrays = tuple(np.array(x, np.int32) if type(x) is list else x for x in arrays)
        results = LOWERINGS[op.name](Site(at.trace, Node(at.node.name, op)), arrays)
        return results[0] if len(results) == 1 else results

    return at.op.unfused(apply, operands)


@lowers("BlockLSTM", "BlockLSTMV2")
def _block_lstm(
    at: Site, length: Traced, x: Traced, cell: Traced, hidden: Traced, w: Traced, *vectors: Traced
) -> list[Traced]:
    def clip(x: Traced, *bounds: float) -> Traced:
        """TensorFlow's gradient ignores it."""
        return straight_through(x.clip(*bounds), x)

    at.within(length, x.shape[0] + 1)

    def step(state: tuple[Traced, Traced], projected: Traced) -> Any:
        outputs = at.op.step(projected, *state, w, *vectors[:3], clip=clip)
        return (outputs[1], outputs[6]), outputs

    with jax.default_matmul_precision(PRECISION):
        _, outputs = lax.scan(step, (cell, hidden), x @ w[: x.shape[-1]] + vectors[3])
    return [jnp.where(jnp.arange(x.shape[0])[:, None, None] < length, y, 0) for y in outputs]


def _rounded(x: Traced) -> Traced:
    """Force rounding to float32. Behind a mere barrier, a product would still fuse into a sum."""
    return opaque(jnp.minimum(x, np.finfo(np.float32).max))


def _levels(at: Site, bounds: tuple[Traced, ...]) -> quantization.Levels:
    low, high = at.op.bounds(*bounds)
    at.require((low < high) | ((low == 0) & (high == 0)), "the range is empty")
    return quantization.Levels.of(at.op, low, high, _rounded if bounds else np.asarray)


@lowers(*quantization.FORWARD)
def _fake_quantize(at: Site, x: Traced, *bounds: Traced) -> Traced:
    """The gradient passes through the rounding, and stops outside the range."""
    levels = _levels(at, tuple(map(constant, bounds)))
    y = levels.nearest(constant(x), at.op.by_division, _rounded)
    low, high = bounds or (0, 0)
    below, above = levels.outside(x)
    return straight_through(y, jnp.where(below, low, jnp.where(above, high, x)))


@lowers(*(f"{name}Gradient" for name in quantization.FORWARD))
def _fake_quantize_gradient(at: Site, dy: Traced, x: Traced, *bounds: Traced) -> Traced:
    return at.op.shared_out(dy, x, _levels(at, bounds))
