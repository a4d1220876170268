"""Makes the nodes that give a value in another layout."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphwright.ir import Node, Shape, Taint, Tensor, Value
from graphwright.passes.layout.turns import Turn
from graphwright.passes.shapes import static_target
from graphwright.rewrite import Builder, constant, edits


def in_place_of(b: Builder, old: Value, tensor: Tensor) -> Value:
    """A constant that is there when, where and only if `old` is."""
    is_constant = constant(old) is not None
    return _held(
        b, tensor, list(old.node.controls) if is_constant else edits.anchors(b.context, [old])
    )


def image(b: Builder, value: Value, shape: Shape | None, turn: Turn) -> Value:
    """The turned value. If it has fewer axes, it is first broadcast to all of them."""
    if (tensor := constant(value)) is not None:
        return in_place_of(b, value, _turned_tensor(tensor, turn))
    if value.node.taints & Taint.FRAME and edits.needs_anchor(value.node):
        value = b.Identity(value)
    # A constant gets into a loop frame by a control edge.
    frame = [value.node] if value.node.taints & Taint.FRAME else []

    def indices(numbers: Sequence[int] | int) -> Value:
        return _held(b, Tensor.of(np.array(numbers, np.int32)), frame)

    if shape is not None and turn.moves_nothing(shape):
        target = static_target(turn.apply(turn.padded(shape)))
        if target is not None:
            return b.Reshape(value, indices(target))
    for _ in range(0 if shape is None else turn.rank - len(shape)):
        value = b.ExpandDims(value, indices(0))
    return b.Transpose(value, indices(turn.order))


def vector(b: Builder, value: Value, turn: Turn) -> Value:
    """The value with its rows, one for each axis, in the new order."""
    tensor = constant(value)
    if tensor is not None and tensor.shape[:1] == (turn.rank,):
        return in_place_of(b, value, Tensor.of(tensor.array[list(turn.order)], tensor.dtype))
    if b.root.op.name == "Conv2DBackpropInput" and value.type.shape != (turn.rank,):
        # It may hold the height and width alone, which this op tells at run time.
        source, target = ("NHWC", "NCHW") if turn.to_first else ("NCHW", "NHWC")
        return b.DataFormatVecPermute(value, src_format=source, dst_format=target)
    return b.Pack(turn.apply(b.Unpack(value, num=turn.rank).node.outputs))


def _held(b: Builder, tensor: Tensor, controls: list[Node]) -> Value:
    context, root = b.context, b.root
    op = context.workspace.ops.constant(tensor)
    return edits.add(context, f"{root.name}/Const", op, (), controls, root.device).outputs[0]


def _turned_tensor(tensor: Tensor, turn: Turn) -> Tensor:
    padded = (1,) * (turn.rank - len(tensor.shape)) + tensor.shape
    shape = turn.apply(padded)
    while len(shape) > 1 and len(tensor.shape) < turn.rank and shape[0] == 1:
        shape = shape[1:]  # It was broadcast before, and still is. A bias is then a vector.
    if tensor.is_compact or turn.moves_nothing(padded):
        return Tensor(tensor.dtype, shape, tensor.stored)
    return Tensor.of(
        tensor.array.reshape(padded).transpose(turn.order).reshape(shape), tensor.dtype
    )
