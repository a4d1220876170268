"""Shape rules for random ops. They have no kernels: each run draws new numbers."""

from __future__ import annotations

from graphwright.ir import Inferred, Op, TensorType
from graphwright.ops.indices import as_shape
from graphwright.ops.registry import register


@register("RandomUniform", "RandomStandardNormal", "TruncatedNormal", "RandomUniformInt")
class Sample(Op):
    def infer(self, shape: TensorType, *_: TensorType) -> Inferred:
        return TensorType(self.output_dtypes[0], as_shape(shape))


@register()
class RandomShuffle(Op):
    def infer(self, x: TensorType) -> Inferred:
        return x.with_shape(x.shape)
