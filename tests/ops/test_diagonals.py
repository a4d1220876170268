import itertools

import numpy as np

from tests.support.arrays import (
    assert_computed,
    assert_rejected,
    call,
    i32,
    ramp,
    table,
)
from tests.support.kernels import check_op


@table(
    call("Diag", ramp(4, dtype="f32")),
    call("Diag", ramp(2, 3)),
    call("Diag", ramp(0)),
    call("DiagPart", ramp(3, 3, dtype="c64")),
    call("DiagPart", ramp(2, 3, 2, 3)),
    call("DiagPart", ramp(0, 0)),
    call("DiagPart", ramp()),
    call("MatrixDiagV3", ramp(2, 3, dtype="f32"), 0, -1, -1, np.float32(9)),
    call("MatrixDiagV3", ramp(2), i32(1, 1), -1, -1, 0),
    call("MatrixDiagV3", ramp(0), 0, -1, -1, 0),
    call("MatrixDiagV3", ramp(2, 3), i32(0, 1), -1, -1, 0),
    call("MatrixDiagV2", ramp(2, 2, 3), i32(-2, -1), -1, 5, 9),
    call("MatrixDiag", ramp(2, 3, dtype="bool")),
    call("MatrixDiagPart", ramp(2, 3, 0)),
    call("MatrixDiagPartV3", ramp(2, 4, 3), i32(-3, 1), 9, align="LEFT_RIGHT"),
    call("MatrixSetDiagV3", ramp(3, 3), ramp(3, 3), i32(-1, 1), align="RIGHT_RIGHT"),
)
def test_results_match_tensorflow(case):
    assert_computed(case)


@table(
    call("Diag", ramp()),
    call("DiagPart", ramp(2, 3)),
    call("DiagPart", ramp(1, 1, 1)),
    call("MatrixDiagV3", ramp(3, 3), i32(0, 1), -1, -1, 0),
    call("MatrixDiagPartV3", ramp(2, 3), 3, 0),
    call("MatrixDiagPartV3", ramp(2, 3), i32(1, 0), 0),
    call("MatrixSetDiag", ramp(2, 3), ramp(3)),
    call("MatrixDiagV3", ramp(), 0, -1, -1, 0),
    call("MatrixDiagV3", ramp(2), 0, -1, -1, i32(0)),
)
def test_what_tensorflow_rejects_is_rejected(case):
    assert_rejected(case)


def test_every_small_offset_and_matrix_size():
    for k, rows, columns in itertools.product((-1, 0, 2), range(-1, 6), range(-1, 6)):
        check_op("MatrixDiagV3", ramp(2), *i32(k, rows, columns, 9))
