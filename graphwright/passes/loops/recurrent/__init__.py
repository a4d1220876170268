"""Speeds up loops that run a recurrent layer with constant weights over a sequence."""

from __future__ import annotations

from collections.abc import Iterator

from graphwright.ops.control_flow import LoopCond, While
from graphwright.passes.loops.recurrent import blocks, projections
from graphwright.passes.loops.recurrent.cells import recognize
from graphwright.passes.loops.recurrent.frames import FrameLoop
from graphwright.passes.loops.recurrent.loop import Loop
from graphwright.passes.loops.recurrent.whiles import WhileLoop
from graphwright.rewrite import Context, Feature


def rewrite(context: Context) -> None:
    """Give each recurrent loop block kernels, or else hoist its input projections."""
    # Python's gradient of a reloaded While relies on the layout of its loop variables.
    if context.workspace.reloadable and context.may_be_differentiated:
        return
    if context.target.has(Feature.ONNX):  # Its back end needs the cells in one piece.
        return
    if context.workspace.options.replicas > 1:  # Their results could not be split by batch.
        return
    for loop in loops(context):
        cells = recognize(loop) if blocks.has_device_kernels(loop) else []
        if not (blocks.use_kernels(loop, cells) or projections.shorten_steps(loop, cells)):
            projections.hoist(loop)


def loops(context: Context) -> Iterator[Loop]:
    """Yield each loop that may be edited, after those that it reads."""
    for node in [x for x in context.graph.ordered() if isinstance(x.op, While | LoopCond)]:
        context.check_time()
        kind = WhileLoop if isinstance(node.op, While) else FrameLoop
        if node.alive and (loop := kind.of(context, node)):
            yield loop
