"""Keeps a gradient of zeros from turning into None in a function that Python will reload.

A variable that only an untaken branch reads has the gradient zero, so its momentum and its decay
still apply. Once that branch is removed, nothing would link the variable to the results.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from graphwright.analysis.gradients import GradientFlow
from graphwright.ir import DType, Function, dtypes
from graphwright.rewrite import Builder, Context
from graphwright.rewrite.observing import HaltError


@contextlib.contextmanager
def kept(context: Context) -> Iterator[None]:
    """Around the passes over a function: gradients then reach the arguments that they did."""
    function = context.function
    if function is None or not (context.workspace.reloadable and context.may_be_differentiated):
        yield
        return
    cache = context.workspace.cache
    flow = cache[kept] = cache.get(kept) or GradientFlow(context.workspace.module)
    before = flow.gradient_types(function)
    try:
        yield
    except HaltError:  # The graph so far is the result.
        _link(context, function, before, flow)
        raise
    _link(context, function, before, flow)


def _link(
    context: Context, function: Function, before: dict[int, DType], flow: GradientFlow
) -> None:
    """Subtracts an empty sum of each lost argument from a result, which keeps the result's bits."""
    lost = sorted(before.keys() - flow.reached_arguments(function))
    reader = next((node for node in function.results if node.inputs[0].dtype.is_float), None)
    if not lost or reader is None:
        return
    b = Builder(context, reader)
    if reader.inputs[0].node.op.name == "Identity":  # Python expects it just before the result.
        reader = reader.inputs[0].node
    result, zero = reader.inputs[0], b.indices([0])
    for index in lost:
        x = function.arguments[index].outputs[0]
        if x.dtype is dtypes.RESOURCE:
            x = b.ReadVariableOp(x, dtype=before[index])
        nothing = b.Sum(b.Slice(b.Reshape(x, b.indices([-1])), zero, zero), zero)
        result = b.Sub(result, b.Cast(nothing, DstT=result.dtype))
    for node in b.created:  # A result's own name is not one that a node may have.
        context.graph.rename(node, context.graph.unique_name(f"zero_gradient/{node.op.name}"))
    context.graph.set_inputs(reader, [result])
