import itertools

import numpy as np

from tests.support.arrays import (
    assert_computed,
    assert_declined,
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
)
def test_results_match_tensorflow(case):
    assert_computed(case)


@table(
    call("Diag", ramp()),
    call("DiagPart", ramp(2, 3)),
    call("DiagPart", ramp(1, 1, 1)),
    call("MatrixDiagV3", ramp(), 0, -1, -1, 0),
    call("MatrixDiagV3", ramp(2), 0, -1, -1, i32(0)),
)
def test_what_tensorflow_rejects_is_rejected(case):
    assert_rejected(case)


@table(
    call("MatrixDiagV3", ramp(2, 3), i32(0, 1), -1, -1, 0, static=False),
)
def test_uncertain_results_are_declined(case):
    assert_declined(case)


def test_every_small_offset_and_matrix_size():
    for k, rows, columns in itertools.product((-1, 0, 2), range(-1, 6), range(-1, 6)):
        check_op("MatrixDiagV3", ramp(2), *i32(k, rows, columns, 9))
