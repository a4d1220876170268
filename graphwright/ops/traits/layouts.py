"""Which operands of an op depend on the order of an image's axes, and which orders kernels take."""

from __future__ import annotations

import enum
from typing import NamedTuple

from graphwright.ir import Op, dtypes


class Result(enum.Enum):
    """What happens to an op's outputs when the axes of its images are reordered."""

    FIRST = enum.auto()
    """The first is an image, and is reordered too."""
    EACH = enum.auto()
    """All are images."""
    FEWER_AXES = enum.auto()
    """Some axes are gone, and the order of the others may change."""
    SHAPES = enum.auto()
    """Each has one element for each axis of an operand."""
    SAME = enum.auto()


class Ports(NamedTuple):
    """Operands by position."""

    images: tuple[int, ...] | None = (0,)
    """None stands for all but the one that holds axes."""
    vectors: tuple[int, ...] = ()
    """These have one row for each axis."""
    axes: int | None = None
    """This one holds numbers of axes."""
    result: Result = Result.FIRST
    exact: bool = True
    """Whether floats keep their bits in another order."""


def _each(names: str, ports: Ports) -> dict[str, Ports]:
    return dict.fromkeys(names.split(), ports)


_FILTER_GRADIENT = Ports((0, 2), result=Result.SAME, exact=False)

CONVOLUTIONS = {
    **_each("Conv Conv2D Conv3D DepthwiseConv2dNative", Ports(exact=False)),
    **_each(
        "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput",
        Ports((2,), (0,), exact=False),
    ),
    **_each(
        "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter",
        _FILTER_GRADIENT,
    ),
}
POOLS = {
    **_each("AvgPool AvgPool3D MaxPool MaxPool3D", Ports(exact=False)),
    **_each("AvgPoolGrad AvgPool3DGrad", Ports((1,), (0,), exact=False)),
    **_each(
        "MaxPoolGrad MaxPoolGradGrad MaxPool3DGrad MaxPool3DGradGrad", Ports((0, 1, 2), exact=False)
    ),
    **_each("MaxPoolGradV2 MaxPoolGradGradV2", Ports((0, 1, 2), (3, 4), exact=False)),
    "MaxPoolV2": Ports((0,), (1, 2), exact=False),
}
NORMS = {
    **_each("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3", Ports(exact=False)),
    **_each(
        "FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3", Ports((0, 1), exact=False)
    ),
}
BIASES = {"BiasAdd": Ports(), "BiasAddGrad": Ports(result=Result.SAME, exact=False)}
FORMATTED = {
    **CONVOLUTIONS,
    **POOLS,
    **NORMS,
    **BIASES,
    **_each("DepthToSpace SpaceToDepth", Ports()),
}
"""The ops that have a `data_format`."""
FUSED = frozenset(
    ("_FusedConv2D", "_FusedConv3D", "_FusedDepthwiseConv2dNative", "_FusedBatchNormEx")
)
"""These have one too, but what they fuse was chosen for one device and format."""
PER_AXIS_ATTRS = {"strides": 1, "ksize": 1, "dilations": 1, "explicit_paddings": 2}
"""How many numbers each holds for an axis."""

