"""Work around a convolution that it can do itself, or that can be done on fewer positions."""

from __future__ import annotations

from graphwright.ir import Node, Op, Tensor, Value, shapes
from graphwright.passes.arithmetic import layers
from graphwright.rewrite import ROUNDING, Builder, Feature, Replacement, algebra, constant

_MAX_DEPTH = 8


def _pairs(margins: Tensor) -> list[tuple[int, int]] | None:
    sizes = margins.type.ints
    if sizes is None or margins.shape[1:] != (2,) or min(sizes, default=0) < 0:
        return None
    return list(zip(sizes[::2], sizes[1::2], strict=True))


def _window(op: Op, weights: Value) -> tuple[int, ...] | None:
    shape = shapes.all_ints(weights.type.shape)
    return shape[:-2] if shape and len(shape) == len(op.attr("data_format")) else None


@algebra("(Conv2D | Conv3D | DepthwiseConv2dNative)(Pad(x, const(paddings)), weights)", ROUNDING)
def pad_into_convolution(b: Builder, x: Value, paddings: Tensor, weights: Value) -> Replacement:
    op, pairs = b.root.op, _pairs(paddings)
    window = _window(op, weights)
    if (
        op.attr("padding") != "VALID"
        or window is None
        or pairs is None
        or len(pairs) != len(window) + 2
    ):
        return None
    margins = [pairs[axis] for axis in layers.spatial_axes(op)]
    # Without a row of its own, an image would give no result at all.
    is_empty = x.type.shape is not None and 0 in x.type.shape[1:]
    if is_empty or layers.for_each_axis(op, margins) != pairs:
        return None
    direct = layers.padded(b, op, x, window, margins)
    return None if direct is None else b.apply(direct, x, weights)


@algebra(
    "BatchToSpaceND(conv := once(Conv2D(SpaceToBatchND(x, const(block), const(paddings)),"
    " weights)), const(again), const(crops))",
    ROUNDING,
    needs=Feature.TENSORFLOW_SEMANTICS,
)
def dilate_convolution(
    b: Builder,
    conv: Value,
    x: Value,
    block: Tensor,
    paddings: Tensor,
    weights: Value,
    again: Tensor,
    crops: Tensor,
) -> Replacement:
    """A CPU has the gradient of a dilated convolution only in this spelled-out form."""
    op, rates, added, cut = conv.node.op, block.type.ints, _pairs(paddings), _pairs(crops)
    window = _window(op, weights)
    if b.context.may_be_differentiated or window is None or added is None or cut is None:
        return None
    is_plain = op.attr("padding") == "VALID" and op.attr("data_format") == "NHWC"
    if not is_plain or {*op.attr("strides"), *op.attr("dilations")} != {1}:
        return None
    if (
        rates is None
        or rates != again.type.ints
        or {len(rates), len(added), len(cut)} != {2}
        or min(rates) < 1
    ):
        return None
    margins = [(a[0] - c[0], a[1] - c[1]) for a, c in zip(added, cut, strict=True)]
    if min(map(min, margins)) < 0:
        return None
    dilated = b.context.workspace.ops.get(op.name, {**op.attrs, "dilations": (1, *rates, 1)})
    return layers.convolve(b, dilated, x, weights, window, margins)


def _maps_positions(b: Builder, layer: Node, pool: Op) -> bool:
    """Whether the layer and an average of positions may change places.

    Hand-written weights can take exact differences, which an average before them would round.
    """
    is_alike = layer.op.attr("data_format") == pool.attr("data_format")
    weights = constant(layer.inputs[1])
    is_known = weights is not None and weights.dtype in layers.FLOATS
    return (
        is_alike
        and is_known
        and layers.is_pointwise(layer)
        and set(layer.op.attr("strides")) == {1}
        and b.context.origins.is_trained_layer(layer)
    )


