import numpy as np
import pytest

from graphwright import ops
from graphwright.ir import Symbolic, TensorType, dtypes
from tests.support.kernels import check_op, in_tensorflow
from tests.support.operands import FLOATS, array, sample

WINDOWS = [
    {"strides": (1, 1, 1, 1), "padding": "VALID"},
    {"strides": (1, 1, 1, 1), "padding": "SAME"},
    {"strides": (1, 2, 2, 1), "padding": "VALID"},
    {"strides": (1, 2, 2, 1), "padding": "SAME"},
    {"strides": (1, 4, 4, 1), "padding": "SAME"},
    {"strides": (1, 2, 2, 1), "padding": "EXPLICIT", "explicit_paddings": (0, 0, 1, 2, 0, 1, 0, 0)},
]
PLAIN = WINDOWS[0]


@pytest.mark.parametrize("attrs", WINDOWS)
@pytest.mark.parametrize("dtype", [*FLOATS, "i32"])
def test_conv2d(attrs, dtype):
    x = sample((2, 7, 6, 2), dtype, low=0)
    for shape in [(3, 2, 2, 3), (1, 1, 2, 5)]:
        assert check_op("Conv2D", x, sample(shape, dtype, seed=1, low=0), **attrs)


@pytest.mark.parametrize("attrs", WINDOWS)
def test_conv(attrs):
    x = sample((2, 7, 6, 4))
    assert check_op("Conv", x, sample((3, 2, 4, 3)), **attrs)
    assert check_op("Conv", x, sample((3, 2, 4, 6)), dilations=(1, 2, 3, 1), **attrs)
    assert not check_op("Conv", x, sample((3, 2, 2, 6)), **attrs)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_conv_in_three_dimensions(padding):
    x, filters = sample((2, 5, 7, 6, 2)), sample((2, 3, 2, 2, 3))
    assert check_op("Conv", x, filters, strides=(1, 1, 2, 3, 1), padding=padding)


@pytest.mark.parametrize("attrs", WINDOWS)
def test_conv2d_with_groups_or_dilation(attrs):
    x = sample((2, 7, 6, 4))
    assert check_op("Conv2D", x, sample((3, 2, 2, 6)), **attrs)
    assert check_op("Conv2D", x, sample((3, 2, 4, 3)), dilations=(1, 2, 3, 1), **attrs)


@pytest.mark.parametrize(
    ("x", "filters", "attrs"),
    [
        (sample((1, 4, 4, 3)), sample((2, 2, 2, 4)), PLAIN),
        (sample((4, 4, 3)), sample((2, 2, 3, 4)), PLAIN),
        (sample((1, 2, 2, 1)), sample((5, 5, 1, 1)), PLAIN),
        (sample((1, 2, 2, 1)), sample((3, 3, 1, 1)), PLAIN),
        (sample((1, 2, 2, 1)), sample((4, 4, 1, 1)), WINDOWS[2]),
        (sample((0, 4, 4, 3)), sample((2, 2, 3, 4)), PLAIN),
        (sample((1, 2, 2, 1)), np.full((3, 3, 1, 1), np.inf, np.float32), WINDOWS[1]),
        (sample((1, 4, 4, 64), "f16"), sample((3, 3, 64, 1), "f16"), PLAIN),
    ],
)
def test_conv2d_declines(x, filters, attrs):
    assert not check_op("Conv2D", x, filters, may_decline=True, **attrs)


def test_shape_of_symbolic_images():
    n, h = Symbolic(1, (1,)), Symbolic(1, (2,))
    filters = TensorType(dtypes.FLOAT32, (3, 3, 4, 8))

    def shape(image, **attrs):
        op = ops.make("Conv2D", {"T": dtypes.FLOAT32, **attrs})
        return op.infer(TensorType(dtypes.FLOAT32, image), filters).shape

    assert shape(None, **PLAIN) == (None, None, None, 8)
    assert shape((n, h, 9, 4), **WINDOWS[1]) == (n, h, 9, 8)
    assert shape((n, h, 9, 4), **WINDOWS[3]) == (n, None, 5, 8)
    first = {"data_format": "NCHW", "strides": (1, 1, 2, 1), "padding": "VALID"}
    assert shape((n, 4, 9, 9), **first) == (n, 8, 4, 7)


@pytest.mark.parametrize("strides", [(2, 1, 1, 1), (1, 0, 1, 1), (1, 1)])
def test_strides_that_no_kernel_takes_make_it_opaque(strides):
    assert ops.make("Conv2D", {"T": dtypes.FLOAT32, **PLAIN, "strides": strides}).signature is None


@pytest.mark.parametrize("attrs", WINDOWS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_depthwise(attrs, dtype):
    x = sample((2, 7, 6, 3), dtype, low=0)
    for multiplier in (1, 2):
        filters = sample((3, 2, 3, multiplier), dtype, seed=1, low=0)
        assert check_op("DepthwiseConv2dNative", x, filters, **attrs)


@pytest.mark.parametrize("change", [{"dilations": (1, 2, 2, 1)}, {"strides": (1, 1, 2, 1)}])
def test_depthwise_declines(change):
    operands, attrs = (sample((1, 7, 6, 3)), sample((3, 2, 3, 1))), {**PLAIN, **change}
    assert not check_op("DepthwiseConv2dNative", *operands, static=False, may_decline=True, **attrs)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize("strides", [(1, 1, 1, 1, 1), (1, 2, 1, 3, 1)])
@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_conv3d(padding, strides, dtype):
    x, filters = sample((2, 5, 4, 6, 2), dtype), sample((2, 3, 2, 2, 3), dtype)
    assert check_op("Conv3D", x, filters, strides=strides, padding=padding)


@pytest.mark.parametrize("attrs", WINDOWS)
@pytest.mark.parametrize("name", ["Conv2D", "DepthwiseConv2dNative"])
def test_gradients(name, attrs):
    x, filters = sample((2, 7, 6, 2)), sample((3, 2, 2, 3))
    [dy] = in_tensorflow(name, [x, filters], attrs)
    computed = check_op(f"{name}BackpropInput", array(x.shape, "i32"), filters, dy, **attrs)
    assert computed == (name == "Conv2D")
    check_op(f"{name}BackpropFilter", x, array(filters.shape, "i32"), dy, **attrs)


@pytest.mark.parametrize("sizes", [(4, 4), (1, 5, 4, 2), (2, 4, 4, 2)])
def test_transposed_convolution_declines(sizes):
    operands = array(sizes, "i32"), sample((2, 2, 2, 3)), sample((1, 3, 3, 3))
    assert not check_op("Conv2DBackpropInput", *operands, static=False, may_decline=True, **PLAIN)
