"""Quantization to 8 bits, with the ranges that calibration has found. See docs/precision.md.

`layers` and `sites` find what may change, `planning` what will, `ranges` and `weights` the numbers,
and `rewriting` edits the graph in the spelling of `for_onednn` or `for_onnx`.
"""

from __future__ import annotations

from graphwright.analysis.calibration import Calibration, Choice
from graphwright.ir import dtypes
from graphwright.ops.families import Contraction
from graphwright.passes.quantization.for_onednn import OneDnnSpelling
from graphwright.passes.quantization.for_onnx import OnnxSpelling
from graphwright.passes.quantization.layers import Layer, table_of
from graphwright.passes.quantization.planning import Plan
from graphwright.passes.quantization.rewriting import Rewriter
from graphwright.passes.quantization.sites import Sites
from graphwright.passes.quantization.spelling import Spelling
from graphwright.rewrite import LOSSY, Context, Feature, declare

QUANTIZE_LAYER = declare(
    "quantize_layer", LOSSY, "A product or a convolution with constant weights computes in int8."
)
MOVE_LEVELS = declare(
    "move_levels", LOSSY, "A pool, a Pad or a concat between such layers works on their 8 bits."
)
QUANTIZE_TABLE = declare("quantize_table", LOSSY, "Embeddings are stored as int8.")


def run(context: Context) -> None:
    """Quantize the layers that have statistics, and that the error budget allows."""
    calibration = context.workspace.calibration
    assert calibration is not None
    if context.function:
        for node in context.graph.nodes.values():
            if isinstance(node.op, Contraction):
                context.skip(node, "it is in a loop, a branch or another function")
        return
    spelling: Spelling = OnnxSpelling() if context.target.has(Feature.ONNX) else OneDnnSpelling()
    sites = Sites(context.graph, calibration)
    if not context.allows(MOVE_LEVELS):
        sites.movers.clear()
    chosen = _chosen(context, sites, calibration)
    plan = Plan(sites, chosen, spelling.rounds_convolutions)
    if context.target.has(Feature.ONEDNN) and (staying := {x.node for x in plan.unprofitable()}):
        for node in (layer.node for layer in chosen if layer.node in staying):
            context.skip(node, "it is too small to repay its conversions")
        plan = Plan(sites, [x for x in chosen if x.node not in staying], rounds_convolutions=False)
    tables = {node: table_of(node) for node in sites.order if context.allows(QUANTIZE_TABLE)}
    layers, rewriter = {x.nodes[-1]: x for x in plan.layers}, Rewriter(context, plan, spelling)
    for node in sites.order:
        if layer := layers.get(node):
            calibration.made.add(layer.choice)
            rewriter.layer(layer)
            context.record(QUANTIZE_LAYER, node)
        elif operands := plan.movers.get(node):
            rewriter.mover(node, operands)
            context.record(MOVE_LEVELS, node)
    for node, table in tables.items():
        if table and (choice := Choice(table, dtypes.INT8)) not in calibration.withdrawn:
            calibration.made.add(choice)
            rewriter.lookup(node, table)
            context.record(QUANTIZE_TABLE, node)


def _chosen(context: Context, sites: Sites, calibration: Calibration) -> list[Layer]:
    for node, reason in sites.obstacles.items():
        context.skip(node, reason)
    chosen = []
    for layer in sites.layers if context.allows(QUANTIZE_LAYER) else ():
        if not sites.is_calibrated(layer):
            context.skip(
                layer.node, "the samples do not reach it, or give values that are not finite"
            )
        elif layer.choice not in calibration.withdrawn:
            chosen.append(layer)
    return chosen
