"""Recognizes LSTM and GRU cells by what they compute, however their weights are split."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from graphwright.analysis.traversal import skip_identities
from graphwright.ir import Array, Node, Tensor, Value
from graphwright.ops.bias import BiasAddition
from graphwright.ops.binary import Add
from graphwright.ops.joining import Splitting
from graphwright.ops.slicing import StridedSlice
from graphwright.passes.loops.recurrent.loop import Loop, SequenceRead, operands

_MAX_DEPTH = 12
_ALL = slice(None)


class Affine(NamedTuple):
    """An affine function: the sum of each value times its matrix, plus a bias."""

    terms: dict[Value, Array]
    bias: Array

    def columns(self, chosen: Array) -> Affine:
        """Restrict the function to some columns of its result."""
        return Affine({x: w[:, chosen] for x, w in self.terms.items()}, self.bias[chosen])


class Cell(NamedTuple):
    """A recognized LSTM cell, or a GRU cell that applies its reset gate before the product."""

    x: Value
    read: SequenceRead
    """Where `x` comes from."""
    states: list[Value]
    """The hidden state, and an LSTM's cell state."""
    new_states: list[Value]
    gates: list[Affine]
    """Input, forget, candidate and output; or a GRU's reset, update and candidate."""

    @property
    def is_lstm(self) -> bool:
        """Whether it is an LSTM cell."""
        return len(self.states) == 2

    def weights(self, gates: slice = _ALL) -> tuple[Array, Array]:
        """Pack the matrices and the biases of some gates, as the kernels take them."""
        rows = [[gate.terms[x] for gate in self.gates[gates]] for x in (self.x, self.states[0])]
        return np.block(rows), np.concatenate([gate.bias for gate in self.gates[gates]])


def _affine(loop: Loop, value: Value, depth: int = 0) -> Affine | None:
    node = (value := skip_identities(value)).node
    op = node.op
    if depth > _MAX_DEPTH or op.is_channels_first:
        return None
    if op.name == "MatMul":
        return _product(loop, value)
    if isinstance(op, Add | BiasAddition):
        return _sum(loop, node.inputs, depth)
    if not isinstance(op, Splitting | StridedSlice):
        return None
    position = op.data_operand if isinstance(op, Splitting) else 0
    whole = _affine(loop, node.inputs[position], depth + 1)
    chosen = whole and _columns(loop, value, position, len(whole.bias))
    return whole.columns(chosen) if whole and isinstance(chosen, np.ndarray) else None


def _product(loop: Loop, value: Value) -> Affine | None:
    op, (x, weights) = value.node.op, map(skip_identities, value.node.inputs)
    matrix = loop.constant(weights)
    if matrix is None or matrix.ndim != 2 or op.attr("transpose_a"):
        return None
    matrix = matrix.T if op.attr("transpose_b") else matrix
    terms = {x: matrix}
    if (parts := operands(x, "ConcatV2")) and len(parts) == 3 and parts[0] is not parts[1]:
        element, axis = loop.element(parts[0]), loop.constant(parts[2])
        width = element.sequence.type.dims(3)[2] if element else None
        if isinstance(width, int) and axis is not None and axis in (1, -1):
            terms = {parts[0]: matrix[:width], parts[1]: matrix[width:]}
    return Affine(terms, np.zeros(matrix.shape[1], matrix.dtype))


def _sum(loop: Loop, summands: list[Value], depth: int) -> Affine | None:
    for first, second in (summands, summands[::-1]):
        if (bias := loop.constant(second)) is not None:
            rest = _affine(loop, first, depth + 1)
            is_vector = rest is not None and bias.shape in ((), rest.bias.shape)
            return Affine(rest.terms, rest.bias + bias) if rest and is_vector else None
    a, b = (_affine(loop, x, depth + 1) for x in summands)
    if a is None or b is None or a.bias.shape != b.bias.shape or a.terms.keys() & b.terms.keys():
        return None
    return Affine(a.terms | b.terms, a.bias + b.bias)


