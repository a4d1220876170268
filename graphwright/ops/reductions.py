"""Ops that combine the elements along some axes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from graphwright.ir import Array, Computed, Inferred, Op, Shape, ShapeError, TensorType, shapes
from graphwright.ir.sizes import Types, elements
from graphwright.ir.traits import CLEAR, DENY, INHERITED, SMOOTH, Outputs, Ports
from graphwright.ops import numeric
from graphwright.ops.elementwise import fitting, overflowing
from graphwright.ops.families import ADD, MAX, MIN, MUL, Combiner, Combining, KeepsShape
from graphwright.ops.numeric import BOOL, INDEX, NUMBER, REAL, Numeric, is_float, require_finite
from graphwright.ops.registry import derive, register
from graphwright.ops.strict import decline, is_strict, strict_only

Axes = tuple[int, ...]

_MAX_ARG_RANK = 7
_MAX_DRIFT_ULPS = 64
_FEWER_AXES = Ports(axes=1, outputs=Outputs.FEWER_AXES, exact=False)


def _normalize(axes: Axes, rank: int) -> Axes:
    normal = tuple(shapes.normalize_axis(axis, rank) for axis in axes)
    if len(set(normal)) != len(normal):
        raise ShapeError("an axis is given twice")
    return normal


def _scalar_axis(axis: Array, rank: int) -> int:
    if axis.ndim:
        raise ShapeError("the axis must be a scalar")
    return shapes.normalize_axis(int(axis), rank)


class Reduction(Combining, Numeric):
    """An op that combines the elements along the axes in its second operand."""

    accepts = NUMBER
    ports = _FEWER_AXES
    keep_dims: bool

    def reduce(self, x: Array, axes: Axes, terms: int) -> Any:
        """Combine `terms` elements into each result."""
        raise NotImplementedError

    def reduced_shape(self, shape: Shape, axes: Axes) -> Shape:
        """Give the shape that is left when these axes are reduced."""
        if self.keep_dims:
            return tuple(1 if axis in axes else dim for axis, dim in enumerate(shape))
        return tuple(dim for axis, dim in enumerate(shape) if axis not in axes)

    def infer(self, x: TensorType, axes: TensorType) -> TensorType:
        if x.shape is None:
            return x.with_shape(None)
        shape: Shape | None = None
        if (known := axes.ints) is not None:
            shape = self.reduced_shape(x.shape, _normalize(known, len(x.shape)))
        elif self.keep_dims:
            shape = tuple(1 if dim == 1 else None for dim in x.shape)
        elif isinstance(count := axes.size, int):
            shape = (None,) * (len(x.shape) - count)
        return x.with_shape(shape)

    def compute(self, x: Array, axes: Array) -> Computed:
        self.require_kernel(x)
        if axes.ndim > 1:
            raise ShapeError("the axes must be a scalar or a vector")
        along = _normalize(tuple(axes.ravel().tolist()), x.ndim)
        terms = math.prod(x.shape[axis] for axis in along)
        result = x if terms == 1 else self.rounded(self.reduce(self.working(x), along, terms))
        return result.reshape(shapes.all_ints(self.reduced_shape(x.shape, along)) or ())

    def flops(self, inputs: Types, outputs: Types) -> int:
        return elements(inputs[0])


@register()
class Sum(Reduction):
    combiner, precision, sign = ADD, DENY, INHERITED

    def reduce(self, x: Array, axes: Axes, terms: int) -> Any:
        self.require_short_sum(terms)
        return x.sum(axes, x.dtype)


@register()
class Mean(Reduction):
    combiner, precision, sign = ADD, DENY, INHERITED
    is_average = True

    def reduce(self, x: Array, axes: Axes, terms: int) -> Any:
        self.require_short_sum(terms)
        if terms == 0:
            decline("the mean of nothing is undefined")
        if not self.operand_dtype.is_integer:
            total = x.sum(axes)
            require_finite(self.rounded(total))
            return total / terms
        if x.size and max(int(x.max()), -int(x.min())) * terms >= 2**63:
            decline("the sum may overflow")
        total = x.sum(axes, np.int64)
        if (total.astype(x.dtype) != total).any() or terms > np.iinfo(x.dtype).max:
            decline("kernels sum in types of different widths")
        return np.sign(total) * (np.abs(total) // terms)


@register()
class Prod(Reduction):
    combiner, precision = MUL, DENY

    def infer(self, x: TensorType, axes: TensorType) -> TensorType:
        result = super().infer(x, axes)
        factors = () if x.shape == (0,) else x.items
        if factors is None or x.dtype not in INDEX or result.size != 1:
            return result
        item = overflowing(shapes.product(factors), factors)
        return result._replace(items=(fitting(item, x.dtype),))

    def reduce(self, x: Array, axes: Axes, terms: int) -> Any:
        self.require_short_sum(terms)
        if is_strict() and not self.exact:
            # No partial product, in any order, may overflow or underflow.
            size = np.abs(x)
            largest = self.rounded(np.maximum(size, 1).prod(axes))
            smallest = np.where(size == 0, 1, np.minimum(size, 1)).prod(axes)
            require_finite(largest, self.rounded(4 / smallest))
        return x.prod(axes, x.dtype)


class Extreme(Reduction):
    """Max or Min."""

    accepts = exact_for = REAL
    precision, conditioning, sign = CLEAR, SMOOTH, INHERITED

    def reduce(self, x: Array, axes: Axes, terms: int) -> Any:
        numeric.require_total_order(x)
        if is_float(x):
            x, low, high = numeric.widened(x), -math.inf, math.inf
        else:
            low, high = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
        return x.max(axes, initial=low) if self.combiner is MAX else x.min(axes, initial=high)


class Quantifier(Reduction):
    """All or Any."""

    accepts = BOOL

    def reduce(self, x: Array, axes: Axes, terms: int) -> Any:
        return x.all(axes) if self.combiner is MIN else x.any(axes)


derive(Extreme, "Max", combiner=MAX)
derive(Extreme, "Min", combiner=MIN)
derive(Quantifier, "Any", combiner=MAX)
derive(Quantifier, "All", combiner=MIN)
derive(Op, "EuclideanNorm", precision=DENY)


@register("ArgMax", "ArgMin")
class ArgExtreme(Numeric):
    """ArgMax or ArgMin."""

    accepts = exact_for = REAL | BOOL
    ports = _FEWER_AXES

    def infer(self, x: TensorType, axis: TensorType) -> Inferred:
        if not x.shape:
            return None
        if not (known := axis.ints):
            return TensorType(self.output_dtypes[0], (None,) * (len(x.shape) - 1))
        along = shapes.normalize_axis(known[0], len(x.shape))
        return TensorType(self.output_dtypes[0], x.shape[:along] + x.shape[along + 1 :])

    def comparable(self, x: Array) -> Any:
        """Clamp floats so that NaN and infinity lose to any finite number, as in TensorFlow."""
        xp = numeric.namespace(x)
        limit = xp.finfo(x.dtype).max
        return xp.fmax(x, -limit) if self.name == "ArgMax" else xp.fmin(x, limit)

    def compute(self, x: Array, axis: Array) -> Computed:
        self.require_kernel(x)
        if self.output_dtypes[0] not in INDEX or axis.dtype.itemsize < 4 or x.ndim > _MAX_ARG_RANK:
            decline("short indices and high ranks have kernels only in part")
        numeric.require_no_nan(x)
        along = _scalar_axis(axis, x.ndim)
        if is_float(x):
            x = numeric.widened(x)
            # TensorFlow starts from the last finite number, and so never moves to an infinity.
            require_finite(x.max(along) if self.name == "ArgMax" else x.min(along))
            x = self.comparable(x)
        return self.rounded(x.argmax(along) if self.name == "ArgMax" else x.argmin(along))


@register("Cumsum", "Cumprod")
class Scan(Numeric, KeepsShape):
    """A cumulative sum or product."""

    accepts = NUMBER
    precision = DENY
    ports = Ports(axes=1, exact=False)
    exclusive: bool
    reverse: bool

    def compute(self, x: Array, axis: Array) -> Computed:
        self.require_kernel(x)
        along = _scalar_axis(axis, x.ndim)
        self.require_short_sum(x.shape[along])
        combine = np.add if self.name == "Cumsum" else np.multiply
        order = slice(None, None, -1 if self.reverse else 1)
        terms = np.moveaxis(self.working(x), along, 0)[order]
        if self.exclusive:
            terms = np.concatenate([np.full_like(terms[:1], combine.identity), terms[:-1]])
        result = self.rounded(combine.accumulate(terms, dtype=terms.dtype))
        if combine is np.add:  # The sum starts from 0, so it is never -0.
            result += np.zeros((), result.dtype)
        if not self.exact:
            self._require_in_range(result, terms)
            self._require_no_drift(result, terms, combine)
        return np.moveaxis(result[order], 0, along)

    @strict_only
    def _require_in_range(self, result: Array, terms: Array) -> None:
        """TensorFlow never comes back from a partial result that overflowed or underflowed."""
        require_finite(result)
        if self.name == "Cumprod" and ((result == 0) & np.logical_and.accumulate(terms != 0)).any():
            decline("a partial product underflows")

    @strict_only
    def _require_no_drift(self, result: Array, terms: Array, combine: np.ufunc) -> None:
        """TensorFlow rounds each partial result, and so may end far from the true one."""
        stepwise = combine.accumulate(terms.astype(result.dtype), dtype=result.dtype)
        if (np.abs(stepwise - result) > _MAX_DRIFT_ULPS * np.spacing(np.abs(result))).any():
            decline("rounding errors pile up")


@register()
class L2Loss(Numeric):
    precision = DENY
    ports = Ports(outputs=Outputs.SAME, exact=False)

    def infer(self, x: TensorType) -> Inferred:
        return x.with_shape(())

    def compute(self, x: Array) -> Computed:
        self.require_kernel(x)
        self.require_short_sum(x.size)
        squares = np.square(self.working(x)).sum()
        require_finite(self.rounded(squares))
        return self.rounded(squares / 2)


def reduction_by(combiner: Combiner) -> str:
    """Name the reduction that combines numbers in this way."""
    return {ADD: "Sum", MUL: "Prod"}.get(combiner, combiner.value)
