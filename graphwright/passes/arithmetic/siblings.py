"""Layers that read the same input, such as attention's projections, become one wider layer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from graphwright.ir import Node, Taint
from graphwright.passes.arithmetic import layers
from graphwright.protos.rewriter_config_pb2 import RewriterConfig
from graphwright.rewrite import ROUNDING, Builder, Context, Feature, constant, declare, edits
from graphwright.rewrite.matchers import may_look_through

MERGE_SIBLING_LAYERS = declare(
    "merge_sibling_layers",
    ROUNDING,
    "Layers that read one input become one wider layer and a Split.",
)


def merge(context: Context) -> None:
    """Merge each group of sibling layers."""
    options = context.workspace.options
    # All siblings' results are then in memory at once.
    saves_memory = options.config.memory_optimization > RewriterConfig.MANUAL
    if saves_memory or options.memory_limit is not None:
        return
    is_wide = context.target.has(Feature.WIDE_CONVOLUTIONS)
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    for node in context.graph.nodes.values():
        name = node.op.name
        if (name == "MatMul" or (is_wide and name == "Conv2D")) and len(node.inputs[0].users) > 1:
            weights = constant(node.inputs[1])
            if weights is not None and _is_free(node) and not node.op.attr("transpose_b"):
                kind = node.op.equivalent, node.device, weights.shape[:-1]
                groups[node.inputs[0], kind, _fitting_bias(node) is None].append(node)
    for nodes in groups.values():
        if len(nodes) > 1 and context.allows(MERGE_SIBLING_LAYERS, nodes):
            _merge(context, nodes)


def _is_free(node: Node) -> bool:
    is_tainted = node.taints & (Taint.FLOW | Taint.MUTABLE)
    return not (node.role or node.controls or node.control_successors or is_tainted)


def _fitting_bias(layer: Node) -> Node | None:
    reader, shape = layers.bias_add_of(layer), layer.outputs[0].type.shape
    if reader is None or not shape or not (_is_free(reader) and may_look_through(reader, layer)):
        return None
    fits = reader.inputs[1].type.shape == (shape[layers.channel_axis(layer)],)
    return reader if fits and reader.op.attr("data_format") == layers.bias_format(layer) else None


def _merge(context: Context, nodes: list[Node]) -> None:
    first = nodes[0]
    b, x, axis = Builder(context, first), first.inputs[0], layers.channel_axis(first)
    weights = [tensor.array for node in nodes if (tensor := layers.own_weights(b, node))]
    if len(weights) < len(nodes) or x.node.taints & Taint.MUTABLE:
        return
    may_be_grouped = x.type.shape is None or x.type.shape[axis] != weights[0].shape[-2]
    if may_be_grouped and first.op.name != "MatMul":
        return
    merged = b.apply(first.op, x, b.const(np.concatenate(weights, -1)))
    if biases := [bias for bias in map(_fitting_bias, nodes) if bias]:
        vectors = [tensor.array for bias in biases if (tensor := constant(bias.inputs[1]))]
        merged = b.apply(biases[0].op, merged, b.const(np.concatenate(vectors)))
    widths = b.indices([each.shape[-1] for each in weights])
    parts = b.SplitV(merged, widths, b.indices(axis), num_split=len(nodes)).node.outputs
    for last, part in zip(biases or nodes, parts, strict=True):
        edits.replace_with_value(context, last, part)
    context.record(MERGE_SIBLING_LAYERS, *nodes)
