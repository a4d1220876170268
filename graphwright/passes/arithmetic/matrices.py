"""Gives a dense layer one form, a MatMul and a BiasAdd, which other rules and kernels know."""

from __future__ import annotations

import math

import numpy as np

from graphwright.ir import Tensor, Value, shapes
from graphwright.ops.numeric import FULL_FLOAT
from graphwright.passes.arithmetic import layers
from graphwright.passes.arithmetic.layout import permutation
from graphwright.rewrite import EXACT, ROUNDING, Builder, Replacement, algebra, constant
from graphwright.rewrite.sizes import static_target


def _as_matrix_product(
    b: Builder, x: Value, matrix: Value, added: int, **flags: bool
) -> Value | None:
    """The last axes of x, with as many elements as the matrix takes, become `added` others."""
    result, sizes = b.type.shape, shapes.all_ints(matrix.type.shape)
    if result is None or not sizes or 0 in sizes or x.dtype not in FULL_FLOAT:
        return None
    kept = len(result) - added
    fixed, last = static_target(result), shapes.all_ints(result[kept:])
    if last is None or (fixed is None and 0 in result):
        return None
    rows = b.Reshape(x, b.indices([-1, sizes[bool(flags.get("transpose_b"))]]))
    if fixed is None:
        leading = b.Slice(b.Shape(x), b.indices([0]), b.indices([kept]))
        target = b.ConcatV2([leading, b.indices(last)], b.indices(0))
    else:
        target = b.indices(fixed)
    return b.Reshape(b.MatMul(rows, matrix, **flags), target)


@algebra("BatchMatMul(x, matrix, adj_x=False)", ROUNDING)
def batch_of_rows(b: Builder, x: Value, matrix: Value) -> Replacement:
    """A BatchMatMul with one matrix becomes a MatMul."""
    rank, sizes = x.type.rank or 0, shapes.all_ints(matrix.type.shape) or ()
    if rank < 3 or not 2 <= len(sizes) <= rank or set(sizes[:-2]) - {1}:
        return b.decline("its second operand is not one matrix of known shape")
    if x.type.dims(rank)[-1] != sizes[-2:][b.attr("adj_y")]:
        return None
    matrix = b.Reshape(matrix, b.indices(sizes[-2:])) if sizes[:-2] else matrix
    return _as_matrix_product(b, x, matrix, 1, transpose_b=b.attr("adj_y"))


@algebra("Einsum(x, const(weights))", ROUNDING)
def einsum_to_matmul(b: Builder, x: Value, weights: Tensor) -> Replacement:
    """An Einsum with constant weights becomes a MatMul.

    As in "abc,cde->abde": the last axes of x meet some of the weights', in any order.
    """
    terms, _, result = b.attr("equation").partition("->")
    left, _, right = terms.partition(",")
    kept = left.rstrip(right)
    summed, added = left[len(kept) :], result[len(kept) :]
    is_dense = summed and result.startswith(kept) and sorted(summed + added) == sorted(right)
    if not is_dense or "." in right or not len(set(right)) == len(right) == len(weights.shape):
        return b.decline("its equation is not that of a dense layer")
    named = kept.replace("...", "")
    if len(set(named + right)) != len(named + right):
        return None
    ordered = weights.array.transpose([right.index(label) for label in summed + added])
    if x.type.shape is None or x.type.shape[-len(summed) :] != ordered.shape[: len(summed)]:
        return None
    rows = math.prod(ordered.shape[: len(summed)])
    if not weights.size:
        return None
    if not layers.is_own(b, b.root.inputs[1]):
        return b.decline("its weights are shared, so the file would grow")
    return _as_matrix_product(b, x, b.const(ordered.reshape(rows, -1)), len(added))


@algebra("MatMul(x, const(_), transpose_b=True)", ROUNDING)
def transpose_weights(b: Builder, x: Value) -> Replacement:
    """A MatMul's constant weights are stored as they are read.

    A CPU reads a transposed right operand up to twice as slowly.
    """
    weights = layers.own_weights(b, b.root)
    if weights is None:
        return None
    return b.like(b.root.op, x, b.const(np.ascontiguousarray(weights.array.T)), transpose_b=False)


@algebra("Add(product := once((MatMul | Conv2D)(*_)), bias)", EXACT)
def add_as_bias(b: Builder, product: Value, bias: Value) -> Replacement:
    """A vector added to a layer becomes a BiasAdd.

    Only a BiasAdd is fused with the layer before it.
    """
    shape = product.type.shape
    if not shape or not isinstance(shape[-1], int) or bias.dtype not in FULL_FLOAT:
        return b.decline("the layer's number of channels is not known, or it is not in full floats")
    if layers.channel_axis(product.node) != -1 or layers.has_groups(product.node):
        return b.decline("the layer has its channels first, or in groups")
    if (row := constant(bias)) and row.shape == (1, shape[-1]):
        bias = b.const(row.array[0])
    if bias.type.shape != shape[-1:]:
        return b.decline("what is added is not known to be one number for each channel")
    return b.BiasAdd(product, bias)


@algebra("(Add | Mul)(once(Reshape(product := once(MatMul(*_)), shape)), const(each))", EXACT)
def before_splitting_heads(b: Builder, product: Value, shape: Value, each: Tensor) -> Replacement:
    """A bias or a gain for each attention head is applied before the heads are split."""
    result, rank = b.root.inputs[constant(b.root.inputs[0]) is not None].type.shape, len(each.shape)
    is_per_head = rank > 1 and result is not None and result[-rank:] == each.shape
    if not is_per_head or product.type.dims(2)[1] != each.size:
        return None
    return b.Reshape(b.apply(b.root.op, product, b.const(each.array.reshape(-1))), shape)


def _swapped(order: tuple[int, ...]) -> list[int]:
    return [*order[:-2], order[-1], order[-2]]


@algebra(
    "Transpose(product := once(BatchMatMul(once(Transpose(x, const(first))),"
    " once(Transpose(y, const(second))))), const(last))",
    EXACT,
    floats=ROUNDING,
)
def transpose_of_product(
    b: Builder, product: Value, x: Value, first: Tensor, y: Value, second: Tensor, last: Tensor
) -> Replacement:
    """(A B)'  ->  B' A', where both operands are being transposed anyway."""
    op, (left, right, order) = product.node.op, map(permutation, (first, second, last))
    if not (left and right and order) or min(len(left), len(right), len(order)) < 2:
        return None
    if _swapped(order) != sorted(order) or not x.dtype is y.dtype is product.dtype:
        return None
    operands = b.Transpose(y, b.indices(_swapped(right))), b.Transpose(x, b.indices(_swapped(left)))
    return b.like(op, *operands, adj_x=op.attr("adj_y"), adj_y=op.attr("adj_x"))
