"""Convolutions, pooling, biases, softmax and losses."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from graphwright.ir import Node, Value
from graphwright.ops.convolution import FilterGradient, InputGradient
from graphwright.ops.diagonals import MatrixDiagPart
from graphwright.ops.registry import names_of
from graphwright.ops.warping import ProjectiveTransform
from graphwright.passes.sharding.rules.table import Labels, ShapeOf, along, axes, rule, shape
from graphwright.passes.sharding.shardings import Strategy


def _image(node: Node, value: Value, channels: str) -> str:
    space = "." * (len(shape(value)) - 2)
    return f"b{channels}{space}" if node.op.is_channels_first else f"b{space}{channels}"


def _on_images(
    node: Node, operands: Sequence[Labels | ShapeOf], results: Sequence[Labels]
) -> Iterator[Strategy]:
    return (strategy._replace(needs_rows=True) for strategy in along(node, operands, results))


@rule("Conv", "Conv2D", "Conv3D")
def _convolve(node: Node) -> Iterator[Strategy]:
    x, filters = node.inputs
    image, kernel = _image(node, x, "i"), "." * (len(shape(filters)) - 2) + "io"
    if shape(x)[image.index("i")] != shape(filters)[-2]:  # The channels are in groups.
        return _on_images(node, ["b"], ["b"])
    return _on_images(node, [image, kernel], [_image(node, x, "o")])


@rule(*names_of(InputGradient))
def _convolve_back(node: Node) -> Iterator[Strategy]:
    return _on_images(node, [ShapeOf("b"), (), "b"], ["b"])


@rule(*names_of(FilterGradient))
def _filter_gradient(node: Node) -> Iterator[Strategy]:
    return _on_images(node, ["b", (), "b"], [()])


@rule("DepthwiseConv2dNative", "LRN", "SpaceToDepth", "DepthToSpace", "ExtractImagePatches")
@rule("MaxPool", "MaxPool3D", "AvgPool", "AvgPool3D", "ResizeBilinear", "ResizeNearestNeighbor")
@rule("ResizeBicubic", "ResizeArea", "ResizeNearestNeighborGrad")
def _each_image(node: Node) -> Iterator[Strategy]:
    return _on_images(node, ["b" * _windows_one_image(node)], ["b" * _windows_one_image(node)])


@rule(*names_of(ProjectiveTransform))
def _transform_each_image(node: Node) -> Iterator[Strategy]:
    return along(node, ["b", "b"], ["b"])


@rule("MaxPoolGrad", "MaxPool3DGrad", "LRNGrad", "ResizeBilinearGrad", "ResizeBicubicGrad")
def _each_image_gradient(node: Node) -> Iterator[Strategy]:
    labels = "b" * _windows_one_image(node)
    return _on_images(node, [labels] * len(node.inputs), [labels])


@rule("AvgPoolGrad", "AvgPool3DGrad")
def _average_gradient(node: Node) -> Iterator[Strategy]:
    labels = "b" * _windows_one_image(node)
    return _on_images(node, [ShapeOf(labels), labels], [labels])


def _windows_one_image(node: Node) -> bool:
    return all((node.op.attr(name) or (1,))[0] == 1 for name in ("ksize", "strides"))


@rule("BiasAdd", "BiasAddV1", "BiasAddGrad")
def _bias(node: Node) -> Iterator[Strategy]:
    labels = axes(node.inputs[0])
    channels = [labels[1 if node.op.is_channels_first else -1]]
    if node.op.is_backward:
        return along(node, [labels], [channels])
    return along(node, [labels, channels], [labels])


@rule("Softmax", "LogSoftmax", "TopK", "TopKV2")
def _each_row(node: Node) -> Iterator[Strategy]:
    labels = axes(node.inputs[0])[:-1]
    return along(node, [labels], [labels] * len(node.outputs))


@rule("MatrixBandPart", "MatrixInverse", "Cholesky", "MatrixDeterminant")
@rule(*names_of(MatrixDiagPart))
def _each_matrix(node: Node) -> Iterator[Strategy]:
    labels = axes(node.inputs[0])[:-2]
    return along(node, [labels], [labels])


@rule("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits", "InTopKV2", "InTopK")
def _against_labels(node: Node) -> Iterator[Strategy]:
    return along(node, ["b", "b"], ["b"] * len(node.outputs))
