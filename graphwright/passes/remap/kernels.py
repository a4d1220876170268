"""Which steps each fused kernel takes after its bias. The registry does not tell."""

from __future__ import annotations

from graphwright.ir import Node, Op, dtypes
from graphwright.ops.traits.kernels import kind_of
from graphwright.options import Options

Steps = frozenset[tuple[str, ...]]


def _each(*names: str) -> Steps:
    return frozenset(tuple(name.split()) for name in names)


_BASIC = _each("", "Relu", "Relu6", "Elu", "LeakyRelu")
_RESIDUAL = _each("Add", "Add Relu")
_SQUASHING = _each("Tanh", "Sigmoid")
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
    ("gpu", "MatMul", _F16): _each("", "Relu", "GeluApproximate", "GeluExact") | _SQUASHING,
}


def runs_on_cpu(fused: Op, has_onednn: bool) -> bool:
    """For an op that is fused already."""
    if fused.name == "_FusedBatchNormEx":
        return has_onednn
    first, *steps = fused.attr("fused_ops") or ("",)
    key = "onednn" if has_onednn else "cpu", fused.name.removeprefix("_Fused"), fused.attr("T")
    is_known = first in ("BiasAdd", "FusedBatchNorm") and tuple(steps) in _ACCEPTED.get(key, ())
    return is_known and (has_onednn or fused.attr("data_format") in (None, "NHWC"))


def engine(node: Node, options: Options) -> str | None:
    """cpu, onednn or gpu. A node that is placed elsewhere than the target has none."""
    if options.target not in ("cpu", "gpu") or kind_of(node.device) not in (None, options.target):
        return None
    return "onednn" if options.onednn else options.target


def accepted(layer: Node, options: Options) -> Steps:
    op, kind = layer.op, engine(layer, options)
    filters, image = layer.inputs[1].type.shape, layer.inputs[0].type.shape
    if op.name.startswith("Conv"):
        is_first = op.attr("data_format").startswith("NC")
        # No fused kernel takes channels in groups.
        if (
            not (filters and image and isinstance(filters[-2], int))
            or image[1 if is_first else -1] != filters[-2]
        ):
            return frozenset()
        # cuDNN's kernel is slower for a 1x1 filter than the matrix product that it replaces.
        if (kind == "cpu" and is_first) or (kind == "gpu" and filters[:2] == (1, 1)):
            return frozenset()
    if op.attr("padding") == "EXPLICIT" and op.name != "Conv2D":
        return frozenset()
    return _ACCEPTED.get((kind or "", op.name, op.attr("T")), frozenset())
