"""What rules know of layers: products and convolutions whose second operand holds the weights."""

from __future__ import annotations

import numpy as np

from graphwright.ir import Array, Node, Tensor, Value, dtypes, symbols
from graphwright.ir.symbols import Symbolic
from graphwright.ops.convolution import Convolution, ForwardConvolution, TransposedConvolution
from graphwright.ops.families import Layer
from graphwright.ops.fused import FusedProduct
from graphwright.ops.numeric import FULL_FLOAT
from graphwright.ops.sources import constant_bytes
from graphwright.rewrite import Builder, Context, Feature, constant, one_of

FORWARD = one_of(Layer)
ANY = one_of(Layer, TransposedConvolution)
"""The layers as patterns spell them, without and with transposed convolutions."""
FASTER_ALONE = (
    "its weights are large and not kept as constants, and the plain kernel reads those faster"
)
_SMALL_BYTES, _BLOCK_BYTES = 2**15, 2**25
NOT_TRAINED = "the layer's weights are not constants that look trained, so its sums may be exact"
_LARGE_MATRIX = 2**16
_SMALLEST_HIDING_BIAS = 1e-12
"""A denormal weight adds less than its last bit, for any input up to 1e18."""


def is_layer(node: Node) -> bool:
    """Whether the node is a MatMul or a convolution, transposed or not."""
    return isinstance(node.op, Layer | TransposedConvolution)


def _geometry(layer: Node) -> Layer | TransposedConvolution:
    op = layer.op.product if isinstance(layer.op, FusedProduct) else layer.op
    assert isinstance(op, Layer | TransposedConvolution)
    return op


def channel_axis(layer: Node) -> int:
    """The axis of the layer's channels, counted from the end."""
    op = _geometry(layer)
    return op.channel_axis - op.rank


def is_depthwise(layer: Node) -> bool:
    """Whether each input channel has filters of its own."""
    op = _geometry(layer)
    return isinstance(op, Convolution) and op.is_depthwise


def has_groups(layer: Node) -> bool:
    """Whether it is a Conv2D that is known to take its channels in groups."""
    if layer.op.name != "Conv2D" or any(x.type.rank != 4 for x in layer.inputs):
        return False
    image, filters = (x.type.dims(4) for x in layer.inputs)
    depths = image[channel_axis(layer)], filters[2]
    return all(isinstance(depth, int) for depth in depths) and depths[0] != depths[1]


def bias_format(layer: Node) -> str:
    """The `data_format` of a BiasAdd that goes along the layer's channels."""
    return "NCHW" if layer.op.is_channels_first else "NHWC"


def bias_add_of(layer: Node) -> Node | None:
    """The BiasAdd of a constant that alone reads the layer's result."""
    reader = layer.outputs[0].sole_user
    is_bias = reader and reader.op.name == "BiasAdd" and constant(reader.inputs[1])
    return reader if is_bias else None


def is_own(b: Builder, weights: Value) -> bool:
    """Whether the weights have so few uses that a rewrite may replace them."""
    uses = sum(weights.users.values())
    return not weights.node.role and uses <= b.context.workspace.max_weight_uses


def own_weights(b: Builder, layer: Node) -> Tensor | None:
    """The layer's weights, if they may be replaced. Shared or splat ones would be copied out."""
    source = layer.inputs[1]
    weights = constant(source)
    if weights is None:
        return b.decline("the layer's weights are not constant")
    if weights.dtype not in FULL_FLOAT or not weights.size:
        return b.decline("the layer's weights are empty, or neither float32 nor float64")
    if len(weights.shape) != _geometry(layer).rank:
        return None
    grows = not is_own(b, source) or weights.stored_bytes < weights.size
    is_large = weights.size > b.context.workspace.options.fold_limit // 64
    if grows and is_large:
        return b.decline("the layer's weights are shared or uniform, so the file would grow")
    return weights


def trained_weights(b: Builder, layer: Node) -> Tensor | None:
    """The same, if they may be rounded again. Hand-written ones can give exact sums."""
    weights = own_weights(b, layer)
    if weights and not b.context.origins.is_trained_layer(layer):
        return b.decline(NOT_TRAINED)
    return weights


