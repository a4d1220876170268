"""Convolutions and their gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphwright.executors.xla.table import PRECISION, Site, lowers
from graphwright.executors.xla.values import Ints, Traced
from graphwright.ops.convolution import Convolution

_MAX_TAPS = 128
"""Each is compiled on its own."""


class _Geometry(NamedTuple):
    strides: Ints
    pads: tuple[tuple[int, int], ...]
    dilations: Ints
    filters: Ints
    """Their shape, as [window..., inputs of a group, groups, outputs of a group]."""

    @classmethod
    def of(cls, op: Convolution, image: Ints, filters: Ints) -> _Geometry:
        filters = op.grouped(filters, image[-1])
        strides, dilations, _ = zip(*op.dimensions(), strict=True)
        return cls(strides, tuple(op.pads(image, filters[:-3])), dilations, filters)

    @property
    def is_depthwise(self) -> bool:
        *window, depth, groups, _ = self.filters
        return depth == 1 < groups and 0 < math.prod(window) <= _MAX_TAPS


@lowers("Conv", "Conv2D", "Conv3D", "DepthwiseConv2dNative")
def _convolve(at: Site, x: Traced, filters: Traced) -> Traced:
    geometry = _Geometry.of(at.op, (x := at.op.channels_last(x)).shape, filters.shape)
    convolve = _depthwise if geometry.is_depthwise else _grouped
    return at.op.in_own_format(convolve(geometry, x, filters))


def _grouped(geometry: _Geometry, x: Traced, filters: Traced) -> Traced:
    *window, depth, groups, width = geometry.filters
    space = "DHW"[-len(window) :]
    return lax.conv_general_dilated(
        x,
        filters.reshape(*window, depth, groups * width),
        geometry.strides,
        geometry.pads,
        rhs_dilation=geometry.dilations,
        dimension_numbers=(f"N{space}C", f"{space}IO", f"N{space}C"),
        feature_group_count=groups,
        precision=PRECISION,
    )


@functools.partial(jax.jit, static_argnums=0)
def _depthwise(geometry: _Geometry, x: Traced, filters: Traced) -> Traced:
    """On a CPU, XLA's own kernel takes ten times as long as a sum of shifted images."""
    by_taps, whole = (functools.partial(f, geometry) for f in (_by_taps, _grouped))
    return lax.platform_dependent(x, filters, cpu=by_taps, default=whole)


def _by_taps(geometry: _Geometry, x: Traced, filters: Traced) -> Traced:
    *window, _, groups, width = geometry.filters
    shape = jax.eval_shape(functools.partial(_grouped, geometry), x, filters).shape
    if 0 in shape[1:]:
        return jnp.zeros(shape, x.dtype)
    wide = jnp.promote_types(x.dtype, np.float32) if x.dtype.itemsize == 2 else x.dtype
    padded = jnp.pad(jnp.repeat(x.astype(wide), width, -1), [(0, 0), *geometry.pads, (0, 0)])
    weights = filters.astype(wide).reshape(*window, groups * width)
    terms = []
    for tap in np.ndindex(*window):
        axes = zip(tap, geometry.dilations, geometry.strides, shape[1:], strict=False)
        under = (slice(k * d, k * d + (count - 1) * s + 1, s) for k, d, s, count in axes)
        terms.append(padded[(slice(None), *under)] * weights[tap])
    return functools.reduce(jnp.add, terms).astype(x.dtype)


def pulled_back(linear: Callable[[Traced], Traced], shape: Ints, dy: Traced) -> Traced:
    """Apply the transpose of a linear function, whose operand has this shape."""
    return jax.vjp(linear, jnp.zeros_like(dy, shape=shape))[1](dy)[0]


@lowers("Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput")
def _convolve_back(at: Site, sizes: Ints, filters: Traced, dy: Traced) -> Traced:
    if len(sizes) == dy.ndim - 2:
        sizes = at.op.image_shape(dy.shape[0], sizes, filters.shape[-2])
    return pulled_back(lambda x: _convolve(at, x, filters), sizes, dy)


@lowers("Conv2DBackpropFilter", "Conv3DBackpropFilterV2", "DepthwiseConv2dNativeBackpropFilter")
def _filter_gradient(at: Site, x: Traced, sizes: Ints, dy: Traced) -> Traced:
    x, dy = at.op.channels_last(x), at.op.channels_last(dy)
    if (geometry := _Geometry.of(at.op, x.shape, sizes)).is_depthwise:
        return _depthwise_filter_gradient(geometry, x, dy).reshape(sizes)
    return pulled_back(functools.partial(_grouped, geometry, x), sizes, dy)


@functools.partial(jax.jit, static_argnums=0)
def _depthwise_filter_gradient(geometry: _Geometry, x: Traced, dy: Traced) -> Traced:
    def whole(x: Traced, dy: Traced) -> Traced:
        return pulled_back(functools.partial(_depthwise, geometry, x), geometry.filters, dy)

    def by_image(*batches: Traced) -> Traced:
        """XLA stores each tap's products before it sums them. Those of one image fit the cache."""
        return lax.map(lambda pair: whole(pair[0][None], pair[1][None]), batches).sum(0)

    return lax.platform_dependent(x, dy, cpu=by_image, default=whole)
