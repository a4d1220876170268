import pytest

from tests.support.kernels import check_op
from tests.support.operands import array, sample


@pytest.mark.parametrize(
    "name", ["ResizeBilinear", "ResizeNearestNeighbor", "ResizeBicubic", "ResizeArea"]
)
@pytest.mark.parametrize("dtype", ["f32", "f16", "u8"])
@pytest.mark.parametrize("batch", [0, 2])
def test_shape_of_resized_images(name, dtype, batch):
    check_op(name, sample((batch, 4, 5, 3), dtype), array([7, 2], "i32"))


@pytest.mark.parametrize("count", [0, 5])
def test_shape_of_crops(count):
    boxes, owners = sample((count, 4), low=0, high=1), array([1] * count, "i32")
    check_op("CropAndResize", sample((2, 4, 5, 3), "u8"), boxes, owners, array([7, 2], "i32"))


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_shape_of_patches(padding):
    sizes = {"ksizes": (1, 2, 3, 1), "strides": (1, 3, 2, 1), "rates": (1, 2, 1, 1)}
    check_op("ExtractImagePatches", sample((2, 8, 5, 3)), **sizes, padding=padding)


def test_shapes_of_a_transform_and_of_the_gradient_of_a_mirror():
    images, size = sample((2, 8, 5, 3)), array([7, 2], "i32")
    check_op("ImageProjectiveTransformV2", images, sample((1, 8)), size, interpolation="NEAREST")
    check_op("MirrorPadGrad", sample((2, 8)), array([[0, 0], [1, 2]], "i32"), mode="REFLECT")