def is_faster_alone(context: Context, layer: Node) -> bool:
    """Whether a CPU would run this MatMul more slowly if it were fused with its bias.

    oneDNN's fused kernel is quick for weights that it has reordered, which it does only for a
    Const. Large ones in a variable it reads up to half as fast as the plain kernel does.
    """
    workspace, target = context.workspace, context.target
    size = layer.inputs[1].type.size if layer.op.name == "MatMul" else None
    if not isinstance(size, int) or size < _LARGE_MATRIX or target.is_accelerator:
        return False
    if target.has(Feature.ONNX) or layer.inputs[1].dtype is dtypes.BFLOAT16:
        return False
    if not workspace.options.freeze:
        is_for_serving = workspace.keep_gradients or workspace.options.inference_only
        return is_for_serving and not workspace.is_frozen and not constant(layer.inputs[1])
    return stores_weights(context) and (not target.has(Feature.ONEDNN) or _has_batch_rows(layer))


def _has_batch_rows(product: Node) -> bool:
    """Whether it may well get one row first and more later, as a head or a decoding step does.

    oneDNN keeps the weights in the order for its first call, which is another for one row. It then
    reorders them in every later call.
    """
    rows = product.outputs[0].type.dims(2)[0]
    return rows is None or (isinstance(rows, Symbolic) and not symbols.is_product(rows))


def stores_weights(context: Context) -> bool:
    """Whether the model is frozen with more weights than a SavedModel will keep as constants."""
    workspace, options = context.workspace, context.workspace.options
    if stores_weights not in workspace.cache:
        is_large = options.freeze and constant_bytes(workspace.module) > options.constant_budget
        workspace.cache[stores_weights] = is_large
    return bool(workspace.cache[stores_weights])


def _allocate(b: Builder, like: Array) -> Array:
    """Room for new weights. NumPy asks for huge pages for large arrays only, and page faults cost
    more than the arithmetic, so weights are cut from blocks that are large."""
    if like.nbytes < _SMALL_BYTES:
        return np.empty(like.shape, like.dtype)
    cache, size = b.context.workspace.cache, -(-like.nbytes // 64) * 64
    block = cache.get(_allocate, ())
    block = block if len(block) >= size else np.empty(max(size, _BLOCK_BYTES), np.uint8)
    cache[_allocate] = block[size:]
    return np.ndarray(like.shape, like.dtype, block)


def times(b: Builder, weights: Tensor, scale: Array, bias: Array | float = 0) -> Tensor | None:
    """The scaled weights, unless one overflows, or underflows where no bias hides that."""
    array = weights.array
    dtype = array.dtype
    try:
        with np.errstate(all="raise"):
            return Tensor.of(np.multiply(array, scale.astype(dtype), out=_allocate(b, array)))
    except FloatingPointError:
        pass
    # Weight decay leaves nearly denormal weights in the dead channels of real networks.
    with np.errstate(all="ignore"):
        scaled, smallest = (array * scale).astype(dtype), np.finfo(dtype).tiny
    is_lost = (np.abs(scaled) < smallest) & (np.abs(array) >= smallest) & (scale != 0)
    is_missed = is_lost & (np.abs(bias) < _SMALLEST_HIDING_BIAS)
    if is_missed.any() or not np.isfinite(scaled).all():
        return b.decline("a scaled weight would overflow or vanish")
    return Tensor.of(scaled)


def is_pointwise(layer: Node) -> bool:
    """Whether it is a convolution that maps each position alone, and pads nothing."""
    op = layer.op
    if not isinstance(op, ForwardConvolution) or op.is_depthwise or op.padding == "EXPLICIT":
        return False
    window = layer.inputs[1].type.shape
    return window is not None and len(window) > 2 and set(window[:-2]) == {1}


def has_positions(op: Convolution, x: Value) -> bool:
    """Whether no spatial size can be 0. Kernels that pad an empty image may end the process."""
    sizes = x.type.dims(op.rank)[op.spatial] if x.type.rank == op.rank else (None,)
    return all(isinstance(size, int) and size > 0 for size in sizes)
