import numpy as np
import pytest

from tests.support.kernels import check_op
from tests.support.operands import (
    FLOATS,
    INTEGERS,
    NUMBERS,
    array,
    edge_values,
    sample,
)


@pytest.mark.parametrize("name", ["Select", "SelectV2"])
@pytest.mark.parametrize("dtype", [*NUMBERS, "bool"])
def test_every_bit_is_kept(name, dtype):
    x = np.tile(edge_values(dtype), 5)
    assert check_op(name, sample(x.shape, "bool"), x, x[::-1])


@pytest.mark.parametrize(
    ("condition", "x", "y", "by_select", "by_select_v2"),
    [
        ((), (2, 3), (2, 3), True, True),
        ((), (), (), True, True),
        ((2,), (2, 3), (2, 3), True, False),
        ((3,), (3, 3), (3, 3), True, True),
        ((3,), (2, 3), (2, 3), False, True),
        ((2, 3), (2, 3), (2, 3), True, True),
        ((4, 1, 1), (2, 1), (3,), False, True),
        ((2,), (), (), False, True),
        ((0,), (0, 3), (0, 3), True, False),
    ],
)
def test_shapes(condition, x, y, by_select, by_select_v2):
    operands = sample(condition, "bool"), sample(x, seed=1), sample(y, seed=2)
    assert check_op("Select", *operands) == by_select
    assert check_op("SelectV2", *operands) == by_select_v2


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
@pytest.mark.parametrize(("low", "high"), [((), ()), ((67,), ()), ((), (67,)), ((67,), (67,))])
def test_clip(dtype, low, high):
    x = sample((67,), dtype, low=-4, high=4)
    bounds = sample(low, dtype, 1, 0.1, 0.9), sample(high, dtype, 2, 1, 2)
    assert check_op("ClipByValue", x, *bounds) == (dtype not in ("u32", "u64"))


@pytest.mark.parametrize(
    ("x", "low", "high"), [([1, np.nan], 0, 2), ([-0.0], 0, 2), ([1], 3, 2), ([1, 2], [0], [3])]
)
def test_clip_declines(x, low, high):
    assert not check_op("ClipByValue", array(x), array(low), array(high), may_decline=True)
