"""Dense linear algebra on stacks of matrices.

None of it is folded: its rounding errors grow with a matrix's condition number, and each library
chooses the signs of singular vectors and eigenvectors in its own way.
"""

from __future__ import annotations

import contextlib
from typing import Any, ClassVar

import numpy as np

from graphwright.ir import Array, Computed, Inferred, Op, Shape, ShapeError, TensorType, shapes
from graphwright.ir.traits import THRESHOLD
from graphwright.ops.numeric import namespace, widened
from graphwright.ops.registry import register

SINGULAR = "a matrix is not invertible"
RANK_DEFICIENT = "a matrix is rank deficient: set fast=False, or a larger l2_regularizer"
NOT_A_NUMBER = "a matrix holds NaN, so it has no eigenvalues"


def adjoint(x: Any) -> Any:
    """Conjugate and transpose each matrix."""
    return x.swapaxes(-1, -2).conj()


def _least(sizes: Shape) -> int | None:
    known = shapes.all_ints(sizes)
    return None if known is None else min(known)


class MatrixOp(Op):
    """An op on matrices. A subclass states its results' shapes, and computes them in `apply`."""

    conditioning = THRESHOLD
    is_square: ClassVar[bool] = True

    def result_shapes(self, x: Shape, /, *others: Shape) -> list[Shape]:
        """Give the shape of each result."""
        return [x]

    def checked_shapes(self, x: Shape, *others: Shape) -> list[Shape]:
        """Give the shape of each result, or raise if the operands do not fit."""
        if min(map(len, (x, *others[:1]))) < 2:
            raise ShapeError("a matrix needs two axes")
        if self.is_square:
            x = (*x[:-2], *[shapes.merge(*x[-2:])] * 2)
        return self.result_shapes(x, *others[:1])

    def infer(self, *operands: TensorType) -> Inferred:
        ranked = [x.shape for x in operands[:2] if x.shape is not None]
        if len(ranked) < len(operands[:2]):
            return None
        return list(map(TensorType, self.output_dtypes, self.checked_shapes(*ranked)))

    def oriented(self, x: Any) -> Any:
        """Take the adjoint, if the op asks for that."""
        return adjoint(x) if self.attr("adjoint") else x

    def apply(self, *operands: Any, **_: Any) -> Computed:
        """Compute the results from operands that fit, of at least 32 bits."""
        raise NotImplementedError

    def run(self, *operands: Array) -> Computed:
        self.checked_shapes(*(x.shape for x in operands))
        return self.apply(*map(widened, operands))


def _cholesky(x: Array) -> Array:
    """A matrix that is not positive definite gives NaN."""
    with contextlib.suppress(np.linalg.LinAlgError):
        return np.linalg.cholesky(x)
    return np.stack(list(map(_cholesky, x))) if x.ndim > 2 else np.tril(np.full_like(x, np.nan))


def _solve(x: Array, rhs: Array) -> Array:
    try:
        return np.linalg.solve(x, rhs) if rhs.size else rhs
    except np.linalg.LinAlgError:
        raise ValueError(SINGULAR) from None


def _finite(x: Any) -> tuple[Any, Any]:
    """LAPACK fails on NaN and infinity. Clear such matrices, and give a factor that marks them."""
    xp = namespace(x)
    is_finite = xp.isfinite(x).all((-2, -1), keepdims=True)
    return xp.where(is_finite, x, 0), xp.where(is_finite, 1, np.nan).astype(x.real.dtype)


def singular(x: Any, is_full: bool) -> tuple[Any, Any, Any]:
    """Give the singular values, and the left and the right vectors."""
    x, mark = _finite(x)
    u, s, vh = namespace(x).linalg.svd(x, is_full)
    return s * mark[..., 0], u * mark, adjoint(vh) * mark


def pseudo_inverse(x: Any) -> Any:
    """Invert each matrix, with the singular values that rounding could explain taken for 0."""
    x, mark = _finite(x)
    return namespace(x).linalg.pinv(x, float(np.finfo(x.dtype).eps) * min(x.shape[-2:])) * mark


@register()
class Cholesky(MatrixOp):
    def apply(self, x: Array) -> Computed:
        return _cholesky(x)


@register()
class MatrixInverse(MatrixOp):
    def apply(self, x: Array) -> Computed:
        return _solve(
            self.oriented(x), np.broadcast_to(np.eye(x.shape[-1], dtype=x.dtype), x.shape)
        )


@register("MatrixDeterminant", "LogMatrixDeterminant")
class Determinant(MatrixOp):
    def result_shapes(self, x: Shape, /, *_: Shape) -> list[Shape]:
        return [x[:-2]] * len(self.output_dtypes)

    def apply(self, x: Array) -> Any:
        if self.name == "MatrixDeterminant":
            return np.linalg.det(x)
        sign, log = np.linalg.slogdet(x)
        return [np.where(np.isnan(log), np.nan, sign), log]


