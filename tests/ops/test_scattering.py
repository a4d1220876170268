import numpy as np

from tests.support.arrays import (
    assert_all_computed,
    assert_computed,
    assert_declined,
    assert_rejected,
    call,
    every_dtype,
    f32,
    i32,
    i64,
    ramp,
    table,
)


@every_dtype
def test_every_element_type(dtype):
    x, one = ramp(2, 3, 4, dtype=dtype), ramp(5, dtype=dtype)[4, ...]
    assert_all_computed(
        call("TensorScatterUpdate", x, i32([1, 2], [0, 0]), x[1, :2]),
        call("DynamicStitch", [i32(1, 2), i32(0)], [x, x[:1]]),
        call("SparseToDense", i32([0, 1], [1, 0]), i32(2, 2), x[0, 0, :2], one),
    )


@table(
    call("ScatterNd", i32([1], [3], [1]), f32(1, 2, 3), i32(4)),
    call("ScatterNd", i64([[0, 1]], [[1, 1]]), ramp(2, 1, 3), i64(2, 2, 3)),
    call("ScatterNd", ramp(0, 1), ramp(0), i32(2)),
    call("TensorScatterAdd", ramp(3, 2, dtype="f32"), i32([2], [2]), f32([1, 2], [3, 4])),
    call("TensorScatterAdd", i32(2**31 - 1), i32([0]), i32(1)),
    call("TensorScatterUpdate", ramp(2), ramp(0, 1), ramp(0)),
    call("SparseToDense", 1, i32(3), 5, 0),
    call("SparseToDense", i64(2, 0), i64(3), i32(7, 8), -1, validate_indices=False),
    call("SparseToDense", ramp(0, 2), i32(2, 2), i32(), 4),
    call("DynamicStitch", [i32(0, 1, 2), i32(1)], [ramp(3), i32(-1)]),
    call("DynamicStitch", [np.int32(2), i32([1], [0])], [ramp(2), -ramp(2, 1, 2)]),
    call("DynamicStitch", [i32()], [ramp(0, 2)]),
)
def test_results_match_tensorflow(case):
    assert_computed(case)


@table(
    call("ScatterNd", i32([4]), i32(1), i32(4)),
    call("ScatterNd", i32([0], [1]), i32(1), i32(4)),
    call("TensorScatterAdd", ramp(2), i32([-1]), i32(1)),
    call("TensorScatterUpdate", ramp(2, 2), i32([0]), i32(1)),
    call("SparseToDense", i32(2, 0), i32(3), 1, 0),
    call("SparseToDense", i32(3), i32(3), 1, 0),
    call("SparseToDense", i32(0, 1), i32(3), i32(1), 0),
    call("SparseToDense", i32(0), i32(3, 3), 1, 0),
    call("DynamicStitch", [i32(-1, 0)], [ramp(2)]),
    call("DynamicStitch", [i32(0), i32(1)], [ramp(1, 2), ramp(1, 3)]),
)
def test_what_tensorflow_rejects_is_rejected(case):
    assert_rejected(case)


@table(
    call("TensorScatterUpdate", ramp(2), i32([0], [0]), i32(5, 6)),
    call("DynamicStitch", [i32(0, 2)], [ramp(2)]),
)
def test_uncertain_results_are_declined(case):
    assert_declined(case)
