"""Ops that measure, reshape, cut and join."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator

from graphwright.ir import Node, Value, shapes
from graphwright.ops.joining import Concatenation, Splitting
from graphwright.ops.random import Sample
from graphwright.ops.registry import names_of
from graphwright.ops.slicing import Masked
from graphwright.parallel.forms import SUM, WHOLE, Sizes, Split, Way
from graphwright.parallel.replica import Replica
from graphwright.parallel.rules.table import (
    NotKnownError,
    ShapeOf,
    along,
    axes,
    axis_in,
    but,
    ints,
    linear,
    rule,
    shape,
)


@rule("Shape", "ShapeN", "VariableShape")
def measure(node: Node) -> Iterator[Way]:
    ranks = [len(shape(x)) for x in node.inputs]
    options = [
        [(WHOLE, WHOLE), (SUM, WHOLE), *((Split(a), Sizes(a)) for a in range(r))] for r in ranks
    ]
    # A gradient measures an image and its filter together; longer lists are of like tensors.
    choices = itertools.product(*options) if len(ranks) <= 2 else zip(*options, strict=False)
    for choice in choices:
        yield Way([taken for taken, _ in choice], [given for _, given in choice])


@rule("Size", "Rank")
def count(node: Node) -> Iterator[Way]:
    def of_all(b: Replica, x: Value) -> Value:
        return b.Mul(b.same(x), b.const(b.count))

    yield Way([SUM], [WHOLE])
    for axis in range(len(shape(node.inputs[0]))):
        yield Way([Split(axis)], [WHOLE], of_all if node.op.name == "Size" else None)


@rule("Fill", *names_of(Sample))
def generate(node: Node) -> Iterator[Way]:
    labels = axes(node.outputs[0])
    return along(node, [ShapeOf(labels)], [labels])


@rule("BroadcastTo")
def broadcast(node: Node) -> Iterator[Way]:
    labels = axes(node.outputs[0])
    own = labels[len(labels) - len(shape(node.inputs[0])) :]
    return along(node, [own, ShapeOf(labels)], [labels])


@rule("Tile")
def tile(node: Node) -> Iterator[Way]:
    x, multiples = node.inputs
    for axis, dim in enumerate(shape(x)):
        if dim == 1:
            yield Way([WHOLE, Sizes(axis)], [Split(axis)])
        elif multiples.type.items and multiples.type.items[axis] == 1:
            yield Way([Split(axis), WHOLE], [Split(axis)])


@rule("Reshape")
def reshape(node: Node) -> Iterator[Way]:
    """Blocks stay blocks where as many elements come before the axis in both shapes."""
    yield linear(node)
    before, after = shape(node.inputs[0]), shape(node.outputs[0])
    for old, new in itertools.product(range(len(before)), range(len(after))):
        outer = shapes.product(before[:old])
        if outer is not None and outer == shapes.product(after[:new]):
            yield Way([Split(old), Sizes(new)], [Split(new)])


@rule("ExpandDims", "Squeeze")
def add_or_drop_ones(node: Node) -> Iterator[Way]:
    def numbered(value: Value) -> list[Hashable]:
        numbers = itertools.count()
        return [None if dim == 1 else next(numbers) for dim in shape(value)]

    before, after = numbered(node.inputs[0]), numbered(node.outputs[0])
    # Without a list, Squeeze would also drop an axis of which each replica has one element.
    if node.op.name == "Squeeze" and not node.op.attr("squeeze_dims"):
        raise NotKnownError
    if set(before) - {None} == set(after) - {None}:
        yield linear(node)
        yield from along(node, [before], [after])


@rule("Transpose")
def transpose(node: Node) -> Iterator[Way]:
    labels = axes(node.inputs[0])
    yield linear(node)
    yield from along(node, [labels], [[labels[axis] for axis in ints(node.inputs[1])]])


@rule(*names_of(Concatenation))
def concatenate(node: Node) -> Iterator[Way]:
    position = 0 if node.op.name == "Concat" else len(node.inputs) - 1
    labels = axes(node.outputs[0])
    labels = but(labels, axis_in(node.inputs[position], len(labels)))
    return along(node, [() if i == position else labels for i in range(len(node.inputs))], [labels])


@rule(*names_of(Splitting))
def split(node: Node) -> Iterator[Way]:
    assert isinstance(node.op, Splitting)
    labels = axes(node.inputs[node.op.data_operand])
    labels = but(labels, axis_in(node.inputs[node.op.axis_operand], len(labels)))
    return along(node, [*[()] * node.op.data_operand, labels], [labels] * len(node.outputs))


@rule("Pack", "Unpack")
def stack(node: Node) -> Iterator[Way]:
    is_packing = node.op.name == "Pack"
    labels = axes((node.outputs if is_packing else node.inputs)[0])
    stacked = but(labels, shapes.normalize_axis(node.op.attr("axis"), len(labels)))
    each = [label for label in stacked if label is not None]
    if is_packing:
        return along(node, [each] * len(node.inputs), [stacked])
    return along(node, [stacked], [each] * len(node.outputs))


@rule("Pad", "PadV2", "MirrorPad")
def pad(node: Node) -> Iterator[Way]:
    margins = ints(node.inputs[1])
    labels = but(axes(node.inputs[0]), *(i // 2 for i, size in enumerate(margins) if size))
    return along(node, [labels], [labels])


@rule("ReverseV2", "Cumsum", "Cumprod")
def within_axes(node: Node) -> Iterator[Way]:
    labels = axes(node.inputs[0])
    labels = but(labels, *(shapes.normalize_axis(a, len(labels)) for a in ints(node.inputs[1])))
    return along(node, [labels], [labels])


@rule("Slice")
def cut_box(node: Node) -> Iterator[Way]:
    x, begin, _ = node.inputs
    for axis, (old, new) in enumerate(zip(shape(x), shape(node.outputs[0]), strict=True)):
        if old == new and begin.type.items and begin.type.items[axis] == 0:
            yield Way([Split(axis), WHOLE, Sizes(axis)], [Split(axis)])


@rule("StridedSlice", "StridedSliceGrad")
def subscript(node: Node) -> Iterator[Way]:
    assert isinstance(node.op, Masked)
    is_gradient, bounds = node.op.is_backward, [x.type for x in node.inputs[1:4]]
    whole = shape((node.outputs if is_gradient else node.inputs)[0])
    for old, new in node.op.uncut_axes(whole, *bounds):
        if is_gradient:
            yield Way([Sizes(old), WHOLE, WHOLE, WHOLE, Split(new)], [Split(old)])
        else:
            yield Way([Split(old), WHOLE, WHOLE, WHOLE], [Split(new)])


@rule("OneHot")
def one_hot(node: Node) -> Iterator[Way]:
    labels = axes(node.inputs[0])
    axis = shapes.normalize_axis(node.op.attr("axis"), len(labels) + 1)
    return along(node, [labels], [[*labels[:axis], None, *labels[axis:]]])
