"""Cases for diagonals and dense linear algebra."""

import numpy as np
import tensorflow as tf

from tests.executors.edges.oracle import RawOp, each

raw = tf.raw_ops


def _band(x, version, k, **align):
    part, diagonal, setter = (RawOp(f"Matrix{n}{version}") for n in ("DiagPart", "Diag", "SetDiag"))
    packed = part(x(x.n, 3, 4), k, x(), **align)
    return packed, diagonal(packed, k, 3, 4, x(), **align), setter(x(x.n, 3, 4), packed, k, **align)


DIAGONALS = {
    "main": lambda x: [
        raw.MatrixDiag(diagonal=x(2, x.n)),
        raw.MatrixDiagPart(input=x(2, x.n)),
        raw.MatrixSetDiag(input=x(x.n, 4), diagonal=x(x.n)),
    ],
    # TensorFlow differentiates this as if it had the alignment of V3.
    "V2": lambda x: _band(x.forward_only(), "V2", (-2, 2)),
    "V3": lambda x: _band(x, "V3", (-1, 3), align="RIGHT_LEFT"),
}


def _regular(x, rows=3, columns=3):
    """Far from singular, and with singular values far apart."""
    return (
        x.finite().any_zero()(x.n, rows, columns) / 4
        + np.eye(rows, columns) * [2, 4, 8, 8][:columns]
    )


def _svd(x, *size, **attrs):
    """The signs of the vectors cancel."""
    s, u, v = raw.Svd(input=_regular(x, *size), **attrs)
    return (
        s,
        u * tf.math.conj(u),
        tf.matmul(u[..., : min(size)], v[..., : min(size)], adjoint_b=True),
    )


def _eigen(x):
    values, vectors = raw.SelfAdjointEigV2(input=_regular(x))
    return values, vectors * tf.math.conj(vectors)


ALGEBRA = {
    "Cross": lambda x: tf.linalg.cross(x.any_zero()(x.n, 3), x(x.n, 3)),
    "Cholesky": lambda x: tf.linalg.cholesky(_regular(x)),
    "MatrixInverse": lambda x: tf.linalg.inv(_regular(x), adjoint=True),
    "MatrixDeterminant": lambda x: tf.linalg.det(x.finite().any_zero()(x.n, 4, 4) / 2),
    "LogMatrixDeterminant": lambda x: list(tf.linalg.slogdet(-_regular(x))),
    "MatrixSolve": lambda x: tf.linalg.solve(_regular(x), x(x.n, 3, 2)),
    "MatrixTriangularSolve": lambda x: tf.linalg.triangular_solve(
        _regular(x), x(3, 2), adjoint=True
    ),
    **each("MatrixSolveLs", lambda x, op: op(_regular(x, 2, 3), x(x.n, 2, 1), 0.5)),
    "Lu": lambda x: list(tf.linalg.lu(_regular(x)[:, ::-1])),
    "Qr": lambda x: list(tf.linalg.qr(_regular(x, 2, 3) + 0.1)),
    "Svd": lambda x: _svd(x, 3, 2, full_matrices=True),
    "SelfAdjointEigV2": _eigen,
}
