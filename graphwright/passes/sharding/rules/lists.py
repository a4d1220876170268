"""Tensor lists and optionals, which have the sharding of their elements."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from graphwright.ir import Node, ShapeAttr, TensorType, Value, dtypes
from graphwright.ops.lists import ACCESSES, Access, access_of
from graphwright.passes.sharding.blocks import Blocks
from graphwright.passes.sharding.containers import is_container
from graphwright.passes.sharding.replica import Extent, ReplicaBuilder
from graphwright.passes.sharding.rules.table import NotKnownError, rule
from graphwright.passes.sharding.shardings import (
    REPLICATED,
    Sharded,
    Sharding,
    ShardShape,
    Strategy,
)

_OF_TENSORS_TOO = ("Identity", "ZerosLike", "AddN")


@rule(*(name for name in ACCESSES if name not in _OF_TENSORS_TOO))
def of_container(node: Node) -> Iterator[Strategy]:
    """Yield a strategy for each axis of the elements; or if they are shapes, for each size."""
    access, element = access_of(node.op), _element(node)
    if access is None:
        return
    for axis in range(element.rank or 0):
        yield from _strategies(node, access, Sharded(axis), Sharded(axis + access.is_stacked))
    if element.rank == 1 and isinstance(element.size, int) and not access.is_stacked:
        for axis in range(element.size if element.dtype.is_integer and element.size <= 8 else 0):
            yield from _strategies(node, access, ShardShape(axis), ShardShape(axis))


def _element(node: Node) -> TensorType:
    held = next(x.type.held for x in (*node.inputs, *node.outputs) if is_container(x))
    if held is None:
        raise NotKnownError
    return held


def _strategies(node: Node, access: Access, held: Sharding, item: Sharding) -> Iterator[Strategy]:
    def sides(values: list[Value], position: int | None) -> list[Sharding]:
        each = enumerate(values)
        return [held if is_container(x) else item if i == position else REPLICATED for i, x in each]

    takes, gives = sides(node.inputs, access.written), sides(node.outputs, access.read)
    if not isinstance(held, Sharded) or node.op.attr("element_dtype") is dtypes.VARIANT:
        yield Strategy(takes, gives)
    elif (position := access.element_shape) is not None:
        local = [*takes[:position], ShardShape(held.axis), *takes[position + 1 :]]
        yield Strategy(local, gives)
        yield Strategy(takes, gives, functools.partial(_with_own_shape, position, held.axis))
    elif node.op.name == "TensorListElementShape":
        yield Strategy(takes, gives, functools.partial(_whole_shape, held.axis))
    elif node.op.name == "OptionalGetValue":
        yield Strategy(takes, gives, lambda b, x: b.like(node.op, x, output_shapes=_ANY_SHAPE))
    else:
        yield Strategy(takes, gives)


_ANY_SHAPE = (ShapeAttr(None),)


def _with_own_shape(position: int, axis: int, b: ReplicaBuilder, *operands: Value) -> list[Value]:
    shape = _resized(b, operands[position], axis, Extent.OWN)
    return b.same(*operands[:position], shape, *operands[position + 1 :]).node.outputs


def _whole_shape(axis: int, b: ReplicaBuilder, handle: Value) -> Value:
    return _resized(b, b.same(handle), axis, Extent.WHOLE)


def _resized(b: ReplicaBuilder, shape: Value, axis: int, extent: Extent) -> Value:
    """Put a size into an element shape, unless that leaves the axis, or even the rank, open."""
    if shape.type.rank == 0:
        return shape
    blocks = Blocks(b, (_element(b.root).shape or ())[axis], axis, lambda: shape)
    size = b.cast(blocks.value(blocks.size(extent)), shape.dtype)
    axes = b.Reshape(b.Range(b.indices(0), b.Size(shape), b.indices(1)), b.Shape(shape))
    is_stated = b.GreaterEqual(shape, b.const(0, shape.dtype))
    return b.SelectV2(b.LogicalAnd(b.Equal(axes, b.indices(axis)), is_stated), size, shape)
