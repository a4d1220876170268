"""Matrix products."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np

from graphwright.ir import Array, Attrs, Computed, DType, Inferred, Unsupported, dtypes, shapes
from graphwright.ir.shapes import Dim, Shape, ShapeError, TensorType
from graphwright.ir.sizes import Types, count_of, elements
from graphwright.ir.traits import ALLOW
from graphwright.ops.families import Contraction, KeepsShape, Layer
from graphwright.ops.numeric import COMPLEX, FLOAT, INDEX, Numeric, namespace
from graphwright.ops.registry import register
from graphwright.ops.strict import decline

_TERM = r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?"
_EQUATION = f"{_TERM}(,{_TERM})?->{_TERM}"


def _product_dims(a: Shape, b: Shape, flip_a: bool, flip_b: bool) -> Shape:
    rows, inner_a = a[::-1] if flip_a else a
    inner_b, columns = b[::-1] if flip_b else b
    shapes.merge(inner_a, inner_b)
    return rows, columns


def _multiply_adds(inputs: Types, output: TensorType, flip_a: bool, flip_b: bool) -> int:
    a, b = ((1, 1, *(x.shape or ())) for x in inputs[:2])
    return elements(output) * max(count_of((a[-1 - flip_a],)), count_of((b[-2 + flip_b],)))


class Product(Contraction, Numeric):
    """A matrix product, or an Einsum."""

    precision = ALLOW
    accepts = FLOAT | COMPLEX | INDEX


@register()
class MatMul(Product, Layer):
    transpose_a: bool
    transpose_b: bool

    def infer(self, a: TensorType, b: TensorType) -> Inferred:
        # The kernel is shared with BatchMatMul, but graphs that give it batches do not load.
        return a.with_shape(_product_dims(a.dims(2), b.dims(2), self.transpose_a, self.transpose_b))

    def compute(self, a: Array, b: Array) -> Computed:
        self.require_kernel(a, b)
        if a.ndim != 2 or b.ndim != 2:
            raise ShapeError("the operands must be matrices")
        a, b = self.working(a), self.working(b)
        return self.rounded((a.T if self.transpose_a else a) @ (b.T if self.transpose_b else b))

    def multiply_adds(self, inputs: Types, output: TensorType) -> int:
        return _multiply_adds(inputs, output, self.transpose_a, self.transpose_b)


@register("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", versions=True)
class BatchMatMul(Product):
    """A product of stacks of matrices. In V3 the operands and the result may differ in type."""

    may_alias_operand = False
    adj_x: bool
    adj_y: bool

    def result_shape(self, x: Shape, y: Shape) -> Shape:
        """Compute the product's shape, or raise ShapeError."""
        if len(x) < 2 or len(y) < 2:
            raise ShapeError("the operands must have at least two axes")
        combine = shapes.merge_shapes if self.name == "BatchMatMul" else shapes.broadcast
        batch = combine(x[:-2], y[:-2]) or ()
        return batch + _product_dims(x[-2:], y[-2:], self.adj_x, self.adj_y)

    def infer(self, x: TensorType, y: TensorType) -> Inferred:
        if x.shape is None or y.shape is None:
            return None
        return TensorType(self.output_dtypes[0], self.result_shape(x.shape, y.shape))

    def compute(self, x: Array, y: Array) -> Computed:
        self.require_kernel(x, y)
        if not x.dtype == y.dtype == self.output_dtypes[0].numpy:
            decline("mixed element types")
            x, y = self.rounded(x), self.rounded(y)
        self.result_shape(x.shape, y.shape)
        x, y = self.working(x), self.working(y)
        x = x.swapaxes(-1, -2).conj() if self.adj_x else x
        y = y.swapaxes(-1, -2).conj() if self.adj_y else y
        return self.rounded(x @ y)

    def multiply_adds(self, inputs: Types, output: TensorType) -> int:
        return _multiply_adds(inputs, output, self.adj_x, self.adj_y)

    @property
    def float32_attrs(self) -> tuple[str, ...]:
        if {*self.input_dtypes, *self.output_dtypes} != {dtypes.FLOAT32}:
            return ()
        return ("T",) if "T" in self.attrs else ("Ta", "Tb", "Tout")

    def with_precision(self, dtype: DType) -> tuple[str, Attrs]:
        if "T" in self.attrs:
            return super().with_precision(dtype)
        # With one type V2 does the same, and only it has a float16 kernel on a CPU.
        others = {k: v for k, v in self.attrs.items() if k not in self.float32_attrs}
        return "BatchMatMulV2", {**others, "T": dtype}


