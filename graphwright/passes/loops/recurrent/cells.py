"""Recognizes LSTM and GRU cells by what they compute, however their weights are split."""

from __future__ import annotations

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
from graphwright.rewrite import Pattern

_LSTM = Pattern("""
    Mul(Sigmoid(output), Tanh(maybe(Identity(
        new_cell := Add(Mul(Sigmoid(forget), cell), Mul(Sigmoid(input), Tanh(candidate)))
    ))))
""")
_GRU = Pattern("Add(Mul(z := Sigmoid(update), hidden), Mul(Sub(one, z), Tanh(candidate)))")
_RESET_STATE = Pattern("Mul(Sigmoid(reset), state)")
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
            keeps_rows = (0, 0) in op.uncut_axes(
                (None, width), *(Tensor.of(x).type for x in known[1:])
            )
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


def recognize(loop: Loop, node: Node) -> Iterator[Cell]:
    """Yield each way to read the node as the new hidden state of a cell."""
    for match in _LSTM.matches(node):
        gates = _gates(loop, match["input"], match["forget"], match["candidate"], match["output"])
        new_states = [*node.outputs, match["new_cell"]]
        if cell := _cell(loop, gates, new_states, skip_identities(match["cell"])):
            yield cell
    for match in _GRU.matches(node):
        hidden, candidate = skip_identities(match["hidden"]), _affine(loop, match["candidate"])
        if not candidate or hidden in candidate.terms or not loop.is_number(match["one"], 1):
            continue
        for term in candidate.terms:
            for inner in _RESET_STATE.matches(term.node):
                gates = _gates(loop, inner["reset"], match["update"])
                if gates and skip_identities(inner["state"]) is hidden:
                    terms = {hidden if x is term else x: w for x, w in candidate.terms.items()}
                    cell = _cell(loop, [*gates, Affine(terms, candidate.bias)], node.outputs)
                    if cell and cell.states[0] is hidden:
                        yield cell
