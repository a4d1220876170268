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


@table(
    call("DataFormatDimMap", i32(-4, -1, 0, 1, 2, 3)),
    call("DataFormatDimMap", np.int64(1), src_format="NCDHW", dst_format="NDHWC"),
    call("DataFormatDimMap", i32()),
    call("DataFormatVecPermute", ramp(4)),
    call("DataFormatVecPermute", ramp(4, 2, dtype="i64"), src_format="NCHW", dst_format="HWNC"),
    call("DataFormatVecPermute", ramp(2), dst_format="NCWH"),
    call("DataFormatVecPermute", ramp(5), src_format="NDHWC", dst_format="NCDHW"),
    call("DataFormatVecPermute", ramp(3, 2), src_format="NDHWC", dst_format="NCWDH"),
)
def test_results_match_tensorflow(case):
    assert_computed(case)


@table(
    call("DataFormatDimMap", 0, dst_format="NCHH"),
    call("DataFormatVecPermute", ramp(3)),
    call("DataFormatVecPermute", ramp(4, 3)),
    call("DataFormatVecPermute", ramp()),
)
def test_what_tensorflow_rejects_is_rejected(case):
    assert_rejected(case)


@table(
    call("DataFormatDimMap", 4),
)
def test_uncertain_results_are_declined(case):
    assert_declined(case)