@register()
class Cross(KeepsShape):
    def run(self, a: Array, b: Array) -> Any:
        if a.shape != b.shape or a.shape[-1:] != (3,):
            raise ShapeError("the operands must have one shape, which ends in 3")
        return namespace(a, b).cross(a, b)


@register()
class Einsum(Product):
    equation: str

    def _terms(self, count: int) -> tuple[list[str], str]:
        """The labels of each operand and of the result, with one dot for an ellipsis."""
        left, _, result = self.equation.replace("...", ".").partition("->")
        terms = left.split(",")
        if len(terms) != count or not re.fullmatch(_EQUATION, self.equation):
            raise ShapeError(f"cannot read the equation {self.equation!r}")
        return terms, result

    def _sizes(self, terms: list[str], operands: list[Shape]) -> tuple[dict[str, Dim], Shape]:
        """The size for each label, and the shape that the ellipses broadcast to."""
        sizes: dict[str, Dim] = {}
        batch: Shape = ()
        for term, shape in zip(terms, operands, strict=True):
            before, dot, after = term.partition(".")
            start, end = len(before), len(shape) - len(after)
            if end < start or (end > start and not dot):
                raise ShapeError(f"{term!r} does not fit rank {len(shape)}")
            batch = shapes.broadcast(batch, shape[start:end]) or ()
            for label, dim in zip(before + after, shape[:start] + shape[end:], strict=True):
                sizes[label] = shapes.merge(sizes.get(label), dim)
        return sizes, batch

    def infer(self, *operands: TensorType) -> Inferred:
        terms, result = self._terms(len(operands))
        ranked = [i for i, x in enumerate(operands) if x.shape is not None]
        if "." in result and any("." in t for i, t in enumerate(terms) if i not in ranked):
            return None
        known = [operands[i].shape or () for i in ranked]
        sizes, batch = self._sizes([terms[i] for i in ranked], known)
        parts = (batch if label == "." else (sizes.get(label),) for label in result)
        return operands[0].with_shape(sum(parts, ()))

    def compute(self, *operands: Array) -> Computed:
        self.require_kernel(*operands)
        terms, result = self._terms(len(operands))
        if len(set(result)) != len(result) or not set(result) <= {".", *"".join(terms)}:
            raise Unsupported("the result repeats a label, or has one of its own")
        sizes, batch = self._sizes(terms, [x.shape for x in operands])
        if batch and "." not in result:
            raise ShapeError("the result must keep the axes of the ellipsis")
        summed = tuple(size for label, size in sizes.items() if label not in result)
        self.require_short_sum(math.prod(shapes.all_ints(summed) or ()))
        return self.rounded(np.einsum(self.equation, *map(self.working, operands), optimize=True))

    def multiply_adds(self, inputs: Types, output: TensorType) -> int:
        terms, _, kept = self.equation.partition("->")
        summed: dict[str, int] = {}
        for term, operand in zip(terms.split(","), inputs, strict=False):
            shape, (before, _, after) = operand.shape or (), term.partition("...")
            ends = [*zip(before, shape, strict=False), *zip(after[::-1], shape[::-1], strict=False)]
            summed.update((k, dim) for k, dim in ends if k not in kept and type(dim) is int)
        return elements(output) * count_of(tuple(summed.values()))
