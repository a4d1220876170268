"""Work around a convolution that it can do itself, or that can be done on fewer positions."""

from __future__ import annotations

import functools
from typing import Any, TypeAlias

from graphwright.ir import Node, Op, Tensor, Value, dtypes, shapes
from graphwright.ops.convolution import Conv, ForwardConvolution
from graphwright.ops.numeric import FULL_FLOAT
from graphwright.ops.registry import disallowed_type
from graphwright.passes.arithmetic import layers
from graphwright.rewrite import (
    EXACT,
    ROUNDING,
    Builder,
    Feature,
    Replacement,
    algebra,
    constant,
    one_of,
)

_FORWARD = one_of(ForwardConvolution)
_MAX_DEPTH = 8
_Pads: TypeAlias = list[tuple[int, int]]
"""The padding before and after each axis."""


def _pairs(paddings: Tensor) -> _Pads | None:
    sizes = paddings.type.ints
    if sizes is None or paddings.shape[1:] != (2,) or min(sizes, default=0) < 0:
        return None
    return list(zip(sizes[::2], sizes[1::2], strict=True))


def _convolution(op: Op) -> ForwardConvolution:
    assert isinstance(op, ForwardConvolution)
    return op


def _known_pads(op: Op, x: Value, weights: Value) -> _Pads | None:
    """The convolution's padding along each spatial axis, if the operands' shapes tell it."""
    conv, filters = _convolution(op), shapes.all_ints(weights.type.shape)
    if filters is None or len(filters) != conv.rank or x.type.rank not in (None, conv.rank):
        return None
    return conv.known_pads(x.type.shape, filters[:-2])


def _on_all_axes(op: Op, pads: _Pads) -> _Pads:
    conv = _convolution(op)
    given = dict(zip(conv.spatial_axes, pads, strict=True))
    return [given.get(axis, (0, 0)) for axis in range(conv.rank)]


def _padded(b: Builder, op: Op, x: Value, weights: Value, pads: _Pads) -> Op | None:
    """The convolution with this padding, if the target has a way to say so."""
    like = functools.partial(b.context.workspace.op_like, op, explicit_paddings=None)
    if not any(map(any, pads)):
        return like(padding="VALID")
    if pads == _known_pads(same := like(padding="SAME"), x, weights):
        return same
    # oneDNN does not take EXPLICIT for a depthwise convolution.
    is_possible = b.context.target.has(Feature.EXPLICIT_PADDING) and op.name == "Conv2D"
    if not (is_possible and layers.has_positions(_convolution(op), x)):
        return b.decline("the padding is not known to be SAME, and cannot be explicit here")
    return like(padding="EXPLICIT", explicit_paddings=sum(_on_all_axes(op, pads), ()))


def _convolve(b: Builder, op: Op, x: Value, weights: Value, pads: _Pads) -> Value:
    """Convolve with this padding, which takes a Pad where the op cannot state it."""
    if direct := _padded(b, op, x, weights, pads):
        return b.apply(direct, x, weights)
    valid = b.context.workspace.op_like(op, padding="VALID", explicit_paddings=None)
    return b.apply(valid, b.Pad(x, b.indices(_on_all_axes(op, pads))), weights)


@algebra("Conv(x, weights)", ROUNDING)
def conv_of_fixed_rank(b: Builder, x: Value, weights: Value) -> Replacement:
    """Conv becomes Conv2D or Conv3D, which have fused kernels and which converters read."""
    assert isinstance(b.root.op, Conv)
    op = b.root.op.fixed_rank_form
    return b.like(op, x, weights) if op.signature and not disallowed_type(op) else None