ELEMENTWISE = Ports(None)
_CARRIERS = {
    **_each("AddN ClipByValue Merge Select", ELEMENTWISE),
    **_each("ReluGrad Relu6Grad LeakyReluGrad", ELEMENTWISE),
    **_each(
        "EluGrad SeluGrad SoftplusGrad SoftsignGrad TanhGrad SigmoidGrad SqrtGrad RsqrtGrad",
        Ports(None, exact=False),
    ),
    **_each("Identity Snapshot StopGradient PreventGradient EnsureShape", Ports()),
    **_each("ZerosLike OnesLike Enter Exit NextIteration", Ports()),
    "FakeQuantWithMinMaxVars": Ports(exact=False),
    "Switch": Ports(result=Result.EACH),
    "Fill": Ports((), (0,)),
    **_each("BroadcastTo MirrorPad Pad PadV2 Tile", Ports((0,), (1,))),
    "Slice": Ports((0,), (1, 2)),
    "StridedSlice": Ports((0,), (1, 2, 3)),
    "StridedSliceGrad": Ports((4,), (0, 1, 2, 3)),
    "Concat": Ports(None, axes=0),
    "ConcatV2": Ports(None, axes=-1),
    "Split": Ports((1,), axes=0, result=Result.EACH),
    "SplitV": Ports((0,), axes=2, result=Result.EACH),
    "ReverseV2": Ports(axes=1),
    **_each("Cumsum Cumprod", Ports(axes=1, exact=False)),
    **_each(
        "Sum Mean Prod Max Min All Any ArgMax ArgMin",
        Ports(axes=1, result=Result.FEWER_AXES, exact=False),
    ),
    "Squeeze": Ports(result=Result.FEWER_AXES),
    "Transpose": Ports(axes=1, result=Result.SAME),
    **_each("Shape ShapeN", Ports(None, result=Result.SHAPES)),
    **_each("Rank Size", Ports(result=Result.SAME)),
    "L2Loss": Ports(result=Result.SAME, exact=False),
}
_PORTS = {**FORMATTED, **_CARRIERS}
_ROUNDED = Ports(None, exact=False)

_GPU_TYPES = (dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.FLOAT32)
_ONEDNN_OPS = frozenset((*CONVOLUTIONS, *POOLS, *NORMS, *BIASES)) - {
    "Conv",
    "MaxPoolV2",
    "MaxPoolGrad",
    "MaxPoolGradV2",
    "MaxPoolGradGrad",
    "MaxPoolGradGradV2",
    "MaxPool3DGrad",
    "MaxPool3DGradGrad",
}
"""oneDNN has the gradient of a MaxPool only beside its forward op, which rewrites may part."""


def ports(op: Op) -> Ports | None:
    """None if the op works in one order only, or is unknown."""
    if op.signature is None:
        return None
    if op.elementwise and op.name not in _PORTS:
        # A vectorized kernel may round the last few elements of a tensor in another way.
        return ELEMENTWISE if op.exact else _ROUNDED
    return _PORTS.get(op.name)


def is_channels_first(op: Op) -> bool:
    return op.attr("data_format") in ("NCHW", "NCDHW", "CHANNELS_FIRST", "NCHW_VECT_C")


def stated_rank(op: Op) -> int | None:
    """The rank of a formatted op's images, unless its kernels take several."""
    if op.name in BIASES or (op.name in NORMS and op.name.endswith("V3")):
        return None
    if op.name == "Conv":
        return len(op.attr("strides")) if op.attr("batch_dims") == 1 else None
    return 5 if "3D" in op.name else 4


def format_name(op: Op, rank: int, channels_first: bool) -> str:
    if op.name == "Conv":
        return "CHANNELS_FIRST" if channels_first else "CHANNELS_LAST"
    if rank == 4 or op.name in BIASES:
        return "NCHW" if channels_first else "NHWC"
    return "NCDHW" if channels_first else "NDHWC"


def cpu_takes_channels_first(op: Op) -> bool:
    """Whether TensorFlow's own CPU kernel does. That of a batch norm transposes inside."""
    if op.name in NORMS:
        return "Grad" not in op.name or bool(op.attr("is_training"))
    return op.name in BIASES


def onednn_takes_channels_first(op: Op) -> bool:
    is_plain = op.attr("T") is dtypes.FLOAT32 and op.attr("padding") != "EXPLICIT"
    if op.name in NORMS:
        return is_plain and cpu_takes_channels_first(op)
    return is_plain and op.name in _ONEDNN_OPS


def gpu_takes_channels_first(op: Op) -> bool:
    """An op without a GPU kernel would fall back on the CPU, and fail there."""
    return op.attr("T") in _GPU_TYPES
