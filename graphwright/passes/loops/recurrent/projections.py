"""Hoists a recurrent cell's input projection: one MatMul handles the whole sequence."""

from __future__ import annotations

import functools

from graphwright.ir import Function, Node, Taint, Tensor, dtypes
from graphwright.ops.numeric import FULL_FLOAT
from graphwright.passes.loops.recurrent.loop import Loop, SequenceRead
from graphwright.rewrite import ROUNDING, Builder, Context, declare, edits

HOIST_PROJECTION = declare(
    "hoist_projection", ROUNDING, "A cell's input projection becomes one MatMul before its loop."
)


def hoist(loop: Loop) -> None:
    """Replace one input sequence of the loop by its product with the weights, plus the bias."""
    reads = [node for node in loop.body.graph.nodes.values() if node.op.name == "TensorListGetItem"]
    for read in reads if not (loop.node.role or loop.node.taints & Taint.FLOW) else ():
        element, product = loop.element(read.outputs[0]), _only_successor(read)
        is_private = element and _is_only_read_by(loop, element, read)
        if element and product and is_private and _hoist(loop, element, read, product):
            return


def _only_successor(node: Node) -> Node | None:
    return None if node.control_successors else node.outputs[0].sole_user


def _is_only_read_by(loop: Loop, element: SequenceRead, read: Node) -> bool:
    """Whether nothing else sees the list, so that it may hold the products instead."""
    i, result = element.variable, loop.body.results[element.variable]
    users = loop.body.arguments[i].outputs[0].users
    is_returned = (
        user is result or (user.op.name == "Identity" and _only_successor(user) is result)
        for user in users
        if user is not read
    )
    is_read_elsewhere = loop.node.outputs[i].users or loop.cond.arguments[i].has_readers
    return all(is_returned) and not is_read_elsewhere


def _hoist(loop: Loop, element: SequenceRead, read: Node, product: Node) -> bool:
    context, sequence, op = loop.context, element.sequence, product.op
    is_projection = op.name == "MatMul" and not op.attr("transpose_a")
    weights = loop.constant(product.inputs[1]) if is_projection else None
    if weights is None or weights.ndim != 2 or not weights.size or sequence.dtype not in FULL_FLOAT:
        return False
    weights = weights.T if op.attr("transpose_b") else weights
    if sequence.type.dims(3)[2] != len(weights) or not context.allows(HOIST_PROJECTION, [product]):
        return False
    reader, width = _only_successor(product), weights.shape[1]
    bias = loop.constant(reader.inputs[1]) if reader and reader.op.name == "BiasAdd" else None
    b = Builder(context, sequence.node if sequence.node.op.signature else loop.node)
    rows = b.MatMul(b.Reshape(sequence, b.indices([-1, len(weights)])), b.const(Tensor.of(weights)))
    if bias is not None:
        rows = b.BiasAdd(rows, b.const(Tensor.of(bias)))
    leading = b.Slice(b.Shape(sequence), b.indices([0]), b.indices([2]))
    projected = b.Reshape(rows, b.ConcatV2([leading, b.indices([width])], b.indices(0)))
    inputs = list(loop.node.inputs)
    inputs[element.variable] = b.TensorListFromTensor(projected, b.indices([-1, width]))
    last = reader if reader and bias is not None else product
    edit = functools.partial(_read_products, context, read.name, last.name, width)
    if not loop.rebuild(edit, inputs):
        edits.remove_unused(context, b.created)
        return False
    context.record(HOIST_PROJECTION, loop.node)
    return True


def _read_products(
    context: Context, read_name: str, last_name: str, width: int, body: Function
) -> None:
    graph, read = body.graph, body.graph.nodes[read_name]
    dims = context.workspace.ops.constant(Tensor.of([-1, width], dtypes.INT32))
    shape = graph.add(f"{read_name}/shape", dims)
    graph.set_inputs(read, [*read.inputs[:2], *shape.outputs])
    graph.replace_uses(graph.nodes[last_name].outputs[0], read.outputs[0])
    # What the file said of their shapes no longer holds.
    for node in (read, read.inputs[0].node, *read.inputs[0].users):
        graph.set_extras(node, None)