@algebra("AvgPool(result := once((Conv2D | BiasAdd)(*_)))", ROUNDING)
def pool_before_convolution(b: Builder, result: Value) -> Replacement:
    """Both are linear, and the convolution then has fewer positions to work on."""
    pool, bias = b.root.op, result.node if result.node.op.name == "BiasAdd" else None
    product = bias.inputs[0] if bias else result
    layer = product.node
    if max(pool.attr("strides"), default=1) < 2 or not (
        product.has_one_use and b.may_look_through(layer)
    ):
        return None
    if layer.op.name != "Conv2D" or not _maps_positions(b, layer, pool):
        return None
    if bias and bias.op.attr("data_format") != pool.attr("data_format"):
        return None
    moved = b.apply(layer.op, b.apply(pool, layer.inputs[0]), layer.inputs[1])
    return b.apply(bias.op, moved, bias.inputs[1]) if bias else moved


@algebra("Conv2D(pooled := once(AvgPool(x)), const(weights))", ROUNDING)
def pool_after_convolution(b: Builder, pooled: Value, x: Value, weights: Tensor) -> Replacement:
    """Where the pool keeps all positions, it may as well run on fewer channels."""
    pool = pooled.node.op
    if set(pool.attr("strides")) != {1} or not _maps_positions(b, b.root, pool):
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
    if op.name not in ("Conv2D", "DepthwiseConv2dNative") or op.attr("data_format") != "NHWC":
        return False
    window = _window(op, node.inputs[1])
    is_dense = {*op.attr("strides"), *op.attr("dilations")} == {1}
    return (
        is_dense
        and window is not None
        and layers.margins_of(op, node.inputs[0], window) is not None
    )


def _reaches_convolution(b: Builder, value: Value, depth: int = 0) -> bool:
    node = value.node
    if (
        depth > _MAX_DEPTH
        or node.role
        or (depth and not value.has_one_use)
        or not b.may_look_through(node)
    ):
        return False
    if _is_positional(node):
        return any(_reaches_convolution(b, x, depth + 1) for x in node.inputs if x.type.rank == 4)
    return _takes_strides(node)


def _every(b: Builder, x: Value, strides: tuple[int, ...]) -> Value:
    """Of the ops that can skip positions, this is by far the fastest on a CPU."""
    pools = (u for u in x.users if u.op.name == "AvgPool" and _skipping(u, x) == strides)
    if pool := next(
        (u for u in pools if not u.controls and b.may_look_through(u) and u is not b.root), None
    ):
        return pool.outputs[0]
    return b.AvgPool(x, ksize=(1, 1, 1, 1), strides=strides, padding="VALID")


@algebra("Conv2D(x, weights)", ROUNDING)
def skip_positions_once(b: Builder, x: Value, weights: Value) -> Replacement:
    """If all readers skip the same positions, nothing need compute those."""
    strides = _skipping(b.root, x)
    if strides is None or strides[1] != strides[2] or x.dtype is not layers.FLOATS[0]:
        return None
    if any(
        _skipping(user, x) != strides or user.role for user in x.users
    ) or not _reaches_convolution(b, x):
        return None
    return b.like(b.root.op, _every(b, x, strides), weights, strides=(1, 1, 1, 1))


@algebra("AvgPool(once(x))", ROUNDING)
def skip_positions_earlier(b: Builder, x: Value) -> Replacement:
    strides, node = _skipping(b.root, x), x.node
    if strides is None or strides[1] != strides[2] or not _reaches_convolution(b, x):
        return None
    if _is_positional(node):
        return b.apply(
            node.op, *(_every(b, v, strides) if v.type.rank == 4 else v for v in node.inputs)
        )
    image, weights = node.inputs
    window = _window(node.op, weights) or ()
    margins = layers.margins_of(node.op, image, window) or ()
    strided = b.context.workspace.ops.get(node.op.name, {**node.op.attrs, "strides": strides})
    return layers.convolve(b, strided, image, weights, window, margins)