def _columns(loop: Loop, value: Value, position: int, width: int) -> Array | None:
    """Find the columns that a split or a slice takes, if it keeps all rows."""
    op = value.node.op
    assert isinstance(op, Splitting | StridedSlice)
    arrays = [
        np.arange(width)[None] if i == position else loop.constant(x)
        for i, x in enumerate(value.node.inputs)
    ]
    known = [array for array in arrays if array is not None]
    if len(known) < len(arrays):
        return None
    try:
        if isinstance(op, StridedSlice):
            bounds = (Tensor.of(x).type for x in known[1:])
            keeps_rows = (0, 0) in op.uncut_axes((None, width), *bounds)
        else:
            keeps_rows = known[op.axis_operand].item() in (1, -1)
        chosen = op.outputs_for(*known)[value.index]
    except ValueError:
        return None
    return chosen[0] if keeps_rows and chosen.ndim == 2 else None


def _gates(loop: Loop, *values: Value) -> list[Affine]:
    """Read each value as an affine function; nothing if one is not."""
    gates = [gate for value in values if (gate := _affine(loop, value))]
    return gates if len(gates) == len(values) else []


def _cell(loop: Loop, gates: list[Affine], new: list[Value], *more_states: Value) -> Cell | None:
    """Make a cell, if every gate is a function of just the input and the hidden state."""
    if not gates or len(gates[0].terms) != 2:
        return None
    (x, hidden), units = gates[0].terms, len(gates[0].bias)
    x, hidden = (x, hidden) if loop.element(x) else (hidden, x)
    if any(gate.terms.keys() != {x, hidden} for gate in gates):
        return None
    is_square = all(gate.terms[hidden].shape == (units, units) for gate in gates)
    read, states = loop.element(x), [hidden, *more_states]
    is_cell = is_square and None not in map(loop.variable, states)
    return Cell(x, read, states, new, gates) if read and is_cell else None


def _commuted(value: Value, op_name: str) -> list[list[Value]]:
    """List the operands of a commutative op in both orders; nothing for another op."""
    pair = operands(value, op_name)
    return [pair, pair[::-1]] if pair else []


def _gated(value: Value) -> Iterator[tuple[Value, Value]]:
    """Yield each way to read the value as `Sigmoid(gate) * x`, as the gate and x."""
    for sigmoid, x in _commuted(value, "Mul"):
        yield from ((gate, x) for gate in operands(sigmoid, "Sigmoid") or ())


def _lstm(loop: Loop, value: Value) -> Iterator[Cell | None]:
    """Match `Sigmoid(o) * Tanh(new_cell := Sigmoid(f) * cell + Sigmoid(i) * Tanh(candidate))`."""
    for o, activated in _gated(value):
        for new_cell in operands(activated, "Tanh") or ():
            for kept, written in _commuted(new_cell, "Add"):
                for (f, cell), (i, tanh) in itertools.product(_gated(kept), _gated(written)):
                    if candidate := operands(tanh, "Tanh"):
                        gates = _gates(loop, i, f, *candidate, o)
                        yield _cell(loop, gates, [value, new_cell], cell)


def _gru(loop: Loop, value: Value) -> Iterator[Cell | None]:
    """Match `z * hidden + (1 - z) * Tanh(candidate)`, where z is `Sigmoid(update)`."""
    for kept, written in _commuted(value, "Add"):
        products = _commuted(kept, "Mul"), _commuted(written, "Mul")
        for (z, hidden), (rest, tanh) in itertools.product(*products):
            update, difference = operands(z, "Sigmoid"), operands(rest, "Sub")
            if update and difference and difference[1] is z and loop.is_number(difference[0], 1):
                for candidate in _gates(loop, *operands(tanh, "Tanh") or ()):
                    yield from _with_reset_gate(loop, value, hidden, update[0], candidate)


def _with_reset_gate(
    loop: Loop, value: Value, hidden: Value, update: Value, candidate: Affine
) -> Iterator[Cell]:
    """Match a GRU's candidate, which reads the state only as `Sigmoid(reset) * hidden`."""
    for term in candidate.terms if hidden not in candidate.terms else ():
        for reset, state in _gated(term):
            if state is hidden and (gates := _gates(loop, reset, update)):
                terms = {hidden if x is term else x: w for x, w in candidate.terms.items()}
                cell = _cell(loop, [*gates, Affine(terms, candidate.bias)], [value])
                if cell and cell.states[0] is hidden:
                    yield cell


def recognize(loop: Loop, node: Node) -> Iterator[Cell]:
    """Yield each way to read the node as the new hidden state of a cell.

    Any edge may pass through Identities, which a `Pattern` cannot express.
    """
    for value in map(skip_identities, node.outputs[:1]):
        yield from filter(None, itertools.chain(_lstm(loop, value), _gru(loop, value)))
