"""Which steps each fused kernel takes after its bias. The registry does not tell."""

from __future__ import annotations

from graphwright.config import hardware
from graphwright.ir import Node, Op, Shape, dtypes
from graphwright.ops.control_flow import Enter
from graphwright.ops.convolution import Convolution
from graphwright.ops.fused import FusedProduct
from graphwright.ops.tables.kernels import kind_of
from graphwright.passes.arithmetic import layers
from graphwright.rewrite import Context, Feature

Steps = frozenset[tuple[str, ...]]


def _each(*names: str) -> Steps:
    return frozenset(tuple(name.split()) for name in names)


_FIRST_STEPS = ("BiasAdd", "FusedBatchNorm")
_BASIC = _each("", "Relu", "Relu6", "Elu", "LeakyRelu")
_RESIDUAL = _each("Add", "Add Relu")
_SQUASHING = _each("Tanh", "Sigmoid")
_BY_CUDNN = _SQUASHING | _each("GeluExact")
"""cuDNN compiles these when they first run, from Ampere on and for rows of an even length."""
_MAY_BE_EMPTY = "its weights may be empty, as their shape is not known, and the kernel fails then"
_AMPERE = (8, 0)
_F16, _F32, _F64 = dtypes.FLOAT16, dtypes.FLOAT32, dtypes.FLOAT64
_ACCEPTED: dict[tuple[str, str, dtypes.DType], Steps] = {
    # Each of these runs with oneDNN on or off.
    ("cpu", "Conv2D", _F32): _BASIC,
    ("cpu", "Conv2D", _F64): _BASIC,
    ("cpu", "MatMul", _F32): _BASIC | _SQUASHING,
    ("onednn", "Conv2D", _F32): _BASIC | _RESIDUAL | _each("_MklSwish"),
    ("onednn", "Conv3D", _F32): _BASIC | _RESIDUAL,
    ("onednn", "DepthwiseConv2dNative", _F32): _each("", "Relu", "Relu6", "Elu"),
    ("onednn", "MatMul", _F32): _BASIC | _SQUASHING | _each("GeluApproximate", "GeluExact", "Add"),
    ("gpu", "Conv2D", _F32): _each("Relu"),
    ("gpu", "Conv2D", _F16): _each("Relu"),
    ("gpu", "MatMul", _F32): _each("", "Relu", "GeluApproximate"),
    ("gpu", "MatMul", _F16): _each("", "Relu", "GeluApproximate") | _BY_CUDNN,
}


def runs_on_cpu(fused: Op, has_onednn: bool) -> bool:
    """Whether a CPU has a kernel for an op that is fused already."""
    if not isinstance(fused, FusedProduct):
        return has_onednn
    first, *steps = fused.attr("fused_ops") or ("",)
    key = "onednn" if has_onednn else "cpu", fused.product.name, fused.attr("T")
    is_known = first in _FIRST_STEPS and tuple(steps) in _ACCEPTED.get(key, ())
    return is_known and (has_onednn or fused.attr("data_format") in (None, "NHWC"))


def engine(context: Context, node: Node) -> str | None:
    """Whose kernels will run the node: cpu, onednn or gpu.

    None if XLA compiles it, or if it is placed elsewhere than the target.
    """
    workspace, function = context.workspace, context.function
    if not workspace.uses_device_kernels or context.is_compiled(node):
        return None
    if not context.target.includes(kind_of(node.device)):
        return None
    if function and function.name in workspace.off_target_functions:
        return None
    return "onednn" if context.target.has(Feature.ONEDNN) else context.target.device


def accepted(context: Context, layer: Node) -> Steps:
    """The steps that a fused kernel takes after this layer's bias, whatever the layer is fed."""
    if obstacle(context, layer):
        return frozenset()
    kind, op = engine(context, layer) or "", layer.op
    steps = _ACCEPTED[kind, op.name, op.attr("T")]
    if kind == "onednn" and op.attr("transpose_a"):  # oneDNN leaves it to the plain kernel.
        steps &= _ACCEPTED["cpu", "MatMul", _F32]
    if kind == "gpu" and op.name == "MatMul":
        is_aligned = all(isinstance(x[1], int) and x[1] % 2 == 0 for x in _matrices(layer))
        if not is_aligned or hardware.capability(context.target.hardware) < _AMPERE:
            steps -= _BY_CUDNN
    return steps


def obstacle(context: Context, layer: Node) -> str | None:
    """Say why no fused kernel takes this layer, if none does."""
    kind, name, dtype = engine(context, layer) or "", layer.op.name, layer.op.attr("T")
    if (kind, name, dtype) not in _ACCEPTED:
        return f"the target has no fused kernel for a {name} of {dtype}"
    return (_of_product if name == "MatMul" else _of_convolution)(layer, kind)


def _is_positive(size: object) -> bool:
    return isinstance(size, int) and size > 0


def _matrices(product: Node) -> list[Shape]:
    return [(x.type.rank == 2 and x.type.shape) or (None, None) for x in product.inputs]


def _of_product(layer: Node, kind: str) -> str | None:
    op, (a, b) = layer.op, _matrices(layer)
    inner, columns = b[::-1] if op.attr("transpose_b") else b
    has_terms = _is_positive(inner) or _is_positive(a[0 if op.attr("transpose_a") else 1])
    # A sum of no terms loses the bias. oneDNN ends the process on that, and on no columns.
    if not (has_terms and _is_positive(columns)):
        return _MAY_BE_EMPTY
    if kind != "gpu" and isinstance(layer.inputs[1].node.op, Enter):
        return "it is in a loop, and oneDNN would lay its weights out anew in each iteration"
    return None


def _of_convolution(layer: Node, kind: str) -> str | None:
    op, (image, filters) = layer.op, (x.type.shape for x in layer.inputs)
    assert isinstance(op, Convolution)
    if not filters or len(filters) < 2 or not all(map(_is_positive, filters)):
        return _MAY_BE_EMPTY
    if op.attr("padding") == "EXPLICIT" and not (
        op.name == "Conv2D" and layers.has_positions(op, layer.inputs[0])
    ):
        return "only a Conv2D on an image of known size is fused with explicit padding"
    if op.is_depthwise:
        return None
    depth = image[1 if op.is_channels_first else -1] if image and len(image) > 1 else None
    if depth != filters[-2]:
        known = "are" if isinstance(depth, int) else "are of unknown number, so they may be"
        return f"its input's channels {known} in groups, which no fused kernel takes"
    if kind == "cpu" and op.is_channels_first:
        return "the kernel takes channels last only"
    if kind == "gpu" and filters[:2] == (1, 1):
        return "cuDNN's kernel is slower for a 1x1 filter than the product that it would replace"
    return None
