"""Drops the element shapes of lists that need none, as each replica would have to edit them."""

from __future__ import annotations

from graphwright.ops.lists import TensorListReserve, TensorListSetItem
from graphwright.rewrite import Builder, Context


def drop_needless(context: Context) -> None:
    """Leave the shape of a new list open if an element is set at once, which then tells it.

    The gradient of reading a list makes such a one in each iteration of a loop.
    """
    for node in [n for n in context.graph.nodes.values() if isinstance(n.op, TensorListReserve)]:
        user, (shape, length) = node.outputs[0].sole_user, node.inputs
        if user and isinstance(user.op, TensorListSetItem) and shape.type.rank is None:
            context.graph.set_inputs(node, [Builder(context, node).const(-1, shape.dtype), length])
