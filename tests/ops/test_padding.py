import pytest

from graphwright.ir import TensorType, dtypes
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
    ramp,
    table,
    tensor,
)


@every_dtype
def test_every_element_type(dtype):
    x, one = ramp(2, 3, 4, dtype=dtype), ramp(5, dtype=dtype)[4, ...]
    assert_all_computed(
        call("Pad", x, i32([0, 1], [2, 0], [1, 1])), call("PadV2", x[0], i32([1, 0], [0, 2]), one)
    )


@table(
    call("Pad", ramp(), ramp(0, 2)),
    call("Pad", ramp(0, 2), i64([1, 1], [0, 0])),
    call("PadV2", ramp(2), i32([0, 0]), 7),
    call("MirrorPad", ramp(2, 3, dtype="f32"), i32([1, 0], [2, 2]), mode="REFLECT"),
    call("MirrorPad", ramp(2, 3), i64([2, 1], [0, 3]), mode="SYMMETRIC"),
    call("MirrorPad", ramp(), ramp(0, 2), mode="REFLECT"),
    call("MirrorPad", ramp(0, 2), i32([0, 0], [1, 1]), mode="SYMMETRIC"),
    call("MatrixBandPart", ramp(3, 4), -1, 0),
    call("MatrixBandPart", ramp(4, 3), 0, -5),
    call("MatrixBandPart", ramp(2, 3), *i64(2, 3)),
    call("MatrixBandPart", ramp(0, 3), 0, 0),
)
def test_results_match_tensorflow(case):
    assert_computed(case)


@table(
    call("Pad", ramp(3), i32([-1, 1])),
    call("Pad", ramp(3), i32(1, 1)),
    call("Pad", ramp(2, 2), i32([1, 1])),
    call("PadV2", ramp(2), i32([1, 1]), i32(0)),
    call("MirrorPad", ramp(2), i32([2, 0]), mode="REFLECT"),
    call("MirrorPad", ramp(2), i32([0, 3]), mode="SYMMETRIC"),
    call("MatrixBandPart", ramp(3), 0, 0),
    call("MatrixBandPart", ramp(2, 2), 3, 0),
    call("MatrixBandPart", ramp(2, 2), 0, i32(0)),
)
def test_what_tensorflow_rejects_is_rejected(case):
    assert_rejected(case)


@pytest.mark.parametrize("dtype", ["f32", "f16", "bool", "c64"])
def test_blanked_elements_are_plain_zeros(dtype):
    assert_all_computed(call("MatrixBandPart", ramp(2, 4, 4, dtype=dtype), 1, 0))


def test_an_unpadded_axis_keeps_its_symbol():
    margins = TensorType(dtypes.INT32, (3, 2), (0, 0, 1, 2, 1, 0))
    assert infer("Pad", tensor(S, 4, T), margins) == tensor(S, 7, None)
