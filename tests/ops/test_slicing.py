import random

import numpy as np
import pytest

from tests.support.arrays import (
    S,
    T,
    assert_all_computed,
    assert_computed,
    assert_rejected,
    call,
    every_dtype,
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
    x = ramp(2, 3, 4, dtype=dtype)
    assert_all_computed(
        call("StridedSlice", x, i32(1, 2), i32(2, 0), i32(1, -1)),
        call("StridedSlice", x, i32(1, 2, -1), i32(0, 0, 0), i32(1, 1, 1), shrink_axis_mask=7),
        call("Slice", x, i32(1, 0, 1), i32(1, -1, 2)),
    )


@table(
    call("StridedSlice", ramp(), i32(0), i32(0), i32(1), new_axis_mask=1),
    call("StridedSlice", ramp(3), i32(), i32(), i32()),
    call("StridedSlice", ramp(5), i64(-(2**63)), i64(2**63 - 1), i64(2)),
    call("StridedSlice", ramp(0, 2), i32(0), i32(0), i32(-1), begin_mask=1, end_mask=1),
    call("Slice", ramp(), i32(), i32()),
    call("Slice", ramp(3), i64(3), i64(-1)),
    call("Slice", ramp(0, 2), i32(0, 1), i32(-1, 1)),
    call(
        "StridedSliceGrad",
        i32(4, 3),
        i32(3, 1),
        i32(0, 0),
        i32(-2, 1),
        ramp(2, dtype="f32"),
        shrink_axis_mask=2,
    ),
    call("StridedSliceGrad", i32(3), i32(1), i32(2), i32(1), ramp(), shrink_axis_mask=1),
    call("StridedSliceGrad", i32(3), i32(0, 0), i32(0, 2), i32(1, 1), ramp(1, 2), new_axis_mask=1),
)
def test_results_match_tensorflow(case):
    assert_computed(case)


@table(
    call("StridedSlice", ramp(3), i32(0), i32(1), i32(0)),
    call("StridedSlice", ramp(3), i32(0), i32(1, 1), i32(1)),
    call("StridedSlice", ramp(3), 0, 1, 1),
    call("StridedSlice", ramp(3), i32(3), i32(4), i32(1), shrink_axis_mask=1),
    call("StridedSlice", ramp(3), i32(0), i32(1), i32(1), ellipsis_mask=3),
    call("Slice", ramp(3), i32(-1), i32(1)),
    call("Slice", ramp(3), i32(2), i32(2)),
    call("Slice", ramp(3), i32(4), i32(-1)),
    call("Slice", ramp(3), i32(2), i32(-2)),
    call("Slice", ramp(3, 3), i32(0), i32(1)),
    call("StridedSliceGrad", i32(4), i32(0), i32(2), i32(1), ramp(1)),
)
def test_what_tensorflow_rejects_is_rejected(case):
    assert_rejected(case)


def test_random_subscripts():
    rng, computed = random.Random(0), 0
    for _ in range(1500):
        x, n = ramp(*rng.choices((0, 1, 2, 3, 4), k=rng.randrange(4))), rng.randrange(1, 4)
        bounds = [i32(*rng.choices(range(-5, 6), k=n)) for _ in range(2)]
        strides = i32(*rng.choices((1, 1, 1, 1, 2, -1, -2, 0), k=n))
        masks = {
            f"{name}_mask": rng.choice((0, rng.randrange(16)))
            for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
        }
        computed += check_op("StridedSlice", x, *bounds, strides, **masks)
    assert computed > 300


def test_symbolic_sizes_and_items_are_followed():
    bounds = vector(0, 1), vector(0, 3), vector(1, 1)
    assert infer("StridedSlice", tensor(S, 4, T), *bounds, begin_mask=1, end_mask=1).shape == (
        S,
        2,
        T,
    )
    last = vector(-1), vector(0), vector(1)
    assert infer("StridedSlice", vector(3, S), *last, shrink_axis_mask=1) == scalar(S)
    assert infer("Slice", vector(3, S, None), vector(1), vector(-1)) == vector(S, None)
    assert infer("Slice", tensor(S, T), vector(0, 1), vector(-1, -1)).shape == (S, None)


@pytest.mark.parametrize(
    ("size", "begin", "end", "stride", "masks", "whole"),
    [
        (None, 5, 0, 1, {"begin_mask": 1, "end_mask": 1}, True),
        (S, 0, S, 1, {}, True),
        (4, -9, 9, 1, {}, True),
        (1, 0, 1, 2, {}, True),
        (S, 0, 0, 1, {"ellipsis_mask": 1}, True),
        (None, 0, None, 1, {}, False),
        (S, 0, T, 1, {}, False),
        (S, 0, 9, 1, {}, False),
        (4, 0, 3, 1, {}, False),
        (4, 0, 4, 0, {}, False),
        (4, 0, 0, -1, {"begin_mask": 1, "end_mask": 1}, False),
        (1, 0, 1, 1, {"shrink_axis_mask": 1}, False),
        (1, 0, 1, 1, {"new_axis_mask": 1}, False),
    ],
)
def test_is_whole(size, begin, end, stride, masks, whole):
    operands = tensor(size, T), vector(begin), vector(end), vector(stride)
    assert op_for("StridedSlice", *operands, **masks).is_whole(*operands) is whole


def test_index_spells_the_subscript():
    masks = {"end_mask": 1, "ellipsis_mask": 2, "new_axis_mask": 4, "shrink_axis_mask": 8}
    op = op_for("StridedSlice", tensor(), vector(), vector(), vector(), **masks)
    assert op.index((1, 0, 0, -1), (0, 0, 0, 0), (2, 1, 1, 1)) == np.s_[1::2, ..., None, -1]
