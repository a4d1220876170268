import numpy as np
import pytest

from tests.support.kernels import check_op
from tests.support.operands import NUMBERS, edge_values, sample

SHAPES = [(2, 3), (2, 3, 4), (2, 3, 2, 3), (1, 2, 3, 2, 2), (0, 3), (2, 0)]


@pytest.mark.parametrize("dtype", NUMBERS)
@pytest.mark.parametrize(("data_format", "axis"), [("NHWC", -1), ("NCHW", 1)])
def test_matches_tensorflow(dtype, data_format, axis):
    for shape in SHAPES:
        x, bias = sample(shape, dtype, low=0), sample((shape[axis],), dtype, seed=1)
        assert check_op("BiasAdd", x, bias, data_format=data_format)
        assert check_op("BiasAddGrad", x, data_format=data_format)


@pytest.mark.parametrize("name", ["BiasAdd", "BiasAddV1"])
@pytest.mark.parametrize("dtype", NUMBERS)
def test_edge_values(name, dtype):
    values = edge_values(dtype)
    assert check_op(name, np.tile(values[:, None], len(values)), values)


@pytest.mark.parametrize(("x", "bias"), [((3,), (3,)), ((2, 3), (1,)), ((2, 3), (1, 3))])
def test_bias_does_not_broadcast(x, bias):
    assert not check_op("BiasAdd", sample(x), sample(bias))
