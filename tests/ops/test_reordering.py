from graphwright.ir import TensorType, dtypes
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
    table,
    tensor,
    vector,
)


@every_dtype
def test_every_element_type(dtype):
    x = ramp(2, 3, 4, dtype=dtype)
    assert_all_computed(
        call("ReverseV2", x, i32(0, -1)),
        call("ReverseSequence", x, i64(0, 3), seq_dim=2),
        call("Roll", x, i32(1, -1), i32(1, 2)),
    )


@table(
    call("ReverseV2", ramp(), i32()),
    call("ReverseV2", ramp(0, 2), i64(1)),
    call("ReverseSequence", ramp(3, 2), i32(2, 3), seq_dim=0, batch_dim=1),
    call("ReverseSequence", ramp(2, 0), i64(0, 0), seq_dim=1),
    call("Roll", ramp(5), -7, 0),
    call("Roll", ramp(2, 3), i64(1, 1, 3), i32(1, -1, 0)),
    call("Roll", ramp(0, 2), 1, 0),
    call("Roll", ramp(2), i32(), i32()),
    call("SpaceToBatchND", ramp(2, 3, 4, 2, dtype="f32"), i32(2, 3), i32([1, 0], [1, 1])),
    call("SpaceToBatchND", ramp(1, 4), i64(2), i64([0, 0])),
    call("SpaceToBatchND", ramp(0, 2, 3), i32(2), i32([0, 0])),
    call("BatchToSpaceND", ramp(12, 2, 2, 2, dtype="f32"), i32(2, 3), i32([1, 0], [1, 2])),
    call("BatchToSpaceND", ramp(2, 1), i32(2), i32([1, 1])),
    call("SpaceToDepth", ramp(2, 4, 6, 3, dtype="f32"), block_size=2),
    call("SpaceToDepth", ramp(0, 3, 3, 1), block_size=3),
    call("DepthToSpace", ramp(2, 2, 3, 8, dtype="f32"), block_size=2),
    call("DepthToSpace", ramp(1, 0, 1, 9), block_size=3),
)
def test_results_match_tensorflow(case):
    assert_computed(case)


@table(
    call("ReverseV2", ramp(2, 2), i32(1, -1)),
    call("ReverseV2", ramp(2), i32(1)),
    call("ReverseV2", ramp(2), 0),
    call("ReverseSequence", ramp(1, 2), i32(3), seq_dim=1),
    call("ReverseSequence", ramp(1, 2), i32(1), seq_dim=-1),
    call("ReverseSequence", ramp(1, 2), i32(1), seq_dim=0),
    call("ReverseSequence", ramp(2, 2), i32(1), seq_dim=1),
    call("Roll", ramp(), 1, 0),
    call("Roll", ramp(2), 1, 1),
    call("Roll", ramp(2), i32(1), 0),
    call("SpaceToBatchND", ramp(1, 3), i32(2), i32([0, 0])),
    call("SpaceToBatchND", ramp(2), i32(2), i32([0, 0])),
    call("SpaceToBatchND", ramp(1, 2), i32(0), i32([0, 0])),
    call("BatchToSpaceND", ramp(3, 1), i32(2), i32([0, 0])),
    call("BatchToSpaceND", ramp(2, 1), i32(2), i32([2, 1])),
    call("BatchToSpaceND", ramp(2, 1), i32(2), i32([-1, 0])),
    call("SpaceToDepth", ramp(1, 3, 2, 1), block_size=2),
    call("SpaceToDepth", ramp(2, 2, 1), block_size=2),
    call("DepthToSpace", ramp(1, 1, 1, 6), block_size=2),
)
def test_what_tensorflow_rejects_is_rejected(case):
    assert_rejected(case)


def test_channels_first_shapes():
    attrs = {"block_size": 2, "data_format": "NCHW"}
    assert infer("SpaceToDepth", tensor(S, 3, 4, 6), **attrs) == tensor(S, 12, 2, 3)
    assert infer("DepthToSpace", tensor(S, 12, 2, 3), **attrs) == tensor(S, 3, 4, 6)


def test_a_symbolic_batch_survives_the_round_trip():
    margins = TensorType(dtypes.INT32, (1, 2), (0, 1))
    batched = infer("SpaceToBatchND", tensor(S, 5, 3), vector(2), margins)
    assert infer("BatchToSpaceND", batched, vector(2), margins) == tensor(S, 5, 3)
