"""Multiplies a whole sequence by a loop's input weights at once, before the loop."""

from __future__ import annotations

import functools

from graphwright.ir import Function, Node, Taint, Tensor, dtypes
from graphwright.ops.numeric import FULL_FLOAT
from graphwright.passes.loops.recurrent.loop import Element, Loop
from graphwright.rewrite import (
    ROUNDING,
    Builder,
    Context,
    declare,
    edits,
)

HOIST_PROJECTION = declare(
    "hoist_projection",
    ROUNDING,
    "A recurrent cell's input projection becomes one MatMul before the loop.",
)


def hoist(loop: Loop) -> None:
    assert loop.body.body is not None
    reads = [node for node in loop.body.body.nodes.values() if node.op.name == "TensorListGetItem"]
    for read in reads if not (loop.node.role or loop.node.taints & Taint.FLOW) else ():
        element, product = loop.element(read.outputs[0]), _sole_reader(read)
        if (
            element
            and product
            and _is_only_read_by(loop, element, read)
            and _hoist(loop, element, read, product)
        ):
            return


def _sole_reader(node: Node) -> Node | None:
    value = node.outputs[0]
    return next(iter(value.users)) if value.has_one_use and not node.control_successors else None


def _is_only_read_by(loop: Loop, element: Element, read: Node) -> bool:
    """So the list may hold the products instead."""
    i, result = element.variable, loop.body.results[element.variable]
    users = loop.body.arguments[i].outputs[0].users
    is_returned = (
        user is result or (user.op.name == "Identity" and _sole_reader(user) is result)
        for user in users
        if user is not read
    )
    return all(is_returned) and not (
        loop.node.outputs[i].users or loop.cond.arguments[i].has_readers
    )


def _hoist(loop: Loop, element: Element, read: Node, product: Node) -> bool:
    context, sequence, op = loop.context, element.sequence, product.op
    weights = (
        loop.known(product.inputs[1])
        if op.name == "MatMul" and not op.attr("transpose_a")
        else None
    )
    if weights is None or weights.ndim != 2 or not weights.size or sequence.dtype not in FULL_FLOAT:
        return False
    weights = weights.T if op.attr("transpose_b") else weights
    if sequence.type.dims(3)[2] != len(weights) or not context.allows(HOIST_PROJECTION, [product]):
        return False
    reader, width = _sole_reader(product), weights.shape[1]
    bias = loop.known(reader.inputs[1]) if reader and reader.op.name == "BiasAdd" else None
    b = Builder(context, sequence.node if sequence.node.op.signature else loop.node)
    rows = b.MatMul(b.Reshape(sequence, b.indices([-1, len(weights)])), b.const(Tensor.of(weights)))
    if bias is not None:
        rows = b.BiasAdd(rows, b.const(Tensor.of(bias)))
    leading = b.Slice(b.Shape(sequence), b.indices([0]), b.indices([2]))
    projected = b.Reshape(rows, b.ConcatV2([leading, b.indices([width])], b.indices(0)))
    inputs = list(loop.node.inputs)
    inputs[element.variable] = b.TensorListFromTensor(projected, b.indices([-1, width]))
    last = reader if reader and bias is not None else product
    if not loop.rebuild(
        functools.partial(_read_products, context, read.name, last.name, width), inputs
    ):
        edits.remove_unused(context, b.created)
        return False
    context.record(HOIST_PROJECTION, loop.node)
    return True


def _read_products(
    context: Context, read_name: str, last_name: str, width: int, body: Function
) -> None:
    graph = body.body
    assert graph is not None
    read = graph.nodes[read_name]
    shape = graph.add(
        f"{read_name}/shape", context.workspace.ops.constant(Tensor.of([-1, width], dtypes.INT32))
    )
    graph.set_inputs(read, [*read.inputs[:2], *shape.outputs])
    graph.replace_uses(graph.nodes[last_name].outputs[0], read.outputs[0])
    # What the file said of their shapes no longer holds.
    for node in (read, read.inputs[0].node, *read.inputs[0].users):
        graph.set_extras(node, None)
