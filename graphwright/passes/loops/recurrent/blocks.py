"""Replaces a recognized cell, or its whole loop, by TensorFlow's block kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from graphwright.analysis import compilation
from graphwright.ir import Array, Effect, Function, Taint, Tensor, Value, dtypes, shapes
from graphwright.ops.traits.kernels import has_kernel
from graphwright.passes.loops.recurrent import cells
from graphwright.passes.loops.recurrent.cells import Affine, Gru, Lstm
from graphwright.passes.loops.recurrent.loop import Loop, operands
from graphwright.passes.remap import kernels
from graphwright.rewrite import ROUNDING, Builder, Context, Feature, declare, edits

LSTM_AS_BLOCK = declare(
    "lstm_as_block", ROUNDING, "An LSTM loop becomes one BlockLSTMV2.", needs=Feature.FUSED_KERNELS
)
CELL_AS_BLOCK = declare(
    "cell_as_block",
    ROUNDING,
    "An LSTM or GRU cell in a loop becomes one block kernel.",
    needs=Feature.FUSED_KERNELS,
)


def use_kernel(loop: Loop) -> bool:
    """Replace the loop by one kernel, or else its cell. Returns whether either was done."""
    context = loop.context
    if context.may_be_differentiated or not kernels.engine(context, loop.node):
        return False
    assert loop.body.body is not None
    if compilation.is_compiled_function(loop.body) or not all(
        kernels.engine(context, node) for node in loop.body.body.nodes.values()
    ):
        return False
    nodes = loop.body.body.nodes.values()
    found = (cells.lstm(loop, node) or cells.gru(loop, node) for node in nodes)
    cell = next((each for each in found if each and _fits(loop, each)), None)
    if cell is None:
        return False
    states = [cell.new_hidden.node, *([cell.new_cell.node] if isinstance(cell, Lstm) else [])]
    if (
        isinstance(cell, Lstm)
        and context.allows(LSTM_AS_BLOCK, states)
        and _replace_loop(loop, cell)
    ):
        context.record(LSTM_AS_BLOCK, loop.node)
        return True
    edit = functools.partial(_replace_cell, context, cell)
    if context.allows(CELL_AS_BLOCK, states) and loop.rebuild(edit, list(loop.node.inputs)):
        context.record(CELL_AS_BLOCK, loop.node)
        return True
    return False


def _fits(loop: Loop, cell: Lstm | Gru) -> bool:
    """Whether a kernel fits: they do not broadcast, need weights, and exist for few types."""
    element, workspace = loop.element(cell.x), loop.context.workspace
    assert element is not None
    shape = element.sequence.type.dims(3)[1], len(cell.gates[0].bias)
    states = map(
        loop.initial, (cell.hidden, cell.cell) if isinstance(cell, Lstm) else (cell.hidden,)
    )
    op = workspace.ops.get(
        "BlockLSTMV2" if isinstance(cell, Lstm) else "GRUBlockCell", {"T": cell.x.dtype}
    )
    is_sized = all(x is not None and shapes.same(x.type.shape, shape) for x in states)
    has_weights = all(x.size for gate in cell.gates for x in gate.terms.values())
    return is_sized and has_weights and has_kernel(op, workspace.target.likely_device)


def _packed_weights(cell: Lstm | Gru, chosen: Sequence[Affine]) -> tuple[Array, Array]:
    weights = np.block(
        [[gate.terms[source] for gate in chosen] for source in (cell.x, cell.hidden)]
    )
    return weights, np.concatenate([gate.bias for gate in chosen])


def _replace_cell(context: Context, cell: Lstm | Gru, body: Function) -> None:
    graph, ops, kind = body.body, context.workspace.ops, {"T": cell.x.dtype}
    assert graph is not None
    name = cell.new_hidden.node.name

    def cloned(value: Value) -> Value:
        return graph.nodes[value.node.name].outputs[value.index]

    def const(array: Array) -> Value:
        return graph.add(f"{name}/weights", ops.constant(Tensor.of(array))).outputs[0]

    def add(op: str, *inputs: Value, **attrs: object) -> list[Value]:
        return graph.add(f"{name}/{op}", ops.get(op, kind | attrs), inputs).outputs

    if isinstance(cell, Lstm):
        # LSTMBlockCell would refuse an empty batch, so this is a sequence of one step.
        weights, bias = map(const, _packed_weights(cell, cell.gates))
        unused = [const(np.zeros_like(cell.gates[0].bias))] * 3
        (step,) = add("ExpandDims", cloned(cell.x), const(np.array(0, np.int32)))
        start = step, cloned(cell.cell), cloned(cell.hidden)
        block = add("BlockLSTMV2", const(np.array(1, np.int64)), *start, weights, *unused, bias)
        for old, new in (cell.new_cell, block[1]), (cell.new_hidden, block[6]):
            graph.replace_uses(cloned(old), *add("Squeeze", new, squeeze_dims=(0,)))
    else:
        matrices, biases = zip(
            _packed_weights(cell, cell.gates[:2]),
            _packed_weights(cell, cell.gates[2:]),
            strict=True,
        )
        block = add(
            "GRUBlockCell", cloned(cell.x), cloned(cell.hidden), *map(const, (*matrices, *biases))
        )
        graph.replace_uses(cloned(cell.new_hidden), block[-1])


def _replace_loop(loop: Loop, cell: Lstm) -> bool:
    node, element, steps = loop.node, loop.element(cell.x), loop.trip_count()
    assert element is not None
    if (
        node.op.effect is not Effect.NONE
        or node.taints & Taint.FLOW
        or not loop.is_counter(element.time)
    ):
        return False
    hidden, state = loop.variable(cell.hidden) or 0, loop.variable(cell.cell) or 0
    if (
        loop.next_values[hidden] is not cell.new_hidden
        or loop.next_values[state] is not cell.new_cell
    ):
        return False
    if not steps or element.sequence.type.dims(3)[0] != steps:
        return False
    b = Builder(loop.context, node)
    wanted = [i for i, value in enumerate(node.outputs) if value.users or node.role]
    finals = [_final(loop, cell, i, steps) for i in wanted]
    if None in finals:
        return False
    weights, bias = (b.const(Tensor.of(array)) for array in _packed_weights(cell, cell.gates))
    unused = [b.const(Tensor.of(np.zeros_like(cell.gates[0].bias)))] * 3
    start = element.sequence, node.inputs[state], node.inputs[hidden]
    block = b.BlockLSTMV2(b.const(steps, dtypes.INT64), *start, weights, *unused, bias).node
    loop.context.graph.add_controls(block, node.controls)
    over_time = {cell.new_cell: block.outputs[1], cell.new_hidden: block.outputs[6]}
    results = [final(b, over_time) for final in finals if final]
    loop.context.graph.keep_outputs(node, [node.outputs[i] for i in wanted])
    edits.replace_with_identity(
        loop.context, node, results, [*node.controls, *edits.anchors(loop.context, node.inputs)]
    )
    return True


_Final = Callable[[Builder, dict[Value, Value]], Value]


def _final(loop: Loop, cell: Lstm, variable: int, steps: int) -> _Final | None:
    """Find how to build a loop variable's final value from the states of all time steps."""
    next_values, initial = loop.next_values[variable], loop.node.inputs[variable]
    states = cell.new_cell, cell.new_hidden
    if loop.is_invariant(variable):
        return lambda *_: initial
    if loop.is_counter(loop.body.arguments[variable].outputs[0]):
        return lambda b, _: b.const(steps, initial.dtype)
    if next_values in states:
        return lambda b, each: b.GatherV2(each[next_values], b.indices(steps - 1), b.indices(0))
    write, made = operands(next_values, "TensorListSetItem"), initial.node
    if write is None or loop.variable(write[0]) != variable or write[2] not in states:
        return None
    length = (
        made.inputs[1].type.ints if made.op.name == "TensorListReserve" and not made.role else None
    )
    if length == (steps,) and loop.is_counter(write[1]):
        return lambda b, each: b.TensorListFromTensor(each[write[2]], made.inputs[0])
    if length == (1,) and loop.is_number(write[1], 0):
        return lambda b, each: b.TensorListFromTensor(
            b.GatherV2(each[write[2]], b.indices([steps - 1]), b.indices(0)), made.inputs[0]
        )
    return None
