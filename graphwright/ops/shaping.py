"""Ops that give the same data another shape, order of axes or element type."""

from __future__ import annotations

import math
from typing import Any, TypeVar

import numpy as np

from graphwright.ir import Array, Computed, Inferred, Op, Unsupported, shapes, symbols
from graphwright.ir.shapes import Dim, Shape, ShapeError, TensorType
from graphwright.ir.symbols import Symbolic
from graphwright.ir.traits import INHERITED, SMOOTH, STEP, Outputs, Ports
from graphwright.ops import indices
from graphwright.ops.families import DataMovement
from graphwright.ops.measuring import may_be_one
from graphwright.ops.registry import derive, register
from graphwright.ops.strict import decline

Size = TypeVar("Size", bound=Dim)


def _missing_size(source: Shape, stated: Shape) -> Dim:
    """What -1 stands for beside the `stated` sizes.

    When a stated size is 0, TensorFlow leaves the zeros out of both products. So a symbol, which
    may be 0, cancels only against an equal size or a broadcast of it.
    """
    divisor = shapes.product(stated)
    if isinstance(divisor, int) and divisor:
        return shapes.quotient(shapes.product(source), divisor)
    remaining, factors = list(source), list[Dim]()
    unknown = [dim for dim in stated if not isinstance(dim, int)]
    for dim in unknown:
        if dim is not None and dim in remaining:
            remaining.remove(dim)
        elif len(unknown) == 1 and (found := _stretched(remaining, dim)):
            remaining.remove(found[0])
            factors.append(found[1])
        else:
            return None
    numbers = [dim for dim in remaining if isinstance(dim, int)]
    nonzero = math.prod(dim for dim in stated if isinstance(dim, int) and dim)
    if len(numbers) == len(remaining) and not factors:
        return (
            None if divisor != 0 and 0 in numbers else math.prod(filter(None, numbers)) // nonzero
        )
    if not isinstance(divisor, Symbolic) or None in remaining or 0 in numbers:
        return None
    beside = divisor._replace(factor=1)
    factors += (symbols.rest(dim, beside) for dim in remaining if isinstance(dim, Symbolic))
    return shapes.product([shapes.quotient(math.prod(numbers), nonzero), *factors])


def _stretched(sizes: list[Dim], dim: Dim) -> tuple[Dim, Dim] | None:
    """The first of these sizes that is a broadcast of `dim`, and its ratio to that."""
    for size in (size for size in sizes if isinstance(size, Symbolic)):
        if isinstance(dim, Symbolic) and (ratio := symbols.stretch(size, dim)):
            return size, ratio
    return None


def _without_wrapping(source: Shape | None, target: Shape) -> Shape:
    """A size that divides the number of elements has not overflowed. Any other may even be -1."""
    size, plain = None if source is None else shapes.product(source), map(shapes.unwrapped, target)
    return tuple(
        None if shapes.may_wrap(dim) and shapes.quotient(size, known) is None else known
        for dim, known in zip(target, plain, strict=True)
    )


def _resolved(source: Shape | None, target: Shape) -> Shape:
    """The shape that Reshape gives when asked for `target`."""
    if target.count(-1) > 1 or any(isinstance(dim, int) and dim < -1 for dim in target):
        raise ShapeError(f"{target} is not a shape")
    if any(map(shapes.may_wrap, target)):
        target = _without_wrapping(source, target)
    if -1 in target:
        axis = target.index(-1)
        stated = target[:axis] + target[axis + 1 :]
        size = None if source is None else _missing_size(source, stated)
        target = indices.resized(target, axis, size)
    elif source is not None and target.count(None) == 1:
        # Beside a size that may be 0, an unknown one can be anything.
        divisor = shapes.product(dim for dim in target if dim is not None)
        if not isinstance(divisor, Symbolic):
            size = shapes.quotient(shapes.product(source), divisor)
            target = indices.resized(target, target.index(None), size)
    if source is not None:
        shapes.merge(shapes.product(source), shapes.product(target))
    return target


def _reshaped(x: TensorType, shape: Shape) -> TensorType:
    is_tracked = x.items is not None and shapes.all_ints(shape) is not None
    return TensorType(x.dtype, shape, x.items if is_tracked else None)


class Rearrangement(DataMovement):
    """An op that gives all elements of its first operand once: a reshape or a transpose."""

    keeps_splats, sign = True, INHERITED


class Reshaping(Rearrangement):
    """An op that changes the shape and keeps the order of the elements."""

    is_view = True


@register()
class Reshape(Reshaping):
    def infer(self, x: TensorType, shape: TensorType) -> Inferred:
        target = indices.entries(shape)
        return None if target is None else _reshaped(x, _resolved(x.shape, target))

    def compute(self, x: Array, shape: Array) -> Computed:
        target = shapes.all_ints(_resolved(x.shape, indices.vector(np.atleast_1d(shape))))
        if target is None:
            raise ShapeError("the sizes do not divide the number of elements")
        return x.reshape(target)