@algebra(
    "Conv2D(x, weights, data_format='NHWC', padding='SAME' | 'VALID', dilations=(1, 1, 1, 1))",
    ROUNDING,
)
def groups_of_one_channel(b: Builder, x: Value, weights: Value) -> Replacement:
    """A convolution whose groups have one channel each becomes a depthwise one."""
    filters, strides = shapes.all_ints(weights.type.shape), b.attr("strides")
    if x.type.rank != 4 or not filters or len(filters) != 4 or not all(filters) or filters[2] != 1:
        return None
    depth, is_square = x.type.dims(4)[3], len(strides) == 4 and strides[1] == strides[2]
    if not (isinstance(depth, int) and depth > 1 and is_square) or filters[3] % depth:
        return None
    if x.dtype not in FULL_FLOAT:
        return None
    by_channel = b.Reshape(weights, b.indices([*filters[:2], depth, filters[3] // depth]))
    return b.DepthwiseConv2dNative(x, by_channel, strides=strides, padding=b.attr("padding"))


@algebra("BiasAdd(x := maybe(Squeeze(layer := Conv2D(_, _))), bias, data_format='NHWC')", EXACT)
def bias_of_groups(b: Builder, x: Value, layer: Value, bias: Value) -> Replacement:
    """The BiasAdd after a convolution in groups becomes an Add.

    Without oneDNN, TensorFlow would fuse the two into a kernel that refuses groups.
    """
    return b.AddV2(x, bias) if layers.has_groups(layer.node) else None


@algebra(f"{_FORWARD}(Pad(x, const(paddings)), weights, padding='VALID')", ROUNDING)
def pad_into_convolution(b: Builder, x: Value, paddings: Tensor, weights: Value) -> Replacement:
    """A Pad becomes the convolution's own padding: SAME, or explicit for a device."""
    op, pairs = _convolution(b.root.op), _pairs(paddings)
    if pairs is None or len(pairs) != op.rank or _known_pads(op, x, weights) is None:
        return b.decline("the shape of its filter is not known")
    # Without a row of its own, an image would give no result at all.
    is_empty = x.type.shape is not None and 0 in x.type.shape[1:]
    if is_empty or _on_all_axes(op, pairs[op.spatial]) != pairs:
        return b.decline("the Pad also pads the batch or the channels, or the image is empty")
    direct = _padded(b, op, x, weights, pairs[op.spatial])
    return None if direct is None else b.apply(direct, x, weights)


def in_blocks(layer: str) -> str:
    """Give the pattern in which TensorFlow spells a dilated layer."""
    return f"""BatchToSpaceND(
        conv := once({layer}(
            SpaceToBatchND(x, const(block), const(paddings)), weights,
            padding="VALID", data_format="NHWC", strides=(1, 1, 1, 1), dilations=(1, 1, 1, 1))),
        const(again), const(crops))"""


@algebra(in_blocks("Conv2D"), ROUNDING, needs=Feature.TENSORFLOW_SEMANTICS)
def dilate_convolution(b: Builder, **captures: Any) -> Replacement:
    """SpaceToBatchND, a convolution and BatchToSpaceND become one dilated convolution.

    A CPU has its gradient only in the spelled-out form.
    """
    return None if b.context.may_be_differentiated else dilated(b, **captures)


def dilated(
    b: Builder,
    conv: Value,
    x: Value,
    block: Tensor,
    paddings: Tensor,
    weights: Value,
    again: Tensor,
    crops: Tensor,
) -> Replacement:
    """Build the one layer that a match of `in_blocks` stands for."""
    op, rates, added, cut = conv.node.op, block.type.ints, _pairs(paddings), _pairs(crops)
    if not (rates and added and cut):
        return None
    if rates != again.type.ints or {len(rates), len(added), len(cut)} != {2} or min(rates) < 1:
        return None
    pads = [(a[0] - c[0], a[1] - c[1]) for a, c in zip(added, cut, strict=True)]
    if min(map(min, pads)) < 0 or _known_pads(op, x, weights) is None:
        return None
    layer = b.context.workspace.op_like(op, dilations=(1, *rates, 1))
    return _convolve(b, layer, x, weights, pads)


def _maps_positions(b: Builder, layer: Node, pool: Op) -> bool:
    """Whether the layer and an average of positions may change places.

    Hand-written weights can take exact differences, which an average before them would round.
    """
    is_alike = layer.op.attr("data_format") == pool.attr("data_format")
    weights = constant(layer.inputs[1])
    is_known = weights is not None and weights.dtype in FULL_FLOAT
    is_dense = layers.is_pointwise(layer) and set(layer.op.attr("strides")) == {1}
    return is_alike and is_known and is_dense and b.context.origins.is_trained_layer(layer)


@algebra(
    """AvgPool(
        maybe(biased := once(BiasAdd(conv := once(Conv2D(x, weights)), bias, data_format=layout))),
        data_format=layout)""",
    ROUNDING,
)
def pool_before_convolution(
    b: Builder, biased: Value | None, conv: Value, x: Value, weights: Value, bias: Value, **_: str
) -> Replacement:
    """A strided average pool moves before a 1x1 convolution, which then has fewer positions."""
    pool = b.root.op
    if max(pool.attr("strides"), default=1) < 2 or not _maps_positions(b, conv.node, pool):
        return None
    moved = b.apply(conv.node.op, b.apply(pool, x), weights)
    return b.apply(biased.node.op, moved, bias) if biased else moved


@algebra("Conv2D(pooled := once(AvgPool(x)), const(weights))", ROUNDING)
def pool_after_convolution(b: Builder, pooled: Value, x: Value, weights: Tensor) -> Replacement:
    """An average pool that keeps all positions moves after a 1x1 convolution to fewer channels."""
    pool = pooled.node.op
    if set(pool.attr("strides")) != {1} or not _maps_positions(b, b.root, pool):
        return None
    if b.context.workspace.awaits_quantization:  # It would part the layer from its activation.
        return None
    is_narrowing = 2 * weights.shape[-1] <= weights.shape[-2]
    return b.apply(pool, b.apply(b.root.op, x, b.root.inputs[1])) if is_narrowing else None


def _skipping(reader: Node, value: Value) -> tuple[int, ...] | None:
    """The strides of a node that only looks at every so many positions of this value."""
    op = reader.op
    is_pool = op.name == "AvgPool" and set(op.attr("ksize")) == {1}
    if not (is_pool or layers.is_pointwise(reader)) or op.attr("data_format") != "NHWC":
        return None
    strides: tuple[int, ...] = op.attr("strides")
    is_valid = len(strides) == 4 and strides[0] == strides[3] == 1 and max(strides) > 1
    return strides if is_valid and reader.inputs[0] is value and value.users[reader] == 1 else None


def _is_positional(node: Node) -> bool:
    """Whether each position of its result comes from just that position of its operands."""
    op, shape = node.op, node.outputs[0].type.shape
    if op.name == "BiasAdd":
        return bool(op.attr("data_format") == "NHWC")
    if not op.elementwise or not node.outputs[0].dtype.is_float or shape is None:
        return False
    return all(
        x.dtype is node.outputs[0].dtype
        and (x.type.rank in (0, 1) or (x.type.rank == 4 and x.type.shape[1:3] == shape[1:3]))  # type: ignore[index]
        for x in node.inputs
    )


def _takes_strides(node: Node) -> bool:
    op = node.op
    if not isinstance(op, ForwardConvolution) or op.data_format != "NHWC":
        return False
    is_dense = {*op.strides, *op.attr("dilations")} == {1}
    return is_dense and _known_pads(op, *node.inputs) is not None


def _reaches_convolution(b: Builder, value: Value, depth: int = 0) -> bool:
    node = value.node
    is_shared = node.role or (depth and not value.has_one_use)
    if depth > _MAX_DEPTH or is_shared or not b.may_look_through(node):
        return False
    if _is_positional(node):
        return any(_reaches_convolution(b, x, depth + 1) for x in node.inputs if x.type.rank == 4)
    return _takes_strides(node)


def _subsampled(b: Builder, x: Value, strides: tuple[int, ...]) -> Value:
    """Subsample x. Of the ops that can, AvgPool is by far the fastest on a CPU."""
    for user in x.users:
        is_pool = user.op.name == "AvgPool" and _skipping(user, x) == strides
        if is_pool and user is not b.root and not user.controls and b.may_look_through(user):
            return user.outputs[0]
    return b.AvgPool(x, ksize=(1, 1, 1, 1), strides=strides, padding="VALID")


@algebra("Conv2D(x, weights)", ROUNDING, where=lambda op: max(op.attr("strides")) > 1)
def skip_positions_once(b: Builder, x: Value, weights: Value) -> Replacement:
    """Where all readers of an image skip the same positions, it is subsampled once."""
    strides = _skipping(b.root, x)
    if strides is None or strides[1] != strides[2] or x.dtype is not dtypes.FLOAT32:
        return None
    all_skip = all(_skipping(user, x) == strides and not user.role for user in x.users)
    if not (all_skip and _reaches_convolution(b, x)):
        return None
    return b.like(b.root.op, _subsampled(b, x, strides), weights, strides=(1, 1, 1, 1))


@algebra("AvgPool(once(x))", ROUNDING)
def skip_positions_earlier(b: Builder, x: Value) -> Replacement:
    """Subsampling moves back, until it is the stride of a convolution."""
    strides, node = _skipping(b.root, x), x.node
    if strides is None or strides[1] != strides[2] or not _reaches_convolution(b, x):
        return None
    if _is_positional(node):
        operands = (_subsampled(b, v, strides) if v.type.rank == 4 else v for v in node.inputs)
        return b.apply(node.op, *operands)
    image, weights = node.inputs
    strided = b.context.workspace.op_like(node.op, strides=strides)
    return _convolve(b, strided, image, weights, _known_pads(node.op, image, weights) or [])
