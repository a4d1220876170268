"""What each op makes of a rounding error in its operands."""

from __future__ import annotations

import enum
from typing import NamedTuple

from graphwright.ir import DType, Effect, Op, dtypes
from graphwright.ops.normalization import FusedBatchNorm
from graphwright.ops.numeric import HALF


class Response(enum.Enum):
    NONE = enum.auto()
    """The results do not depend on the operand's digits, as with Shape."""
    SMOOTH = enum.auto()
    """Each result is off about as much as one element is: arithmetic and data movement."""
    SUM = enum.auto()
    """Many elements go into each result, in an order that is the kernel's choice."""
    THRESHOLD = enum.auto()
    """A result jumps at a few values, as with Less and ArgMax, or may magnify the error."""
    EDGE = enum.auto()
    """The domain ends or has a pole, as that of Sqrt does at zero."""
    DIVISOR = enum.auto()
    """An edge at zero alone: away from it, a relative error stays as large as it is."""
    STEP = enum.auto()
    """A result jumps at many values, as with Floor, or tells any two apart, as with Equal."""


NONE, SMOOTH, SUM, THRESHOLD, EDGE, DIVISOR, STEP = Response


class Conditioning(NamedTuple):
    response: Response
    operands: tuple[int, ...] | None = None
    """The positions that it holds for, if not all. The others are smooth."""

    def at(self, position: int) -> Response:
        return self.response if self.operands is None or position in self.operands else SMOOTH


_MEMBERS = {
    Conditioning(NONE): "Shape ShapeN Size Rank ZerosLike OnesLike IsNan IsInf IsFinite",
    Conditioning(SMOOTH): """
        AddN BiasAdd BiasAddV1 ClipByValue Max Min MaxPool MaxPoolV2 MaxPool3D Softmax LogSoftmax
        TanhGrad SigmoidGrad SqrtGrad RsqrtGrad ReciprocalGrad SoftplusGrad SoftsignGrad EluGrad
        ResizeNearestNeighbor ConjugateTranspose DynamicPartition CheckNumerics CheckNumericsV2
        Print PlaceholderWithDefault RefIdentity GuaranteeConst DeepCopy _ListToArray _ArrayToList
        _Retval""",
    # A large angle has few digits after the point, and so has the difference of close numbers.
    Conditioning(THRESHOLD): "Sin Cos Sub SquaredDifference",
    Conditioning(THRESHOLD, (1,)): "ReluGrad Relu6Grad LeakyReluGrad SeluGrad CropAndResize",
    Conditioning(THRESHOLD, (0, 1)): "MaxPoolGrad MaxPool3DGrad",
    Conditioning(EDGE): """
        Sqrt Rsqrt Reciprocal Inv Log Log1p Tan Asin Acos Acosh Atanh Atan2 Angle Sign Erfinv Ndtri
        Lgamma Digamma""",
    Conditioning(EDGE, (0,)): "Pow",
    Conditioning(EDGE, (1,)): "Xlogy Xlog1py",
    Conditioning(DIVISOR, (1,)): "RealDiv Div DivNoNan Xdivy",
    Conditioning(STEP): """
        Floor Ceil Round Rint FloorDiv TruncateDiv FloorMod Mod TruncateMod Equal NotEqual Bitcast
        AsString Unique UniqueV2 UniqueWithCounts UniqueWithCountsV2 Range QuantizeV2
        UniformQuantize QuantizeAndDequantize QuantizeAndDequantizeV2 QuantizeAndDequantizeV3
        QuantizeAndDequantizeV4 FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars
        FakeQuantWithMinMaxVarsPerChannel""",
}
_LISTED = {name: kind for kind, names in _MEMBERS.items() for name in names.split()}

DEFINED_FOR_POSITIVES = frozenset(
    "Sqrt Rsqrt Reciprocal Inv Log Log1p Pow Xlogy Xlog1py RealDiv Div DivNoNan Xdivy".split()  # noqa: SIM905
)
"""The ops with an edge that no positive operand comes to."""


def is_inexact(dtype: DType) -> bool:
    return dtype.kind in ("float", "complex")


def is_container(dtype: DType) -> bool:
    """Whether values of this type hold tensors, as variables, queues and tensor lists do."""
    return dtype is dtypes.RESOURCE or dtype is dtypes.VARIANT or dtype.is_ref


def conditioning(op: Op) -> Conditioning:
    """An op of which too little is known counts as a threshold."""
    if op.signature is None:
        return Conditioning(THRESHOLD)
    if listed := _LISTED.get(op.name):
        return listed
    if op.name == "Exp" and op.attr("T").is_complex:  # The imaginary part is an angle.
        return Conditioning(THRESHOLD)
    if op.name == "Cast":
        return Conditioning(_of_cast(op.attr("SrcT"), op.attr("DstT")))
    if isinstance(op, FusedBatchNorm):
        return Conditioning(THRESHOLD if op.is_training else SMOOTH)
    if op.moves_data or op.effect is Effect.FLOW or not op.output_dtypes:
        return Conditioning(SMOOTH)
    if any(map(is_container, {*op.input_dtypes, *op.output_dtypes})):
        return Conditioning(SMOOTH)
    if not (op.can_run or op.callees or type(op).infer is not Op.infer) or not all(
        map(is_inexact, op.output_dtypes)
    ):
        return Conditioning(THRESHOLD)
    return Conditioning(SMOOTH if op.elementwise else SUM)


def _of_cast(source: DType, target: DType) -> Response:
    if not is_inexact(target):
        return STEP
    return THRESHOLD if target in HALF and source not in HALF else SMOOTH
