"""How much work each op does, and which buffers it needs. These are estimates: no rewrite's
correctness may rest on them. An unknown size counts as 1."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Sequence

from graphwright.ir import DType, Op, Shape, TensorType, dtypes
from graphwright.ops.elementwise import Gradient
from graphwright.ops.reductions import Reduction

Types = Sequence[TensorType]

MOST = 2**63 - 1
"""Counts stop here, so that they fit a report and a float."""

SWAP_OUT, SWAP_IN = "_CopyFromGpuToHost", "_CopyFromHostToGpu"


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


VIEWS = _names("""
    Identity IdentityN RefIdentity StopGradient PreventGradient EnsureShape Reshape Squeeze
    ExpandDims Bitcast Switch RefSwitch _SwitchN Merge RefMerge Enter RefEnter Exit RefExit
    NextIteration RefNextIteration LoopCond TensorListSetItem _Retval""")
"""Their result is the buffer of an operand."""

RESIDENT = _names("Const HostConst Variable VariableV2 VarHandleOp ReadVariableOp _Arg")
"""Their result is in memory before the graph runs, and stays there."""

MEASURING = _names("Shape ShapeN Size Rank VariableShape TensorListLength")
"""They read no element of their operand."""

_FREE = VIEWS | RESIDENT | MEASURING | _names("NoOp Placeholder PlaceholderV2 TensorListReserve")
_PICKING = _names("""
    Gather GatherV2 GatherNd ResourceGather Slice StridedSlice TensorListGetItem""")
_COPYING = _names("""
    Concat ConcatV2 Pack Unpack Split SplitV Pad PadV2 MirrorPad Tile BroadcastTo Fill ZerosLike
    OnesLike Transpose Cast Snapshot Assign AssignVariableOp TensorListStack TensorListFromTensor
    """) | {SWAP_OUT, SWAP_IN}
_OVERWRITING = _names("AddN BiasAdd LeakyRelu LeakyReluGrad Softmax LogSoftmax Select SelectV2")
_FLOPS_PER_ELEMENT = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "SoftmaxCrossEntropyWithLogits"), 5),
    **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), 4),
    **dict.fromkeys(("FusedBatchNormGrad", "FusedBatchNormGradV2", "FusedBatchNormGradV3"), 8),
}
_OPAQUE_WIDTHS = {13: 4, 15: 2, 16: 2}  # qint32, qint16, quint16; other opaque types take a byte.


def _size(shape: Shape | None) -> int:
    return min(MOST, math.prod(max(dim, 0) for dim in shape or () if isinstance(dim, int)))


def elements(tensor: TensorType) -> int:
    return _size(tensor.shape)


def nbytes(tensor: TensorType) -> int:
    """A list counts as its elements; a resource handle as nothing."""
    if tensor.dtype is dtypes.VARIANT and tensor.held:
        return nbytes(tensor.held)
    return elements(tensor) * _width(tensor.dtype)


@functools.cache
def _width(dtype: DType) -> int:
    if dtype is dtypes.BFLOAT16:
        return 2
    if dtype in (dtypes.RESOURCE, dtypes.VARIANT):
        return 0
    return _OPAQUE_WIDTHS.get(dtype.code, 1) if dtype.numpy is None else dtype.numpy.itemsize


def is_sized(tensor: TensorType) -> bool:
    shape = tensor.shape
    return not _width(tensor.dtype) or (shape is not None and all(type(d) is int for d in shape))


def may_overwrite_operand(op: Op) -> bool:
    """Whether TensorFlow's kernel puts its result in an operand that nothing else needs."""
    is_pointwise = op.elementwise or isinstance(op, Gradient)
    return (is_pointwise and op.name != "Cast") or op.name in _OVERWRITING


def is_cheap(op: Op) -> bool:
    """Whether it does a few operations for each element, unlike a product or a convolution."""
    return op.has_kernel and not is_product(op)


def is_product(op: Op) -> bool:
    return _family(op.name) in _MULTIPLY_ADDS


def _dim(tensor: TensorType, axis: int) -> int:
    shape = tensor.shape or ()
    return _size((shape[axis],)) if len(shape) >= -axis else 1


def _matrix_product(op: Op, inputs: Types, out: TensorType) -> int:
    flip_a = op.attr("transpose_a") or op.attr("adj_x")
    flip_b = op.attr("transpose_b") or op.attr("adj_y")
    inner = max(_dim(inputs[0], -2 if flip_a else -1), _dim(inputs[1], -1 if flip_b else -2))
    return elements(out) * inner


