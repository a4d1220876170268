import itertools

import numpy as np
import pytest

from graphwright.ir import TensorType, Unsupported, dtypes
from graphwright.ir.shapes import product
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
from tests.support.kernels import check_op


@every_dtype
def test_every_element_type(dtype):
    x, one = ramp(2, 3, 4, dtype=dtype), ramp(5, dtype=dtype)[4, ...]
    assert_all_computed(
        call("Fill", i32(2, 3), one),
        call("ZerosLike", x),
        call("BroadcastTo", x[:, :1], i32(2, 2, 3, 4)),
        call("Tile", x, i32(2, 1, 3)),
        call("OneHot", i64(0, 2, -1, 3), 3, one, x[0, 0, 0, ...], axis=0),
    )


@table(
    call("Fill", i32(), 3),
    call("Fill", i64(2, 0), np.float32(1)),
    call("Fill", 2, i32(3)),
    call("ZerosLike", ramp()),
    call("OnesLike", ramp(0, 2)),
    call("OnesLike", ramp(3, dtype="bool")),
    call("OnesLike", ramp(3, dtype="bf16")),
    call("BroadcastTo", ramp(1), i64(2, 0)),
    call("BroadcastTo", ramp(), i32()),
    call("Tile", ramp(), i32()),
    call("Tile", ramp(2, 2), i64(0, 3)),
    call("Range", 0, 5, 1),
    call("Range", 0, 5, 2),
    call("Range", 5, -6, -3),
    call("Range", 2, 2, -1),
    call("Range", 0, 100, 1),
    call("Range", *i64(2**60, 2**60 + 3, 2)),
    call("Range", *f32(0, 9, 2), static=False),
    call("Range", *f32(1, -1, -0.25), static=False),
    call("Range", *np.array([3.0, 3.0, 1.0]), static=False),
    call("LinSpace", *f32(-1, 2), 7),
    call("LinSpace", *f32(1, 2), 1),
    call("LinSpace", *np.array([0.1, -5]), np.int64(2)),
    call("OneHot", 1, 3, 5, 0),
    call("OneHot", ramp(2, 2, dtype="u8"), 4, 1, 0, axis=1),
    call("OneHot", i32(), 2, 1, 0),
    call("OneHot", i32(1), 0, 1, 0),
)
def test_results_match_tensorflow(case):
    assert_computed(case)


@table(
    call("Fill", i32(-1), 0),
    call("Fill", i32(2), i32(1, 2)),
    call("Fill", ramp(1, 1), 0),
    call("BroadcastTo", ramp(2), i32(3)),
    call("BroadcastTo", ramp(1, 2), i32(2)),
    call("BroadcastTo", ramp(1), i32(-1)),
    call("Tile", ramp(2), i32(-1)),
    call("Tile", ramp(2), i32(1, 1)),
    call("Tile", ramp(2, 2), i32(2)),
    call("Range", 0, 5, 0),
    call("Range", 5, 0, 1),
    call("Range", 0, 5, -1),
    call("Range", i32(0, 1), 5, 1),
    call("Range", *f32(0, np.nan, 1)),
    call("Range", *f32(0, np.inf, 1)),
    call("LinSpace", *f32(0, 1), 0),
    call("LinSpace", f32(0), f32(1), 2),
    call("OneHot", i32(0), -1, 1, 0),
    call("OneHot", i32(0), 2, 1, 0, axis=-2),
    call("OneHot", i32(0), 2, i32(1), 0),
)
def test_what_tensorflow_rejects_is_rejected(case):
    assert_rejected(case)


@table(
    call("Range", *f32(0, 5, 0.1), static=False),
    call("Range", *np.float16([0, 3, 1]), static=False),
    call("Range", -(2**31), 2**31 - 1, 2**30),
)
def test_uncertain_results_are_declined(case):
    assert_declined(case)


def test_float_ranges_are_exact_or_declined():
    steps = (0.1, 0.3, 0.5, 1, 1 / 3, 7)
    cases = itertools.product(
        (-0.0, 0, 0.1, -3), (0.3, 1, 2.1, 30), steps, (np.float32, np.float64)
    )
    computed = [
        check_op("Range", *np.array(bounds, dtype), static=False, may_decline=True)
        for *bounds, dtype in cases
    ]
    assert sum(computed) > len(computed) / 3


def test_symbolic_sizes_and_items_are_followed():
    assert infer("Fill", vector(2), scalar(S)) == vector(S, S)
    assert infer("Range", scalar(1), scalar(4), scalar(1)) == vector(1, 2, 3)
    assert infer("Range", scalar(0), scalar(S), scalar(1)).shape == (S,)
    assert infer("Tile", tensor(S, 2), vector(3, T)) == tensor(product((3, S)), product((2, T)))


def test_huge_results_never_become_memory():
    huge = 2**30
    assert infer("Fill", vector(huge, huge), scalar(1)) == TensorType(dtypes.INT32, (huge, huge))
    assert infer("Fill", vector().with_shape((huge,)), scalar(1)).shape is None
    assert infer("Range", scalar(0), scalar(huge), scalar(1)) == TensorType(dtypes.INT32, (huge,))
    assert op_for("Fill", vector(), scalar(1)).compute(i32(huge, huge), ramp()).strides == (0, 0)
    assert op_for("Tile", vector(), vector()).compute(ramp(2, 1), i32(huge, 0)).size == 0
    for bounds in (i32(0, huge, 1), f32(0, huge, 1)):
        with pytest.raises(Unsupported):
            op_for("Range", *[scalar(0)] * 3).compute(*map(np.asarray, bounds))
