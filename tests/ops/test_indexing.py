import numpy as np

from graphwright.ir import dtypes
from tests.support.arrays import (
    S,
    T,
    assert_all_computed,
    assert_computed,
    assert_declined,
    assert_rejected,
    call,
    every_dtype,
    f32,
    i32,
    i64,
    infer,
    op_for,
    ramp,
    scalar,
    table,
    tensor,
    vector,
)


@every_dtype
def test_every_element_type(dtype):
    x = ramp(2, 3, 4, dtype=dtype)
    assert_all_computed(
        call("GatherV2", x, i32([2, 0], [1, 1]), 1),
        call("Gather", x, i64(1, 1, 0)),
        call("GatherNd", x, i32([1, 2], [0, 0])),
    )


@table(
    call("GatherV2", ramp(3), 2, 0),
    call("GatherV2", ramp(3, dtype="string"), 2, 0),
    call("GatherV2", ramp(2, 3), i64(), np.int64(-1)),
    call("GatherV2", ramp(0, 3), i32(1), 1),
    call("GatherV2", ramp(2, 3, 4), 1, 1),
    call("GatherV2", ramp(2, 3, 4), i32([3, 0], [1, 1]), 2, batch_dims=1),
    call("GatherV2", ramp(2, 3, 4), i32([2], [1]), 1, batch_dims=-1),
    call("GatherV2", ramp(2, 3), i32(2, 0), 1, batch_dims=1),
    call("GatherNd", ramp(2, 3), i32(1, 2)),
    call("GatherNd", ramp(2, dtype="string"), i32(1)),
    call("GatherNd", ramp(2, 3), i64([[1]], [[0]])),
    call("GatherNd", ramp(2, 3), ramp(0, 2)),
    call("Where", f32([0, -0.0], [np.nan, 2]), static=False),
    call("Where", ramp(2, 3, dtype="bool"), static=False),
    call("Where", ramp(0, 2), static=False),
    call("Unique", i32(3, 1, 3, 2, 1), static=False),
    call("Unique", f32(-0.0, 1, 0), static=False),
    call("Unique", i64(), out_idx=dtypes.INT64, static=False),
    call("Unique", ramp(2, dtype="string")[[1, 0, 1]], static=False),
    call("ListDiff", i32(3, 1, 3, 2), i32(1, 7), static=False),
    call("ListDiff", f32(0, 1), f32(-0.0), static=False),
    call("ListDiff", i64(), i64(1), static=False),
    call("TopKV2", f32([1, 3, 3, -np.inf], [0, -0.0, 0, 5]), 3),
    call("TopKV2", i32(2, 2, -(2**31), 2), 4),
    call("TopKV2", ramp(2, 3, dtype="u8"), 0),
    call("TopKV2", i64(4, 9, 9), 1, sorted=False, index_type=dtypes.INT64),
)
def test_results_match_tensorflow(case):
    assert_computed(case)


@table(
    call("GatherV2", ramp(3), i32(-1), 0),
    call("GatherV2", ramp(3), i32(3), 0),
    call("GatherV2", ramp(3), 0, 1),
    call("GatherV2", ramp(3), 0, i32(0)),
    call("Gather", ramp(), 0),
    call("GatherV2", ramp(2, 3), i32([0]), 1, batch_dims=1),
    call("GatherV2", ramp(2, 3), i32([0], [0]), 0, batch_dims=1),
    call("GatherNd", ramp(2), i32(0, 0)),
    call("GatherNd", ramp(2), i32([-1])),
    call("GatherNd", ramp(2), 0),
    call("GatherNd", ramp(2, 0), i32([0])),
    call("Unique", ramp(2, 2)),
    call("ListDiff", ramp(2), 1),
    call("TopKV2", ramp(2), 3),
    call("TopKV2", ramp(2), -1),
    call("TopKV2", ramp(), 0),
)
def test_what_tensorflow_rejects_is_rejected(case):
    assert_rejected(case)


@table(
    call("GatherV2", ramp(2, 0), i32(5), 0),
    call("Unique", f32(np.nan, np.nan), static=False),
    call("TopKV2", f32(1, np.nan), 1),
    call("TopKV2", ramp(4), 2, sorted=False),
)
def test_uncertain_results_are_declined(case):
    assert_declined(case)


def test_symbolic_sizes_and_items_are_followed():
    assert infer("GatherV2", vector(S, 3, T), vector(2, 0), scalar(0)) == vector(T, S)
    assert infer("GatherV2", tensor(9, T), vector(1).with_shape((S,)), scalar(0)) == tensor(S, T)


def test_gathering_from_a_huge_uniform_tensor_does_not_copy_it():
    huge = np.broadcast_to(np.float32(7), (2**40, 2))
    result = op_for("Gather", tensor(), vector()).compute(huge, i32(5))
    assert result.tolist() == [[7, 7]]
