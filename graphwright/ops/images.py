"""Shape rules for resampling images, which are [batch, height, width, channels]."""

from __future__ import annotations

from graphwright.ir import Inferred, Op, TensorType
from graphwright.ops.registry import register
from graphwright.ops.windows import stated_shape


@register("ResizeBilinear", "ResizeNearestNeighbor", "ResizeBicubic")
class Resize(Op):
    def infer(self, images: TensorType, size: TensorType) -> Inferred:
        batch, _, _, channels = images.dims(4)
        return TensorType(self.output_dtypes[0], (batch, *stated_shape(size, 2), channels))


@register()
class CropAndResize(Op):
    def infer(
        self, images: TensorType, boxes: TensorType, _: TensorType, size: TensorType
    ) -> Inferred:
        # Empty boxes may have any shape, and then give no crops.
        is_matrix = boxes.shape is not None and boxes.shape[1:] == (4,)
        count = boxes.dims(2)[0] if is_matrix else None
        return TensorType(self.output_dtypes[0], (count, *stated_shape(size, 2), images.dims(4)[3]))
