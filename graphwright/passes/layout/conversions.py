"""Per-op rules for sinking an NHWC/NCHW transpose through a node."""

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
from graphwright.passes.layout.facts import ImageFacts
from graphwright.passes.layout.permutations import Permutation

UNKNOWN_OP = "it is fused, or has attributes that are not known"
UNKNOWN_RANK = "its images are not known to have four or five axes"
_UNFIT = "its operands do not allow another layout"
_MAY_ROUND = "another layout may round differently, which --exact or a later step forbids"
_TRANSPOSABLE = ("float", "int", "uint", "bool", "complex")


class FixedLayoutError(Exception):
    """The node has to keep its layout. The message says why."""


@dataclass(slots=True)
class Conversion:
    """What must change for a node to work in the other layout."""

    images: list[int]
    """The operands to transpose, by position. Some may have fewer axes, and be broadcast."""
    vectors: list[int]
    """The operands whose rows to reorder."""
    results: list[int] = field(default_factory=list)
    """The outputs that come out transposed."""
    shapes: list[int] = field(default_factory=list)
    """The outputs whose elements come out reordered."""
    constants: dict[int, Tensor] = field(default_factory=dict)
    """New values for some operands."""
    attrs: dict[str, Any] = field(default_factory=dict)


def plan(node: Node, perm: Permutation, facts: ImageFacts, exact: bool) -> Conversion:
    """Work out a node's conversion, or raise `FixedLayoutError`."""
    op, ports = node.op, node.op.ports
    if ports is None:
        raise FixedLayoutError(UNKNOWN_OP)
    if node.role & Role.OPAQUE:
        raise FixedLayoutError("it is fed, or marked to stay as it is")
    if node.role and (op.effect is Effect.FLOW or op.name == "Identity"):
        raise FixedLayoutError("its name stands for its outputs")
    if exact and not ports.exact and any(v.dtype.is_inexact for v in (*node.inputs, *node.outputs)):
        raise FixedLayoutError(_MAY_ROUND)

    change = Conversion(_image_positions(node, ports), list(ports.vectors))
    if ports.outputs is Outputs.FIRST:
        change.results = [0]
    elif ports.outputs is Outputs.EACH:
        change.results = list(range(len(node.outputs)))
    if isinstance(op, Formatted):
        _change_format(node, op, change, perm, facts)
    else:
        _sink_through(node, ports, change, perm, facts)
    values = (*(node.inputs[i] for i in change.images), *(node.outputs[i] for i in change.results))
    if any(value.dtype.kind not in _TRANSPOSABLE for value in values):
        raise FixedLayoutError("Transpose has no kernel for its type")
    return change


def rank_of_images(node: Node, facts: ImageFacts) -> int | None:
    """Find the rank of the images that an op with a `data_format` takes."""
    if not isinstance(node.op, Formatted) or node.op.ports is None:
        return None
    ranks = (facts.rank(node.inputs[i]) for i in node.op.ports.images or ())
    return node.op.stated_rank or next(filter(None, ranks), None)


def _image_positions(node: Node, ports: Ports) -> list[int]:
    count = len(node.inputs)
    if ports.images is not None:
        return list(ports.images)
    return [i for i in range(count) if ports.axes is None or i != ports.axes % count]


def _change_format(
    node: Node, op: Formatted, change: Conversion, perm: Permutation, facts: ImageFacts
) -> None:
    rank = perm.rank
    spelled = {op.format_name(r, not perm.to_first) for r in (4, 5)}
    if op.attr("data_format") not in spelled:
        raise FixedLayoutError(f"its format is {op.attr('data_format')}")
    ranks = {facts.rank(node.inputs[i]) for i in change.images} - {None}
    if rank_of_images(node, facts) != rank or ranks - {rank}:
        raise FixedLayoutError(UNKNOWN_RANK)
    change.attrs["data_format"] = op.format_name(rank, perm.to_first)
    try:
        change.attrs |= op.permuted_attrs(perm.order)
    except ShapeError as error:
        raise FixedLayoutError(str(error)) from None
    if perm.to_first and isinstance(op, Pooling):
        window = op.attr("ksize") or node.inputs[change.vectors[0]].type.ints
        if not window or (window[0], window[-1]) != (1, 1):
            raise FixedLayoutError("it may pool across channels")
    if op.name == "Conv2DBackpropInput" and node.inputs[0].type.shape == (2,):
        change.vectors = []  # Height and width alone.


