"""Builds the nodes that give a value in another layout."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphwright.ir import Node, Shape, Taint, Tensor, Value
from graphwright.passes.layout.permutations import Permutation
from graphwright.passes.shapes import static_target
from graphwright.rewrite import Builder, constant, edits


def constant_like(b: Builder, old: Value, tensor: Tensor) -> Value:
    """Add a constant that is available in the same branch, frame and device as `old`."""
    is_constant = constant(old) is not None
    return _constant(
        b, tensor, list(old.node.controls) if is_constant else edits.anchors(b.context, [old])
    )


def image(b: Builder, value: Value, shape: Shape | None, perm: Permutation) -> Value:
    """Transpose a value. If it has fewer axes, it is first broadcast to all of them."""
    if (tensor := constant(value)) is not None:
        return constant_like(b, value, _transposed(tensor, perm))
    if value.node.taints & Taint.FRAME and edits.needs_anchor(value.node):
        value = b.Identity(value)
    # A constant gets into a loop frame by a control edge.
    frame = [value.node] if value.node.taints & Taint.FRAME else []

    def indices(numbers: Sequence[int] | int) -> Value:
        return _constant(b, Tensor.of(np.array(numbers, np.int32)), frame)

    if shape is not None and perm.moves_nothing(shape):
        target = static_target(perm.apply(perm.padded(shape)))
        if target is not None:
            return b.Reshape(value, indices(target))
    for _ in range(0 if shape is None else perm.rank - len(shape)):
        value = b.ExpandDims(value, indices(0))
    return b.Transpose(value, indices(perm.order))


def vector(b: Builder, value: Value, perm: Permutation) -> Value:
    """Reorder the rows of a value that has one for each axis."""
    tensor = constant(value)
    if tensor is not None and tensor.shape[:1] == (perm.rank,):
        return constant_like(b, value, Tensor.of(tensor.array[list(perm.order)], tensor.dtype))
    if b.root.op.name == "Conv2DBackpropInput" and value.type.shape != (perm.rank,):
        # It may hold the height and width alone, which this op tells at run time.
        source, target = ("NHWC", "NCHW") if perm.to_first else ("NCHW", "NHWC")
        return b.DataFormatVecPermute(value, src_format=source, dst_format=target)
    return b.Pack(perm.apply(b.Unpack(value, num=perm.rank).node.outputs))


def _constant(b: Builder, tensor: Tensor, controls: list[Node]) -> Value:
    context, root = b.context, b.root
    op = context.workspace.ops.constant(tensor)
    return edits.add(context, f"{root.name}/Const", op, (), controls, root.device).outputs[0]


def _transposed(tensor: Tensor, perm: Permutation) -> Tensor:
    padded = (1,) * (perm.rank - len(tensor.shape)) + tensor.shape
    shape = perm.apply(padded)
    while len(shape) > 1 and len(tensor.shape) < perm.rank and shape[0] == 1:
        shape = shape[1:]  # It was broadcast before, and still is. A bias is then a vector.
    if tensor.is_compact or perm.moves_nothing(padded):
        return Tensor(tensor.dtype, shape, tensor.stored)
    return Tensor.of(
        tensor.array.reshape(padded).transpose(perm.order).reshape(shape), tensor.dtype
    )
