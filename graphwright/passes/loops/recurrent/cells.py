"""Recognizes LSTM and GRU cells by what they compute, however their weights are cut and joined."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from graphwright.analysis.traversal import skip_identities
from graphwright.ir import Array, Tensor, Value
from graphwright.ops.slicing import StridedSlice
from graphwright.passes.loops.recurrent.loop import Loop, operands

_ADDITIONS = ("Add", "AddV2", "BiasAdd")
_MAX_DEPTH = 12


class Linear(NamedTuple):
    """The sum of each value times its matrix, and a bias."""

    terms: dict[Value, Array]
    bias: Array

    def columns(self, chosen: Array) -> Linear:
        return Linear({x: w[:, chosen] for x, w in self.terms.items()}, self.bias[chosen])


class Lstm(NamedTuple):
    x: Value
    hidden: Value
    cell: Value
    new_hidden: Value
    new_cell: Value
    gates: list[Linear]
    """Input, forget, candidate and output."""


class Gru(NamedTuple):
    """The kind that applies its reset gate before the product, as TensorFlow's kernel does."""

    x: Value
    hidden: Value
    new_hidden: Value
    gates: list[Linear]
    """Reset, update and candidate."""


def _linear(loop: Loop, value: Value, depth: int = 0) -> Linear | None:
    node = (value := skip_identities(value)).node
    if depth > _MAX_DEPTH or node.op.signature is None or node.op.attr("data_format") == "NCHW":
        return None
    if node.op.name == "MatMul":
        return _product(loop, value)
    if node.op.name in _ADDITIONS:
        return _sum(loop, node.inputs, depth)
    position = int(node.op.name == "Split")
    is_cut = node.op.name in ("Split", "SplitV", "StridedSlice")
    whole = _linear(loop, node.inputs[position], depth + 1) if is_cut else None
    chosen = whole and _columns(loop, value, position, len(whole.bias))
    return whole.columns(chosen) if whole and isinstance(chosen, np.ndarray) else None


def _product(loop: Loop, value: Value) -> Linear | None:
    op, (x, weights) = value.node.op, map(skip_identities, value.node.inputs)
    matrix = loop.known(weights)
    if matrix is None or matrix.ndim != 2 or op.attr("transpose_a"):
        return None
    matrix = matrix.T if op.attr("transpose_b") else matrix
    terms = {x: matrix}
    if (parts := operands(x, "ConcatV2")) and len(parts) == 3 and parts[0] is not parts[1]:
        element, axis = loop.element(parts[0]), loop.known(parts[2])
        width = element.sequence.type.dims(3)[2] if element else None
        if isinstance(width, int) and axis is not None and axis in (1, -1):
            terms = {parts[0]: matrix[:width], parts[1]: matrix[width:]}
    return Linear(terms, np.zeros(matrix.shape[1], matrix.dtype))


def _sum(loop: Loop, summands: list[Value], depth: int) -> Linear | None:
    for first, second in (summands, summands[::-1]):
        if (bias := loop.known(second)) is not None:
            rest = _linear(loop, first, depth + 1)
            is_vector = rest is not None and bias.shape in ((), rest.bias.shape)
            return Linear(rest.terms, rest.bias + bias) if rest and is_vector else None
    a, b = (_linear(loop, x, depth + 1) for x in summands)
    if a is None or b is None or a.bias.shape != b.bias.shape or a.terms.keys() & b.terms.keys():
        return None
    return Linear(a.terms | b.terms, a.bias + b.bias)


def _columns(loop: Loop, value: Value, position: int, width: int) -> Array | None:
    """Which columns a cut takes, if it leaves the rows alone."""
    op = value.node.op
    arrays = [
        np.arange(width)[None] if i == position else loop.known(x)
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
            keeps_rows = known[0 if position else 2].item() in (1, -1)
        chosen = op.outputs_for(*known)[value.index]
    except ValueError:
        return None
    return chosen[0] if keeps_rows and chosen.ndim == 2 else None


def _either_way(value: Value, *names: str) -> list[list[Value]]:
    pair = operands(value, *names)
    return [pair, pair[::-1]] if pair else []


def _gate(loop: Loop, value: Value, function: str) -> Linear | None:
    argument = operands(value, function)
    return _linear(loop, argument[0]) if argument else None


def _gated(loop: Loop, value: Value) -> Iterator[tuple[Linear, Value, Value]]:
    """Each reading of the value as sigmoid(gate) * other: the gate, its sigmoid and the other."""
    for sigmoid, other in _either_way(value, "Mul"):
        if gate := _gate(loop, sigmoid, "Sigmoid"):
            yield gate, sigmoid, other


def _inputs(loop: Loop, gates: list[Linear]) -> tuple[Value, Value] | None:
    """The element and the state, if each gate is of just these two."""
    sources, units = list(gates[0].terms), len(gates[0].bias)
    if len(sources) != 2 or any(
        set(gate.terms) != set(sources) or len(gate.bias) != units for gate in gates
    ):
        return None
    x, hidden = sources if loop.element(sources[0]) else sources[::-1]
    is_cell = loop.element(x) and loop.variable(hidden) is not None
    return (
        (x, hidden) if is_cell and all(len(gate.terms[hidden]) == units for gate in gates) else None
    )


def lstm(loop: Loop, value: Value) -> Lstm | None:
    for output, _, squashed in _gated(loop, value):
        for new_cell in operands(squashed, "Tanh") or ():
            for kept, written in _either_way(new_cell, "Add", "AddV2"):
                for forget, _, cell in _gated(loop, kept):
                    for admit, _, candidate in _gated(loop, written):
                        gate = _gate(loop, candidate, "Tanh")
                        gates = [admit, forget, gate, output] if gate else []
                        if (
                            gates
                            and loop.variable(cell) is not None
                            and (found := _inputs(loop, gates))
                        ):
                            return Lstm(*found, cell, value, new_cell, gates)
    return None


def gru(loop: Loop, value: Value) -> Gru | None:
    for kept, written in _either_way(value, "Add", "AddV2"):
        for update, sigmoid, hidden in _gated(loop, kept):
            for rest, squashed in _either_way(written, "Mul"):
                pair, candidate = operands(rest, "Sub"), _gate(loop, squashed, "Tanh")
                if not (pair and candidate and pair[1] is sigmoid and loop.is_number(pair[0], 1)):
                    continue
                for term in candidate.terms:
                    for reset, _, state in _gated(loop, term):
                        terms = {hidden if x is term else x: w for x, w in candidate.terms.items()}
                        gates = [reset, update, Linear(terms, candidate.bias)]
                        found = (
                            _inputs(loop, gates)
                            if state is hidden and hidden not in candidate.terms
                            else None
                        )
                        if found and found[1] is hidden:
                            return Gru(*found, value, gates)
    return None
