"""Gives constant axes to the sums in a broadcast's gradient, where only a run knows the axes.

That is so when two feeds each have a length, and one of them may be 1. With unknown axes, a sum
would need the whole batch.
"""

from __future__ import annotations

from graphwright.ir import Node, Role, Value
from graphwright.ops.measuring import BroadcastGradientArgs
from graphwright.rewrite import Builder, Context, edits


def fix_axes(context: Context) -> None:
    """Rewrite each Reshape(Sum(gradient, BroadcastGradientArgs(...)), shape) of known ranks."""
    nodes = context.graph.ordered()
    for axes in [x for n in nodes if isinstance(n.op, BroadcastGradientArgs) for x in n.outputs]:
        for total in [n for n in axes.users if n.op.name == "Sum" and not n.role & Role.OPAQUE]:
            for reshape in [n for n in total.readers() if n.op.name == "Reshape"]:
                if summed := _summed(Builder(context, total), total, axes):
                    operands = [summed, reshape.inputs[1]]
                    controls = [*reshape.controls, *total.controls]
                    edits.replace_op(context, reshape, reshape.op, operands, controls)


def _summed(b: Builder, total: Node, axes: Value) -> Value | None:
    """Cut each doubtful axis into the operand's own size and the rest, and sum over the rest."""
    gradient, own, other = (
        total.inputs[0],
        *(axes.node.inputs[i] for i in (axes.index, ~axes.index)),
    )
    full, mine, width = gradient.type.shape, own.type.items, other.type.size
    if not full or mine is None or not isinstance(width, int) or max(len(mine), width) > len(full):
        return None
    padded = (*[1] * (width - len(mine)), *mine)
    shape, sizes, summed = b.Shape(gradient, out_type=own.dtype), list[Value](), list[int]()

    def entry(vector: Value, position: int) -> Value:
        return b.GatherV2(vector, b.indices(position), b.indices(0))

    for axis, dim in enumerate(full):
        size = entry(shape, axis)
        if axis < len(padded) and padded[axis] != dim:
            if padded[axis] != 1:
                sizes.append(kept := entry(own, axis - len(padded) + len(mine)))
                size = b.FloorDiv(size, b.Maximum(kept, b.const(1, own.dtype)))
            summed.append(len(sizes))
        sizes.append(size)
    return b.Sum(b.Reshape(gradient, b.Pack(sizes)), b.indices(summed), keep_dims=False)