def _einsum(op: Op, inputs: Types, out: TensorType) -> int:
    terms, _, kept = str(op.attr("equation")).partition("->")
    summed: dict[str, int] = {}
    for term, operand in zip(terms.split(","), inputs, strict=False):
        shape, (before, _, after) = operand.shape or (), term.partition("...")
        ends = [*zip(before, shape, strict=False), *zip(after[::-1], shape[::-1], strict=False)]
        summed.update((name, dim) for name, dim in ends if name not in kept and type(dim) is int)
    return elements(out) * _size(tuple(summed.values()))


def _sliding(image: TensorType, filters: TensorType, channel_axes: int = 1) -> int:
    """Each element of the convolution's result takes the filter's other axes."""
    return elements(image) * _size((filters.shape or ())[:-channel_axes])


def _recurrent(x: TensorType, *weights: TensorType) -> int:
    return _size((x.shape or ())[:-1]) * sum(map(elements, weights))


_MULTIPLY_ADDS: dict[str, Callable[[Op, Types, TensorType], int]] = {
    "MatMul": _matrix_product,
    "BatchMatMul": _matrix_product,
    "Einsum": _einsum,
    "Conv": lambda _, x, out: _sliding(out, x[1]),
    "ConvBackpropInput": lambda _, x, out: _sliding(x[2], x[1]),
    "ConvBackpropFilter": lambda _, x, out: _sliding(x[2], out),
    "DepthwiseConv2dNative": lambda _, x, out: _sliding(out, x[1], 2),
    "DepthwiseConv2dNativeBackpropInput": lambda _, x, out: _sliding(x[2], x[1], 2),
    "DepthwiseConv2dNativeBackpropFilter": lambda _, x, out: _sliding(x[2], out, 2),
    "BlockLSTM": lambda _, x, out: _recurrent(x[1], x[4]),
    "LSTMBlockCell": lambda _, x, out: _recurrent(x[0], x[3]),
    "GRUBlockCell": lambda _, x, out: _recurrent(x[0], x[2], x[3]),
}


@functools.cache
def _family(name: str) -> str:
    """Versions, ranks and fused kernels count alike."""
    return re.sub(r"^_(Mkl)?(Native)?(Fused)?|(?<=Conv)[23]D|V\d$", "", name)


def flops(op: Op, inputs: Types, outputs: Types) -> int:
    """A multiply-add counts as two; any other function of an element, as one."""
    name = op.name
    if name in _FREE or name in _PICKING or name in _COPYING or op.moves_data:
        return 0
    if op.signature is None or not inputs:
        return 0
    if count := _MULTIPLY_ADDS.get(_family(name)):
        return 2 * count(op, inputs, outputs[0])
    if name.endswith(("Pool", "Pool3D")) and (window := op.attr("ksize")):
        return elements(outputs[0]) * _size(window)
    if name == "AddN":
        return elements(outputs[0]) * (len(inputs) - 1)
    largest = max(map(elements, inputs[:1] if isinstance(op, Reduction) else (*inputs, *outputs)))
    return largest * _FLOPS_PER_ELEMENT.get(name, 1)


def bytes_moved(op: Op, inputs: Types, outputs: Types) -> int:
    """Each operand is read once and each result written once."""
    if op.name in _FREE:
        return 0
    written = sum(map(nbytes, outputs))
    return written + (written if op.name in _PICKING else sum(map(nbytes, inputs)))


def likely_types(op: Op, inputs: Types) -> Types | None:
    """Results that inference cannot promise, but that are right in nearly every graph."""
    name = op.name.removeprefix("Ref")
    if op.signature is None or not inputs:
        return None
    first = inputs[0]
    if name in ("NextIteration", "LoopCond", SWAP_OUT, SWAP_IN):
        return [first]
    if name == "Exit":
        return [first._replace(items=None)]
    if name == "Merge":
        ranked = next((tensor for tensor in inputs if tensor.shape is not None), first)
        return [ranked, TensorType(dtypes.INT32, ())]
    found = _list_type(op, inputs) if name.startswith("TensorList") else None
    return None if found is None else [found]


def _list_type(op: Op, inputs: Types) -> TensorType | None:
    """A list holds the tensor that stacking it would give."""
    first, dtype = inputs[0], op.attr("element_dtype")
    held = first.held.shape if first.held else None
    match op.name.removeprefix("TensorList"):
        case "FromTensor":
            shape = first.shape
        case "Reserve":
            element = first.ints or () if first.rank == 1 else ()
            shape = ((inputs[1].ints or (None,))[0], *(d if d >= 0 else None for d in element))
        case "SetItem" if held and inputs[2].shape is not None:
            shape = (held[0], *inputs[2].shape)
        case "GetItem" if held:
            return TensorType(dtype, held[1:])
        case "Stack" if held:
            return TensorType(dtype, held)
        case _:
            return None
    return TensorType(dtypes.VARIANT, (), held=TensorType(dtype, shape))