def _sink_through(
    node: Node, ports: Ports, change: Conversion, perm: Permutation, facts: ImageFacts
) -> None:
    """Plan for an op that has no `data_format`."""
    op, rank = node.op, perm.rank
    if ports.outputs is Outputs.SHAPES:
        measured = [i for i in change.images if _is_image(node.inputs[i], perm, facts)]
        change.images = change.shapes = measured
    elif op.name == "Select" and facts.rank(node.inputs[0]) in (0, 1):
        del change.images[0]  # It chooses along the batch, which does not move.
    elif op.name == "EnsureShape" and (dims := op.attr("shape").dims) is not None:
        _require(len(dims) == rank)
        change.attrs["shape"] = ShapeAttr(perm.apply(dims))
    elif isinstance(op, Masked):
        _reorder_slice(node, op, change, perm)
    _require(op.attr("incompatible_shape_error") is not False)

    broadcasts = op.elementwise or op.broadcasts
    for position in change.images:
        found = facts.rank(value := node.inputs[position])
        _require(found == rank or (broadcasts and found is not None and found < rank))
        _require(not facts.may_change(value))
    change.images = [i for i in change.images if facts.rank(node.inputs[i])]

    axes = None if ports.axes is None else _renumber(node, ports.axes, change, perm)
    if op.name == "Squeeze":
        axes = _squeezed(node, change, perm, facts)
    if ports.outputs is Outputs.FEWER_AXES and axes is not None:
        if op.attr("keep_dims"):
            change.results = [0]
        else:
            _require_same_rest(axes, perm)
    _require(all(facts.rank(node.outputs[index]) == rank for index in change.results))


def _require(condition: bool) -> None:
    if not condition:
        raise FixedLayoutError(_UNFIT)


def _require_same_rest(dropped: Collection[int], perm: Permutation) -> None:
    _require(perm.keeps_order_of(axis for axis in range(perm.rank) if axis not in dropped))


def _is_image(value: Value, perm: Permutation, facts: ImageFacts) -> bool:
    """Tell an image from a filter: a gradient measures both with one ShapeN."""
    layers = (user for user in value.users if isinstance(user.op, Convolution))
    is_filter = any(user.inputs[1:2] == [value] for user in layers)
    return facts.rank(value) == perm.rank and not is_filter


def _checked(axes: tuple[int, ...] | None, perm: Permutation) -> list[int]:
    _require(axes is not None and all(-perm.rank <= axis < perm.rank for axis in axes))
    return [axis % perm.rank for axis in axes or ()]


def _renumber(node: Node, position: int, change: Conversion, perm: Permutation) -> list[int]:
    known = node.inputs[position].type
    axes = _checked(known.ints, perm)
    renumbered = np.reshape([perm.axis(axis) for axis in axes], () if known.shape == () else -1)
    _require(renumbered.shape == known.shape)
    change.constants[position % len(node.inputs)] = Tensor.of(renumbered, known.dtype)
    return axes


def _squeezed(node: Node, change: Conversion, perm: Permutation, facts: ImageFacts) -> list[int]:
    """Renumber the axes of a Squeeze, and return those that are sure to go."""
    if listed := _checked(node.op.attr("squeeze_dims"), perm):
        change.attrs["squeeze_dims"] = tuple(sorted(map(perm.axis, listed)))
    return listed or [i for i, dim in enumerate(facts.shape(node.inputs[0]) or ()) if dim == 1]


def _reorder_slice(node: Node, op: Masked, change: Conversion, perm: Permutation) -> None:
    """Spell the slice out with one entry for each axis, in the new order."""
    positions = change.vectors[-3:]
    length = node.inputs[positions[0]].type.size
    entries = op.entries_by_axis(length, perm.rank) if isinstance(length, int) else None
    if entries is None:
        raise FixedLayoutError(_UNFIT)
    change.attrs |= op.masks_for(perm.apply(entries))
    if dropped := [axis for axis, entry in enumerate(entries) if op.drops(entry)]:
        _require(not op.is_backward)
        _require_same_rest(dropped, perm)
        change.results = []
    if None not in entries:
        return
    del change.vectors[-3:]
    for position, filler in zip(positions, (0, 0, 1), strict=True):
        known = node.inputs[position].type
        _require(known.ints is not None and known.shape == (length,))
        numbers = [filler if e is None else (known.ints or ())[e] for e in perm.apply(entries)]
        change.constants[position] = Tensor.of(numbers, known.dtype)
