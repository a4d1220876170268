"""One element-wise function applied to every part of a Concat or Split is applied once instead."""

from __future__ import annotations

from graphwright.analysis.effects import reads_mutable
from graphwright.ir import Node, Value
from graphwright.ops.bias import BiasAdd
from graphwright.ops.joining import Splitting
from graphwright.ops.normalization import FusedBatchNorm
from graphwright.rewrite import (
    ROUNDING,
    Builder,
    Context,
    Feature,
    Replacement,
    declare,
    edits,
    may_look_through,
    rule,
)

FUNCTION_BEFORE_SPLIT = declare(
    "function_before_split", ROUNDING, "One function of all parts of a Split is applied before it."
)


def _share_a_function(nodes: list[Node], root: Node) -> bool:
    op = nodes[0].op
    is_unary = op.elementwise and op.input_count == 1
    if len(nodes) < 2 or not is_unary or op.output_dtypes != (nodes[0].inputs[0].dtype,):
        return False
    if any(node.role or node.controls or node.control_successors for node in nodes):
        return False
    return all(n.op.equivalent is op.equivalent and may_look_through(n, root) for n in nodes)


@rule("ConcatV2(*parts, axis)", ROUNDING)
def function_after_concat(b: Builder, parts: list[Value], axis: Value) -> Replacement:
    """Concat(f(a), f(b))  ->  f(Concat(a, b)), unless the target fuses f with the layer before."""
    nodes = [part.node for part in parts]
    if not (parts and all(p.has_one_use for p in parts) and _share_a_function(nodes, b.root)):
        return None
    operands = [node.inputs[0] for node in nodes]
    fuses = b.context.target.has(Feature.FUSED_KERNELS)
    if fuses and any(isinstance(x.node.op, BiasAdd | FusedBatchNorm) for x in operands):
        return None
    return b.apply(nodes[0].op, b.ConcatV2(operands, axis))


def apply_functions_before_splits(context: Context) -> None:
    """f(a), f(b) for a, b in Split(x)  ->  Split(f(x)). It has many roots, so it has no pattern."""
    graph = context.graph
    for split in [node for node in graph.nodes.values() if isinstance(node.op, Splitting)]:
        while _is_followed_by_one_function(split):
            assert isinstance(split.op, Splitting)
            readers, data = split.readers(), split.op.data_operand
            # Vectorized kernels treat the last few elements apart.
            if not context.allows(FUNCTION_BEFORE_SPLIT, readers):
                break
            op, operands = readers[0].op, list(split.inputs)
            name = f"{split.name}/{op.name}"
            applied = edits.add(context, name, op, [operands[data]], split.controls, split.device)
            operands[data] = applied.outputs[0]
            graph.set_inputs(split, operands)
            for part, reader in zip(split.outputs, readers, strict=True):
                graph.replace_uses(reader.outputs[0], part)
                graph.remove(reader)
            context.record(FUNCTION_BEFORE_SPLIT, split)


def _is_followed_by_one_function(split: Node) -> bool:
    if not split.outputs or not may_look_through(split, split) or reads_mutable(split):
        return False
    if not all(part.has_one_use for part in split.outputs):
        return False
    # Inference may know an integer part's elements, which this edit would change.
    return split.outputs[0].dtype.is_float and _share_a_function(split.readers(), split)