@register()
class MatrixSolve(MatrixOp):
    def result_shapes(self, x: Shape, /, *others: Shape) -> list[Shape]:
        (*batch, rows, columns), (*own, height, width) = x, others[0]
        shapes.merge(rows, height)
        join = shapes.broadcast if self.name == "MatrixTriangularSolve" else shapes.merge_shapes
        return [(*(join(tuple(batch), tuple(own)) or ()), columns, width)]

    def apply(self, x: Array, rhs: Array, *_: Array) -> Computed:
        return _solve(self.oriented(x), rhs)


@register()
class MatrixTriangularSolve(MatrixSolve):
    """A zero on the diagonal is no error: it gives infinity or NaN."""

    def apply(self, x: Array, rhs: Array, *_: Array) -> Computed:
        order = 1 if self.attr("lower") != self.attr("adjoint") else -1
        x, rhs = self.oriented(x)[..., ::order, ::order], rhs[..., ::order, :]
        y = np.zeros(np.broadcast_shapes(x.shape[:-2], rhs.shape[:-2]) + rhs.shape[-2:], x.dtype)
        for i in range(x.shape[-1]):
            known = x[..., i, None, :i] @ y[..., :i, :]
            y[..., i, :] = (rhs[..., i, :] - known[..., 0, :]) / x[..., i, i, None]
        return y[..., ::order, :]


@register()
class MatrixSolveLs(MatrixSolve):
    """Least squares: if `fast`, by the normal equations, and else the solution of least norm."""

    is_square = False

    def gramian(self, x: Any, regularizer: Any) -> Any:
        """Give the matrix of the normal equations, in the smaller of its two forms."""
        product = adjoint(x) @ x if x.shape[-2] >= x.shape[-1] else x @ adjoint(x)
        return product + regularizer.astype(x.dtype) * np.eye(product.shape[-1], dtype=x.dtype)

    def by_factor(self, x: Any, rhs: Any, factor: Any) -> Any:
        """Solve the normal equations, given the Cholesky factor of their matrix."""
        solve, is_tall = namespace(x).linalg.solve, x.shape[-2] >= x.shape[-1]
        y = solve(adjoint(factor), solve(factor, adjoint(x) @ rhs if is_tall else rhs))
        return y if is_tall else adjoint(x) @ y

    def apply(self, x: Array, rhs: Array, *others: Array) -> Any:
        if not others[0] >= 0:
            raise ValueError("l2_regularizer is negative")
        if not self.attr("fast"):
            return pseudo_inverse(x) @ rhs
        factor = _cholesky(gramian := self.gramian(x, others[0]))
        if np.isnan(factor).any() and np.isfinite(gramian).all():
            raise ValueError(RANK_DEFICIENT)
        return self.by_factor(x, rhs, factor)


@register()
class Lu(MatrixOp):
    def result_shapes(self, x: Shape, /, *_: Shape) -> list[Shape]:
        return [x, x[:-1]]

    def apply(self, x: Array) -> Computed:
        factors, orders = x.copy(), np.zeros(x.shape[:-1], int) + np.arange(x.shape[-1])
        for index in np.ndindex(x.shape[:-2]):
            lu, order = factors[index], orders[index]
            for i in range(len(lu)):
                pair = [i, i + int(np.abs(lu[i:, i]).argmax())]
                lu[pair], order[pair] = lu[pair[::-1]], order[pair[::-1]]
                if lu[i, i] == 0:
                    raise ValueError(SINGULAR)
                lu[i + 1 :, i] /= lu[i, i]
                lu[i + 1 :, i + 1 :] -= np.outer(lu[i + 1 :, i], lu[i, i + 1 :])
        return [factors, orders]


@register()
class Qr(MatrixOp):
    is_square = False

    def result_shapes(self, x: Shape, /, *_: Shape) -> list[Shape]:
        inner = x[-2] if self.attr("full_matrices") else _least(x[-2:])
        return [(*x[:-1], inner), (*x[:-2], inner, x[-1])]

    def apply(self, x: Array) -> Computed:
        return list(np.linalg.qr(x, "complete" if self.attr("full_matrices") else "reduced"))


@register()
class Svd(MatrixOp):
    """Vectors that are not asked for are scalars."""

    is_square = False

    def result_shapes(self, x: Shape, /, *_: Shape) -> list[Shape]:
        batch, least, is_full = x[:-2], _least(x[-2:]), self.attr("full_matrices")
        vectors = [(*batch, size, size if is_full else least) for size in x[-2:]]
        return [(*batch, least), *(vectors if self.attr("compute_uv") else [(), ()])]

    def apply(self, x: Array) -> Any:
        s, *vectors = singular(x, self.attr("full_matrices") and self.attr("compute_uv"))
        return [s, *(vectors if self.attr("compute_uv") else (0, 0))]


@register()
class SelfAdjointEigV2(MatrixOp):
    """It reads the lower triangle. Vectors that are not asked for are a scalar."""

    def result_shapes(self, x: Shape, /, *_: Shape) -> list[Shape]:
        return [x[:-1], x if self.attr("compute_v") else ()]

    def apply(self, x: Array) -> Any:
        if np.isnan(x := np.tril(x)).any():
            raise ValueError(NOT_A_NUMBER)
        x, mark = _finite(x)
        values, vectors = np.linalg.eigh(x)
        return [values * mark[..., 0], vectors * mark if self.attr("compute_v") else 0]
