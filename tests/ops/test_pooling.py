import numpy as np
import pytest

from tests.support.kernels import check_op, in_tensorflow
from tests.support.operands import FLOATS, array, sample

WINDOWS = [
    {"ksize": (1, *ksize, 1), "strides": (1, *strides, 1), "padding": padding}
    for ksize, strides in [((2, 2), (2, 2)), ((3, 2), (1, 1)), ((3, 3), (2, 3)), ((1, 1), (2, 1))]
    for padding in ("SAME", "VALID")
]


@pytest.mark.parametrize("attrs", WINDOWS)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("MaxPool", dtype) for dtype in [*FLOATS, "i8", "u8", "i32", "i64"]]
    + [("AvgPool", dtype) for dtype in FLOATS],
)
def test_matches_tensorflow(name, dtype, attrs):
    assert check_op(name, sample((2, 7, 6, 19), dtype), **attrs)


@pytest.mark.parametrize(
    ("name", "value"),
    [("MaxPool", np.nan), ("MaxPool", -np.inf), ("MaxPool", -0.0), ("AvgPool", 3e38)],
)
def test_edge_values_are_declined(name, value):
    x = np.full((1, 2, 2, 1), value, np.float32)
    assert not check_op(name, x, may_decline=True, **WINDOWS[0])


@pytest.mark.parametrize("name", ["MaxPool", "AvgPool"])
@pytest.mark.parametrize("shape", [(0, 4, 4, 2), (4, 4, 2), (1, 1, 4, 2)])
def test_empty_or_misshapen_images_are_declined(name, shape):
    assert not check_op(name, sample(shape), may_decline=True, **WINDOWS[1])


def test_pooling_across_channels_is_left_alone():
    attrs = {"ksize": (1, 1, 1, 2), "strides": (1, 1, 1, 2), "padding": "VALID"}
    assert not check_op("MaxPool", sample((1, 2, 2, 4)), static=False, may_decline=True, **attrs)


@pytest.mark.parametrize("name", ["MaxPool3D", "AvgPool3D"])
@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_shape_of_volumes(name, padding):
    attrs = {"ksize": (1, 2, 3, 1, 1), "strides": (1, 2, 1, 3, 1), "padding": padding}
    check_op(name, sample((2, 5, 4, 7, 3)), **attrs)


@pytest.mark.parametrize("attrs", WINDOWS[:4])
def test_shape_of_gradients(attrs):
    x = sample((2, 7, 6, 3))
    [y] = in_tensorflow("MaxPool", [x], attrs)
    check_op("MaxPoolGrad", x, y, y, **attrs)
    check_op("AvgPoolGrad", array(x.shape, "i32"), y, **attrs)