@register()
class Squeeze(Reshaping):
    ports = Ports(outputs=Outputs.FEWER_AXES)
    squeeze_dims: tuple[int, ...]

    def _squeezed(self, shape: tuple[Size, ...]) -> tuple[Size, ...]:
        if not self.squeeze_dims:
            return tuple([dim for dim in shape if dim != 1])
        axes = {shapes.normalize_axis(axis, len(shape)) for axis in self.squeeze_dims}
        for axis in axes:
            shapes.merge(shape[axis], 1)
        return tuple([dim for axis, dim in enumerate(shape) if axis not in axes])

    def infer(self, x: TensorType) -> Inferred:
        if x.shape is None:
            return None
        shape = self._squeezed(x.shape)
        if not self.squeeze_dims and any(map(may_be_one, shape)):
            return None
        return _reshaped(x, shape)

    def compute(self, x: Array) -> Computed:
        return x.reshape(self._squeezed(x.shape))


@register()
class ExpandDims(Reshaping):
    def infer(self, x: TensorType, axis: TensorType) -> Inferred:
        if x.shape is None:
            return None
        at = indices.only_int(axis)
        if at is None:
            return x.with_shape((None,) * (len(x.shape) + 1))
        at = shapes.normalize_axis(at, len(x.shape) + 1)
        return _reshaped(x, (*x.shape[:at], 1, *x.shape[at:]))

    def compute(self, x: Array, axis: Array) -> Computed:
        at = shapes.normalize_axis(axis.item(), x.ndim + 1)
        return x.reshape((*x.shape[:at], 1, *x.shape[at:]))


def _permutation(order: tuple[int, ...], rank: int) -> tuple[int, ...]:
    axes = tuple([shapes.normalize_axis(axis, rank) for axis in order])
    if not len(set(axes)) == len(axes) == rank:
        raise ShapeError(f"{order} does not permute {rank} axes")
    return axes


class _Transposing(Op):
    def infer(self, x: TensorType, perm: TensorType) -> Inferred:
        order = perm.ints
        if order is None:
            listed = indices.entries(perm)
            return indices.unsized(x) if listed is None else x.with_shape((None,) * len(listed))
        shape = x.dims(len(order))
        result = x.with_shape(tuple([shape[axis] for axis in _permutation(order, len(order))]))
        if x.items and (sizes := shapes.all_ints(shape)):
            places = np.arange(len(x.items)).reshape(sizes).transpose(order).flat
            return result._replace(items=tuple(x.items[place] for place in places))
        return result

    def compute(self, x: Array, perm: Array) -> Array:
        return x.transpose(_permutation(indices.vector(perm), x.ndim))


@register()
class Transpose(_Transposing, Rearrangement):
    ports = Ports(axes=1, outputs=Outputs.SAME)


@register()
class ConjugateTranspose(_Transposing):
    conditioning = SMOOTH

    def compute(self, x: Array, perm: Array) -> Array:
        return super().compute(x.conj() if x.dtype.kind == "c" else x, perm)


@register()
class InvertPermutation(Op):
    def infer(self, x: TensorType) -> Inferred:
        return x.with_shape(x.dims(1))

    def compute(self, x: Array) -> Computed:
        order = indices.sizes(x)
        return np.argsort(_permutation(order, len(order))).astype(x.dtype)


@register()
class Bitcast(Op):
    is_view = reads_bits = True
    conditioning = STEP

    def _shape(self, shape: tuple[Size, ...], source: np.dtype[Any]) -> tuple[Size | int, ...]:
        """A narrower type adds an axis, and a wider one uses the last axis up."""
        target = self.output_dtypes[0].storage
        assert target is not None
        if source.itemsize >= target.itemsize:
            parts = source.itemsize // target.itemsize
            return shape if parts == 1 else (*shape, parts)
        shapes.merge(shape[-1] if shape else 1, target.itemsize // source.itemsize)
        return shape[:-1]

    def infer(self, x: TensorType) -> Inferred:
        target = self.output_dtypes[0]
        if x.shape is None or x.dtype.storage is None or target.storage is None:
            return None
        return TensorType(target, self._shape(x.shape, x.dtype.storage))

    def compute(self, x: Array) -> Computed:
        if self.output_dtypes[0].is_quantized:
            decline("a constant of a quantized type cannot be read again")
        target = self.output_dtypes[0].storage
        if target is None or target.kind in "bO" or x.dtype.kind in "bO":
            raise Unsupported("only numbers can be reinterpreted")
        return x.ravel().view(target).reshape(self._shape(x.shape, x.dtype))


derive(Op, "NextAfter SerializeTensor ParseTensor DecodeRaw", reads_bits=True)
