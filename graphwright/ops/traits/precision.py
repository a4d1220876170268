"""How each op takes to 16-bit floats. An op that is not listed stays in float32, as do those
whose result jumps, such as comparisons, Floor and ArgMax."""

from __future__ import annotations

import enum
from collections.abc import Mapping

from graphwright.ir import Op, dtypes
from graphwright.ops.numeric import HALF


class Precision(enum.Enum):
    ALLOW = "allow"
    """Much faster in 16 bits, and accurate enough."""
    INFER = "infer"
    """Safe on the results of allowed ops, but not on those of denied ones."""
    CLEAR = "clear"
    """Does no arithmetic, so it adds no error."""
    DENY = "deny"
    """Its results may need the range or the precision of float32."""


ALLOW, INFER, CLEAR, DENY = Precision

_MEMBERS = {
    ALLOW: """
        MatMul BatchMatMul BatchMatMulV2 Einsum _FusedMatMul Conv Conv2D Conv3D
        Conv2DBackpropFilter Conv2DBackpropInput Conv3DBackpropFilterV2 Conv3DBackpropInputV2
        DepthwiseConv2dNative DepthwiseConv2dNativeBackpropFilter
        DepthwiseConv2dNativeBackpropInput BlockLSTM BlockLSTMV2 BlockLSTMGrad BlockLSTMGradV2
        LSTMBlockCell LSTMBlockCellGrad""",
    INFER: """
        Add AddV2 AddN Sub Mul RealDiv BiasAdd BiasAddV1 AvgPool AvgPoolGrad AvgPool3D AvgPool3DGrad
        Elu EluGrad Selu SeluGrad LeakyRelu LeakyReluGrad Sigmoid SigmoidGrad Tanh TanhGrad Softplus
        SoftplusGrad Softsign SoftsignGrad Erf Erfc Softmax Sqrt FusedBatchNorm FusedBatchNormV2
        FusedBatchNormV3 FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3""",
    CLEAR: """
        Identity Snapshot StopGradient PreventGradient EnsureShape Cast Enter Exit Merge Switch
        NextIteration Reshape Squeeze ExpandDims Transpose BroadcastTo Tile Fill ZerosLike OnesLike
        Concat ConcatV2 Pack Unpack Split SplitV Slice StridedSlice StridedSliceGrad Pad PadV2
        MirrorPad ReverseV2 ReverseSequence Gather GatherV2 GatherNd Select SelectV2 SpaceToDepth
        DepthToSpace SpaceToBatchND BatchToSpaceND ResizeNearestNeighbor Abs Neg Relu ReluGrad Relu6
        Relu6Grad Maximum Minimum Max Min ClipByValue MaxPool MaxPoolV2 MaxPoolGrad MaxPoolGradV2
        MaxPool3D Shape ShapeN Size Rank IdentityN""",
    DENY: """
        Exp Expm1 Sinh Cosh Pow Square SquaredDifference Rsqrt Reciprocal Inv Log Log1p LogSoftmax
        Sum Mean Prod Cumsum Cumprod L2Loss EuclideanNorm BiasAddGrad UnsortedSegmentSum
        SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits""",
}
_CLASSES = {name: kind for kind, names in _MEMBERS.items() for name in names.split()}

TENSOR_CORES_SINCE = {dtypes.FLOAT16: (7, 0), dtypes.BFLOAT16: (8, 0), dtypes.FLOAT32: (8, 0)}
"""The compute capability from which a GPU has them for each type."""
BOUNDING = frozenset(("Maximum", "Minimum", "ClipByValue"))
"""A huge constant is only a bound to these, and does not show in their results."""
WITH_WIDE_STATISTICS = {
    "FusedBatchNorm": "FusedBatchNormV2",
    "FusedBatchNormGrad": "FusedBatchNormGradV2",
}
"""The versions that take 16-bit images beside float32 statistics."""

_EXACT_IN_16_BITS = (dtypes.BOOL, dtypes.INT8, dtypes.UINT8, *HALF)


def class_of(op: Op, overrides: Mapping[str, str]) -> Precision | None:
    return Precision(overrides[op.name]) if op.name in overrides else _CLASSES.get(op.name)


def float32_attr(op: Op) -> str | None:
    """The attribute that makes the op work in float32."""
    if op.signature is None:
        return None
    if op.name == "IdentityN":
        return "T" if set(op.attrs["T"]) == {dtypes.FLOAT32} else None
    if op.name != "Cast":
        return next((key for key in ("T", "Tparams") if op.attr(key) is dtypes.FLOAT32), None)
    source, target = op.attr("SrcT"), op.attr("DstT")
    if target is dtypes.FLOAT32 and source in _EXACT_IN_16_BITS:
        return "DstT"
    return "SrcT" if source is dtypes.FLOAT32 and target in HALF else None
