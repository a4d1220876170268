"""Diagonals and dense linear algebra. The derivatives are TensorFlow's, which stay finite."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphwright.executors.xla.arrays import as_traced, known
from graphwright.executors.xla.derivatives import constant, straight_through, without_derivative
from graphwright.executors.xla.table import PRECISION, Site, lowers, share
from graphwright.executors.xla.values import Operand, Traced
from graphwright.ops import diagonals, matrices, names_of
from graphwright.ops.matrices import adjoint
from graphwright.ops.numeric import widened
from graphwright.ops.strict import relaxed

_BROADENING = 1e-20
"""Keeps the reciprocal finite where two eigenvalues or singular values are equal."""

share(*names_of(diagonals.MatrixSetDiag), static=[2])


@lowers(*names_of(diagonals.MatrixDiag, diagonals.MatrixDiagPart))
def _diagonals(at: Site, x: Traced, *others: Operand) -> Traced:
    """The last operand is the filler, which gets no gradient."""
    with relaxed():
        return at.op.run(
            x, *map(known, others[:-1]), *(constant(as_traced(y)) for y in others[-1:])
        )


def _on_matrices(*names: str) -> Callable[[Callable[..., Any]], None]:
    """Register a function that gets operands which fit, of at least 32 bits."""

    def register(function: Callable[..., Any]) -> None:
        @lowers(*names)
        def lowering(at: Site, *operands: Traced) -> list[Traced]:
            at.op.checked_shapes(*(x.shape for x in operands))
            with relaxed(), jax.default_matmul_precision(PRECISION):
                if any(0 in x.shape for x in operands):
                    result = at.op.run(*(np.zeros(x.shape, x.dtype) for x in operands))
                else:
                    result = function(at, *map(widened, operands))
            listed = result if isinstance(result, list | tuple) else [result]
            return [jnp.asarray(y).astype(at.dtype(output)) for output, y in enumerate(listed)]

    return register


def _differentiated(function: Callable[..., Any], tangent: Callable[..., Any], x: Traced) -> Any:
    """Apply a function whose derivative is `tangent(dx, x, result)`."""
    custom = jax.custom_jvp(lambda x: function(x))

    def jvp(primals: Any, tangents: Any) -> Any:
        with jax.default_matmul_precision(PRECISION):
            return (y := custom(*primals)), tangent(*tangents, *primals, y)

    custom.defjvp(jvp)
    return custom(x)


def _diagonal(x: Traced) -> Traced:
    return x.diagonal(0, -2, -1)


def _reciprocal(x: Traced) -> Traced:
    return x / (x * x + _BROADENING)


def _over_gaps(values: Traced) -> Traced:
    is_own = jnp.eye(values.shape[-1], dtype=bool)  # The second derivative would overflow there.
    return _reciprocal(jnp.where(is_own, 1, values[..., None, :] - values[..., None])) * ~is_own


def _cholesky(x: Traced) -> Traced:
    """It reads the lower triangle, but both triangles share the gradient."""
    return lax.linalg.cholesky(straight_through(x, (x + adjoint(x)) / 2), symmetrize_input=False)


_on_matrices("Cholesky")(lambda _, x: _cholesky(x))


@_on_matrices("Lu")
def _lu(at: Site, x: Traced) -> Any:
    return _factored(at, x)


def _factored(at: Site, x: Traced) -> tuple[Traced, Traced]:
    factors, _, order = lax.linalg.lu(x)
    at.require(_diagonal(constant(factors)) != 0, matrices.SINGULAR)
    return factors, order


@_on_matrices("MatrixSolve", "MatrixInverse")
def _solve(at: Site, x: Traced, rhs: Traced = None) -> Traced:
    if rhs is None:
        rhs = jnp.broadcast_to(jnp.eye(x.shape[-1], dtype=x.dtype), x.shape)
    _factored(at, constant(x := at.op.oriented(x)))  # XLA merges it with the solver's own.
    return jnp.linalg.solve(x, rhs)


@_on_matrices("MatrixTriangularSolve")
def _substitute(at: Site, x: Traced, rhs: Traced) -> Traced:
    batch = jnp.broadcast_shapes(x.shape[:-2], rhs.shape[:-2])
    x, rhs = (jnp.broadcast_to(y, batch + y.shape[-2:]) for y in (at.op.oriented(x), rhs))
    return lax.linalg.triangular_solve(x, rhs, left_side=True, lower=at["lower"] != at["adjoint"])


@_on_matrices("MatrixSolveLs")
def _least_squares(at: Site, x: Traced, rhs: Traced, regularizer: Traced) -> Traced:
    at.require(regularizer >= 0, "l2_regularizer is negative")
    if not at["fast"]:
        return matrices.pseudo_inverse(x) @ rhs
    factor = _cholesky(gramian := at.op.gramian(x, constant(regularizer)))
    at.require(~jnp.isnan(factor).any() | ~jnp.isfinite(gramian).all(), matrices.RANK_DEFICIENT)
    return at.op.by_factor(x, rhs, factor)


@_on_matrices("MatrixDeterminant")
def _determinant(_: Site, x: Traced) -> Traced:
    def tangent(dx: Traced, x: Traced, _: Traced) -> Traced:
        """By the cofactors, which a singular matrix has too."""
        s, u, v = _singular(False, x)
        others = jnp.where(jnp.eye(s.shape[-1], dtype=bool), 1, s[..., None, :]).prod(-1)
        sign = jnp.linalg.det(u @ adjoint(v))
        return sign * ((u.conj() * others[..., None, :]) @ v.mT * dx).sum((-2, -1))

    return _differentiated(jnp.linalg.det, tangent, x)


@_on_matrices("LogMatrixDeterminant")
def _log_determinant(_: Site, x: Traced) -> list[Traced]:
    def tangent(dx: Traced, x: Traced, _: Traced) -> Traced:
        return (matrices.pseudo_inverse(x).mT * dx).sum((-2, -1))

    log = _differentiated(lambda x: jnp.linalg.slogdet(x)[1].astype(x.dtype), tangent, x)
    return [jnp.where(jnp.isnan(log), np.nan, jnp.linalg.slogdet(constant(x))[0]), log]


@_on_matrices("Qr")
def _qr(at: Site, x: Traced) -> Any:
    rows, columns = x.shape[-2:]
    if rows > columns and at["full_matrices"]:
        reason = at.trace.describe(at.node, "the full factors of a tall matrix have no gradient")
        return without_derivative(reason, jnp.linalg.qr(constant(x), "complete"), [x])
    q, r = jnp.linalg.qr(x[..., :rows])
    return q, jnp.concatenate([r, adjoint(q) @ x[..., rows:]], -1)


@_on_matrices("SelfAdjointEigV2")
def _eigen(at: Site, x: Traced) -> Any:
    def tangent(dx: Traced, _: Traced, result: tuple[Traced, Traced]) -> Any:
        values, vectors = result
        rotated = adjoint(vectors) @ dx @ vectors
        return _diagonal(rotated).real, vectors @ (_over_gaps(values) * rotated)

    at.require(~jnp.isnan(jnp.tril(x)), matrices.NOT_A_NUMBER)
    below = jnp.tril(x, -1)
    x = jnp.where(jnp.eye(x.shape[-1], dtype=bool), x.real, below + adjoint(below))
    values, vectors = _differentiated(lambda x: tuple(jnp.linalg.eigh(x)), tangent, x)
    return values, vectors if at["compute_v"] else 0


@_on_matrices("Svd")
def _svd(at: Site, x: Traced) -> Any:
    s, *vectors = _singular(at["full_matrices"] and at["compute_uv"], x)
    return s, *(vectors if at["compute_uv"] else (0, 0))


def _singular(is_full: bool, x: Traced) -> Any:
    return _differentiated(lambda x: matrices.singular(x, is_full), _svd_tangent, x)


def _svd_tangent(dx: Traced, _: Traced, result: tuple[Traced, Traced, Traced]) -> Any:
    s, u, v = result
    count, by_column = s.shape[-1], s[..., None, :]
    inverse = _reciprocal(by_column)

    def turned(own: Traced, moved: Traced) -> Traced:
        """The tangent of one side's vectors. `moved` is dx applied to the other side's."""
        thin, spare = own[..., :count], own[..., count:]
        rotated = adjoint(thin) @ moved
        scaled = rotated * by_column
        change = thin @ (_over_gaps(s * s) * (scaled + adjoint(scaled)))
        if jnp.iscomplexobj(own):  # Each side takes half of a change of phase.
            change += thin * inverse * 0.5j * _diagonal(rotated).imag[..., None, :]
        if own.shape[-2] > count:
            change += (moved - thin @ rotated) * inverse
        return jnp.concatenate([change, -(thin * inverse) @ adjoint(moved) @ spare], -1)

    left, right = dx @ v[..., :count], adjoint(dx) @ u[..., :count]
    return (u[..., :count].conj() * left).sum(-2).real, turned(u, left), turned(v, right)
