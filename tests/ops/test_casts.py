import numpy as np
import pytest

from graphwright import ops
from graphwright.ir import Symbolic, TensorType, dtypes
from tests.support.kernels import check_op
from tests.support.operands import COMPLEXES, NUMBERS, array, check_edges, edge_values, sample

TYPES = [*NUMBERS, "bool"]


@pytest.mark.parametrize("source", TYPES)
@pytest.mark.parametrize("target", TYPES)
def test_matches_tensorflow(source, target):
    attrs = {"DstT": dtypes.BY_NAME[target]}
    for shape in [(), (0, 2), (67,)]:
        x = sample(shape, source, low=0, high=40)
        check_op("Cast", x, may_decline=source in COMPLEXES and target == "bool", **attrs)
    assert check_edges("Cast", edge_values(source), 1, **attrs) > 0.1


@pytest.mark.parametrize(
    ("value", "source", "target", "truncate"),
    [
        (np.nan, "f32", "i32", False),
        (2.0**31, "f32", "i32", False),
        (2.0**63, "f64", "i64", False),
        (-1.0, "f32", "u8", False),
        (1 + 2.0**-11 + 2.0**-40, "f64", "f16", False),
        (2**24 + 2**16 + 1, "i32", "bf16", False),
        (2**53 + 1, "i64", "f32", False),
        (1.7, "f32", "bf16", True),
    ],
)
def test_undefined_conversions_are_declined(value, source, target, truncate):
    attrs = {"DstT": dtypes.BY_NAME[target], "Truncate": truncate}
    assert not check_op("Cast", array(value, source), may_decline=True, **attrs)


def test_strings_are_not_parsed():
    assert not check_op("Cast", np.array([b"1"], object), DstT=dtypes.FLOAT32)


def test_sizes_are_followed_unless_they_overflow():
    size = Symbolic(2, (1,))
    op = ops.make("Cast", {"SrcT": dtypes.INT64, "DstT": dtypes.INT32})
    result = op.infer(TensorType(dtypes.INT64, (4,), (size, -1, 2**31, None)))
    assert result == TensorType(dtypes.INT32, (4,), (size, -1, None, None))
