"""How one node can compute turned outputs from turned operands."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphwright.ir import Effect, Node, Role, ShapeAttr, ShapeError, Tensor, Value
from graphwright.ir.traits import Outputs, Ports
from graphwright.ops.convolution import Convolution
from graphwright.ops.families import Formatted
from graphwright.ops.pooling import Pooling
from graphwright.ops.slicing import Masked
from graphwright.passes.layout.facts import Facts
from graphwright.passes.layout.turns import Turn

UNKNOWN_OP = "it is fused, or has attributes that are not known"
UNKNOWN_RANK = "its images are not known to have four or five axes"
_UNFIT = "its operands do not allow another layout"
_TRANSPOSABLE = ("float", "int", "uint", "bool", "complex")


class StuckError(Exception):
    """The node has to keep its layout. The message says why."""


@dataclass(slots=True)
class Move:
    images: list[int]
    """The operands to turn, by position. Some may have fewer axes, and be broadcast."""
    vectors: list[int]
    """The operands whose rows to reorder."""
    results: list[int] = field(default_factory=list)
    """The outputs that come out turned."""
    shapes: list[int] = field(default_factory=list)
    """The outputs whose elements come out reordered."""
    constants: dict[int, Tensor] = field(default_factory=dict)
    """New values for some operands."""
    attrs: dict[str, Any] = field(default_factory=dict)


def plan(node: Node, turn: Turn, facts: Facts, exact: bool) -> Move:
    op, ports = node.op, node.op.ports
    if ports is None:
        raise StuckError(UNKNOWN_OP)
    if node.role & Role.OPAQUE:
        raise StuckError("it is fed, or marked to stay as it is")
    if node.role and (op.effect is Effect.FLOW or op.name == "Identity"):
        raise StuckError("its name stands for its outputs")
    if exact and not ports.exact and not _is_whole_number(node):
        raise StuckError(
            "another layout may round differently, which --exact or a later step forbids"
        )

    move = Move(_image_positions(node, ports), list(ports.vectors))
    if ports.outputs is Outputs.FIRST:
        move.results = [0]
    elif ports.outputs is Outputs.EACH:
        move.results = list(range(len(node.outputs)))
    if isinstance(op, Formatted):
        _change_format(node, op, move, turn, facts)
    else:
        _carry(node, ports, move, turn, facts)
    values = (*(node.inputs[i] for i in move.images), *(node.outputs[i] for i in move.results))
    if any(value.dtype.kind not in _TRANSPOSABLE for value in values):
        raise StuckError("Transpose has no kernel for its type")
    return move


def rank_of_images(node: Node, facts: Facts) -> int | None:
    """For an op that has a format."""
    if not isinstance(node.op, Formatted) or node.op.ports is None:
        return None
    ranks = (facts.rank(node.inputs[i]) for i in node.op.ports.images or ())
    return node.op.stated_rank or next(filter(None, ranks), None)


def _is_whole_number(node: Node) -> bool:
    return not any(v.dtype.is_inexact for v in (*node.inputs, *node.outputs))


def _image_positions(node: Node, ports: Ports) -> list[int]:
    count = len(node.inputs)
    if ports.images is not None:
        return list(ports.images)
    return [i for i in range(count) if ports.axes is None or i != ports.axes % count]


def _change_format(node: Node, op: Formatted, move: Move, turn: Turn, facts: Facts) -> None:
    rank = turn.rank
    spelled = {op.format_name(r, not turn.to_first) for r in (4, 5)}
    if op.attr("data_format") not in spelled:
        raise StuckError(f"its format is {op.attr('data_format')}")
    ranks = {facts.rank(node.inputs[i]) for i in move.images} - {None}
    if rank_of_images(node, facts) != rank or ranks - {rank}:
        raise StuckError(UNKNOWN_RANK)
    move.attrs["data_format"] = op.format_name(rank, turn.to_first)
    try:
        move.attrs |= op.permuted_attrs(turn.order)
    except ShapeError as error:
        raise StuckError(str(error)) from None
    if turn.to_first and isinstance(op, Pooling):
        window = op.attr("ksize") or node.inputs[move.vectors[0]].type.ints
        if not window or (window[0], window[-1]) != (1, 1):
            raise StuckError("it may pool across channels")
    if op.name == "Conv2DBackpropInput" and node.inputs[0].type.shape == (2,):
        move.vectors = []  # Height and width alone.


def _carry(node: Node, ports: Ports, move: Move, turn: Turn, facts: Facts) -> None:
    """An op without a format."""
    op, rank = node.op, turn.rank
    if ports.outputs is Outputs.SHAPES:
        move.images = move.shapes = [
            i for i in move.images if _is_image(node.inputs[i], turn, facts)
        ]
    elif op.name == "Select" and facts.rank(node.inputs[0]) in (0, 1):
        del move.images[0]  # It chooses along the batch, which does not move.
    elif op.name == "EnsureShape" and (dims := op.attr("shape").dims) is not None:
        _require(len(dims) == rank)
        move.attrs["shape"] = ShapeAttr(turn.apply(dims))
    elif isinstance(op, Masked):
        _reorder_slice(node, op, move, turn)
    _require(op.attr("incompatible_shape_error") is not False)

    broadcasts = op.elementwise or op.broadcasts
    for position in move.images:
        found = facts.rank(value := node.inputs[position])
        _require(found == rank or (broadcasts and found is not None and found < rank))
        _require(not facts.may_change(value))
    move.images = [i for i in move.images if facts.rank(node.inputs[i])]

    axes = None if ports.axes is None else _renumber(node, ports.axes, move, turn)
    if op.name == "Squeeze":
        axes = _squeezed(node, move, turn, facts)
    if ports.outputs is Outputs.FEWER_AXES and axes is not None:
        if op.attr("keep_dims"):
            move.results = [0]
        else:
            _require_same_rest(axes, turn)
    _require(all(facts.rank(node.outputs[index]) == rank for index in move.results))


def _require(condition: bool) -> None:
    if not condition:
        raise StuckError(_UNFIT)


def _require_same_rest(dropped: Collection[int], turn: Turn) -> None:
    _require(turn.keeps_order_of(axis for axis in range(turn.rank) if axis not in dropped))


def _is_image(value: Value, turn: Turn, facts: Facts) -> bool:
    """The gradient of a convolution measures its image and its filter with one ShapeN."""
    layers = (user for user in value.users if isinstance(user.op, Convolution))
    is_filter = any(user.inputs[1:2] == [value] for user in layers)
    return facts.rank(value) == turn.rank and not is_filter


def _checked(axes: tuple[int, ...] | None, turn: Turn) -> list[int]:
    _require(axes is not None and all(-turn.rank <= axis < turn.rank for axis in axes))
    return [axis % turn.rank for axis in axes or ()]


def _renumber(node: Node, position: int, move: Move, turn: Turn) -> list[int]:
    known = node.inputs[position].type
    axes = _checked(known.ints, turn)
    renumbered = np.reshape([turn.axis(axis) for axis in axes], () if known.shape == () else -1)
    _require(renumbered.shape == known.shape)
    move.constants[position % len(node.inputs)] = Tensor.of(renumbered, known.dtype)
    return axes


def _squeezed(node: Node, move: Move, turn: Turn, facts: Facts) -> list[int]:
    """The axes that are sure to go."""
    if listed := _checked(node.op.attr("squeeze_dims"), turn):
        move.attrs["squeeze_dims"] = tuple(sorted(map(turn.axis, listed)))
    return listed or [i for i, dim in enumerate(facts.shape(node.inputs[0]) or ()) if dim == 1]


def _reorder_slice(node: Node, op: Masked, move: Move, turn: Turn) -> None:
    """Spells the slice out with one entry for each axis, in the new order."""
    positions = move.vectors[-3:]
    length = node.inputs[positions[0]].type.size
    entries = op.entries_by_axis(length, turn.rank) if isinstance(length, int) else None
    if entries is None:
        raise StuckError(_UNFIT)
    move.attrs |= op.masks_for(turn.apply(entries))
    if dropped := [axis for axis, entry in enumerate(entries) if op.drops(entry)]:
        _require(not op.is_backward)
        _require_same_rest(dropped, turn)
        move.results = []
    if None not in entries:
        return
    del move.vectors[-3:]
    for position, filler in zip(positions, (0, 0, 1), strict=True):
        known = node.inputs[position].type
        _require(known.ints is not None and known.shape == (length,))
        numbers = [filler if e is None else (known.ints or ())[e] for e in turn.apply(entries)]
        move.constants[position] = Tensor.of(numbers, known.dtype)
