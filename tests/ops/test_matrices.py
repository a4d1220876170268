import numpy as np
import pytest

from graphwright.ir.traits import THRESHOLD
from tests.support.kernels import build, check_op

SQUARE, TALL = (np.tile(np.eye(rows, 3, dtype=np.float32), (2, 1, 1)) for rows in (3, 4))
CASES = [
    *((name, [SQUARE], {}) for name in ("Cholesky", "MatrixInverse", "LogMatrixDeterminant", "Lu")),
    *((name, [TALL], {"full_matrices": k}) for name in ("Qr", "Svd") for k in (False, True)),
    ("Svd", [TALL], {"compute_uv": False}),
    *(("SelfAdjointEigV2", [SQUARE], {"compute_v": k}) for k in (False, True)),
    ("MatrixSolve", [SQUARE, SQUARE[..., :2]], {}),
    ("MatrixTriangularSolve", [SQUARE[:1], SQUARE[:, None, :, :2]], {}),
    ("MatrixSolveLs", [TALL, TALL[..., :2], 0.0], {}),
]


@pytest.mark.parametrize(("name", "operands", "attrs"), CASES)
def test_shapes_are_inferred_but_nothing_is_folded(name, operands, attrs):
    assert not check_op(name, *operands, **attrs)
    assert build(name, operands, attrs)[0].conditioning is THRESHOLD
