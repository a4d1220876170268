"""Replaces a recognized cell, or its whole loop, by TensorFlow's block kernel."""

from __future__ import annotations

import functools

import numpy as np

from graphwright.analysis import compilation
from graphwright.ir import Array, Function, Taint, Tensor, Value, dtypes, shapes
from graphwright.ops.tables.kernels import has_kernel
from graphwright.passes.loops.recurrent.cells import Cell, recognize
from graphwright.passes.loops.recurrent.loop import Loop, operands
from graphwright.passes.remap import kernels
from graphwright.rewrite import ROUNDING, Builder, Context, Feature, commit, declare, edits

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
    nodes = loop.body.graph.nodes.values()
    has_kernels = all(kernels.engine(context, node) for node in nodes)
    if compilation.is_compiled_function(loop.body) or not has_kernels:
        return False
    found = (cell for node in nodes for cell in recognize(loop, node) if _fits(loop, cell))
    if (cell := next(found, None)) is None:
        return False
    rounded = [state.node for state in cell.new_states]
    if cell.is_lstm and context.allows(LSTM_AS_BLOCK, rounded) and _replace_loop(loop, cell):
        context.record(LSTM_AS_BLOCK, loop.node)
        return True
    edit = functools.partial(_replace_cell, context, cell)
    if context.allows(CELL_AS_BLOCK, rounded) and loop.rebuild(edit, list(loop.node.inputs)):
        context.record(CELL_AS_BLOCK, loop.node)
        return True
    return False


def _fits(loop: Loop, cell: Cell) -> bool:
    """Whether a kernel fits: they do not broadcast, need weights, and exist for few types."""
    workspace = loop.context.workspace
    shape = cell.read.sequence.type.dims(3)[1], len(cell.gates[0].bias)
    op = workspace.ops.get("BlockLSTMV2" if cell.is_lstm else "GRUBlockCell", {"T": cell.x.dtype})
    is_sized = all(x and shapes.same(x.type.shape, shape) for x in map(loop.initial, cell.states))
    has_weights = all(x.size for gate in cell.gates for x in gate.terms.values())
    return is_sized and has_weights and has_kernel(op, workspace.target.likely_device)


def _replace_cell(context: Context, cell: Cell, body: Function) -> None:
    graph, ops, kind = body.graph, context.workspace.ops, {"T": cell.x.dtype}
    name = cell.new_states[0].node.name

    def cloned(value: Value) -> Value:
        return graph.nodes[value.node.name].outputs[value.index]

    def const(array: Array) -> Value:
        return graph.add(f"{name}/weights", ops.constant(Tensor.of(array))).outputs[0]

    def add(op: str, *inputs: Value, **attrs: object) -> list[Value]:
        return graph.add(f"{name}/{op}", ops.get(op, kind | attrs), inputs).outputs

    x, *states = map(cloned, (cell.x, *cell.states))
    if cell.is_lstm:
        # LSTMBlockCell would refuse an empty batch, so this is a sequence of one step.
        weights, bias = map(const, cell.weights())
        peepholes = [const(np.zeros_like(cell.gates[0].bias))] * 3
        start = *add("ExpandDims", x, const(np.array(0, np.int32))), *states[::-1]
        block = add("BlockLSTMV2", const(np.array(1, np.int64)), *start, weights, *peepholes, bias)
        for old, new in zip(cell.new_states[::-1], (block[1], block[6]), strict=True):
            graph.replace_uses(cloned(old), *add("Squeeze", new, squeeze_dims=(0,)))
    else:
        matrices, biases = zip(cell.weights(slice(2)), cell.weights(slice(2, 3)), strict=True)
        block = add("GRUBlockCell", x, *states, *map(const, (*matrices, *biases)))
        graph.replace_uses(cloned(cell.new_states[0]), block[-1])


def _replace_loop(loop: Loop, cell: Cell) -> bool:
    context, node, sequence, steps = loop.context, loop.node, cell.read.sequence, loop.trip_count()
    if node.op.effect or node.taints & Taint.FLOW or not loop.is_counter(cell.read.time):
        return False
    variables = [loop.variable(state) or 0 for state in cell.states]
    is_recurrent = [loop.next_values[i] for i in variables] == cell.new_states
    if not is_recurrent or not steps or sequence.type.dims(3)[0] != steps:
        return False
    b = Builder(context, node)
    weights, bias = (b.const(Tensor.of(array)) for array in cell.weights())
    peepholes = [b.const(Tensor.of(np.zeros_like(cell.gates[0].bias)))] * 3
    start = sequence, *(node.inputs[i] for i in reversed(variables))
    block = b.BlockLSTMV2(b.const(steps, dtypes.INT64), *start, weights, *peepholes, bias).node
    histories = dict(zip(cell.new_states, (block.outputs[6], block.outputs[1]), strict=True))
    wanted = [value for value in node.outputs if value.users or node.role]
    results = [x for value in wanted if (x := _final(b, loop, value.index, histories, steps))]
    if len(results) < len(wanted):
        return commit(b, None)
    context.graph.add_controls(block, node.controls)
    context.graph.keep_outputs(node, wanted)
    controls = [*node.controls, *edits.anchors(context, node.inputs)]
    edits.replace_with_identity(context, node, results, controls)
    return True


def _final(
    b: Builder, loop: Loop, variable: int, histories: dict[Value, Value], steps: int
) -> Value | None:
    """Build a loop variable's final value from each state's values at all time steps."""
    updated, initial = loop.next_values[variable], loop.node.inputs[variable]
    if loop.is_invariant(variable):
        return initial
    if loop.is_counter(loop.body.arguments[variable].outputs[0]):
        return b.const(steps, initial.dtype)
    if updated in histories:
        return b.GatherV2(histories[updated], b.indices(steps - 1), b.indices(0))
    write, made = operands(updated, "TensorListSetItem"), initial.node
    if write is None or made.op.name != "TensorListReserve" or made.role:
        return None
    (handle, index, item), (element_shape, length) = write, made.inputs
    if loop.variable(handle) != variable or item not in histories:
        return None
    if length.type.ints == (steps,) and loop.is_counter(index):
        return b.TensorListFromTensor(histories[item], element_shape)
    if length.type.ints == (1,) and loop.is_number(index, 0):
        last = b.GatherV2(histories[item], b.indices([steps - 1]), b.indices(0))
        return b.TensorListFromTensor(last, element_shape)
    return None
