import numpy as np

from graphwright.ir import TensorType, dtypes
from graphwright.ir.shapes import product
from tests.support.arrays import (
    S,
    assert_all_computed,
    assert_computed,
    assert_rejected,
    call,
    every_dtype,
    i32,
    i64,
    infer,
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
        call("Pack", [x, x[::-1]], axis=-2),
        call("Unpack", x, num=3, axis=1),
        call("ConcatV2", [x, x[:, :1]], 1),
        call("Concat", 0, [x, x[:1]]),
        call("Split", 2, x, num_split=2),
        call("SplitV", x, i32(1, -1), -1, num_split=2),
    )


@table(
    call("Pack", [ramp()]),
    call("Pack", [ramp(2, 2), -ramp(2, 2)], axis=1),
    call("Pack", [ramp(0), ramp(0)], axis=-1),
    call("Unpack", ramp(3), num=3),
    call("Unpack", ramp(2, dtype="string"), num=2),
    call("Unpack", ramp(0, 2), num=2, axis=1),
    call("ConcatV2", [ramp(2), ramp(0), -ramp(3)], np.int64(0)),
    call("ConcatV2", [ramp(2, 1), -ramp(2, 3)], -1),
    call("ConcatV2", [ramp(0, 1), ramp(0, 2)], i32(1)),
    call("ConcatV2", [ramp(40), ramp(40)], 0),
    call("Split", 0, ramp(0, 2), num_split=3),
    call("Split", -1, ramp(3), num_split=1),
    call("SplitV", ramp(3), i64(0, 3, -1), 0, num_split=3),
    call("SplitV", ramp(3), i32(3), i32(0), num_split=1),
    call("ConcatOffset", -1, [i32(2, 3), i32(2, 0), i32(2, 5)]),
)
def test_results_match_tensorflow(case):
    assert_computed(case)


@table(
    call("Pack", [ramp(2), ramp(1)]),
    call("Pack", [ramp(2)], axis=2),
    call("Unpack", ramp(3), num=2),
    call("Unpack", ramp(), num=1),
    call("ConcatV2", [ramp(2), ramp(2)], 1),
    call("ConcatV2", [ramp(2, 1), ramp(2, 2)], 0),
    call("ConcatV2", [ramp(0), ramp(2, 2)], 0),
    call("ConcatV2", [ramp(2), ramp(2)], i32(0, 0)),
    call("Split", 0, ramp(3), num_split=2),
    call("Split", 1, ramp(2), num_split=2),
    call("Split", i32(0), ramp(2), num_split=2),
    call("SplitV", ramp(3), i32(-1), 0, num_split=1),
    call("SplitV", ramp(3), i32(1, 1), 0, num_split=2),
    call("SplitV", ramp(3), i32(-1, -1), 0, num_split=2),
    call("SplitV", ramp(3), i32(4, -1), 0, num_split=2),
    call("SplitV", ramp(3), i32(5, -2), 0, num_split=2),
    call("ConcatOffset", 0, [i32(2, 3), i32(2, 4)]),
    call("ConcatOffset", 0, [i32(2), i32(2, 4)]),
)
def test_what_tensorflow_rejects_is_rejected(case):
    assert_rejected(case)


def test_symbolic_sizes_and_items_are_followed():
    unknown = TensorType(dtypes.INT32)
    assert infer("Pack", [scalar(S), unknown, scalar(-1)]) == vector(S, None, -1)
    assert infer("Unpack", vector(S, 2), num=2) == [scalar(S), scalar(2)]
    assert infer("ConcatV2", [vector(S), unknown.with_shape((2,))], scalar(0)) == vector(
        S, None, None
    )
    assert infer("ConcatV2", [tensor(S, None), tensor(S, 3)], scalar(0)) == tensor(
        product((2, S)), 3
    )
    assert infer("Split", scalar(0), tensor(product((2, S))), num_split=2) == [tensor(S)] * 2
