import numpy as np
import pytest

from tests.support.arrays import (
    assert_computed,
    assert_declined,
    assert_rejected,
    call,
    f32,
    i32,
    i64,
    ramp,
    table,
)
from tests.support.kernels import check_op


@table(
    call("SegmentMean", f32([1, 2], [4, 8], [5, 5]), i32(1, 1, 3)),
    call("SegmentSum", f32(np.inf, 1, np.nan), i64(0, 0, 1)),
    call("SegmentSum", ramp(0, 2), i32()),
    call("SegmentSum", i32(2**31 - 1, 1), i32(0, 0)),
    call("SegmentMax", f32(-np.inf, -np.inf, -np.inf), i32(0, 0, 1)),
    call("SegmentMin", f32([np.inf, 1], [np.inf, 2]), i32(0, 0)),
    call("UnsortedSegmentMax", f32(-np.inf, np.inf), i32(0, 1), 3),
    call("UnsortedSegmentMin", np.float16([np.inf, 1]), i32(0, 1), 3),
    call("UnsortedSegmentSum", ramp(2, 2, 3), i64([0, 1], [1, -1]), np.int64(2)),
    call("UnsortedSegmentSum", ramp(2), 1, 3),
    call("UnsortedSegmentProd", ramp(0), i32(), 2),
)
def test_results_match_tensorflow(case):
    assert_computed(case)


@table(
    call("SegmentSum", ramp(2), i32(1, 0)),
    call("SegmentSum", ramp(2), i32(-1, 0)),
    call("SegmentMax", ramp(2), i32(0)),
    call("SegmentSum", ramp(), i32(0)),
    call("UnsortedSegmentSum", ramp(2), i32(0, 2), 2),
    call("UnsortedSegmentSum", ramp(2), i32(0), 2),
    call("UnsortedSegmentMax", ramp(1), i32(-1), -1),
)
def test_what_tensorflow_rejects_is_rejected(case):
    assert_rejected(case)


@table(
    call("SegmentMax", f32(1, np.nan), i32(0, 0)),
    call("UnsortedSegmentMin", f32(0, -0.0), i32(0, 0), 1),
    call("SegmentSum", np.float16([1, 2]), i32(0, 0)),
    call("SegmentMean", ramp(2), i32(0, 0)),
    call("SegmentSum", ramp(1, dtype="u8"), i32(2**24)),
)
def test_uncertain_results_are_declined(case):
    assert_declined(case)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64, np.uint8])
def test_every_reduction(dtype):
    x = (ramp(5, 2) * 7 % 11 - 5).astype(dtype)
    for kind in ("Sum", "Max", "Min"):
        assert check_op(f"Segment{kind}", x, i32(1, 1, 1, 3, 4))
    for kind in ("Sum", "Prod", "Max", "Min"):
        assert check_op(f"UnsortedSegment{kind}", x, i32(2, 0, -1, 2, 2), np.int32(4))


@pytest.mark.parametrize("kind", ["Sum", "Mean", "SqrtN"])
def test_sparse_segment_shapes(kind):
    x = ramp(3, 2, dtype="f32")
    check_op(f"SparseSegment{kind}", x, i32(2, 0, 1), i32(0, 0, 3))
    check_op(f"SparseSegment{kind}", x, i32(), i32())
