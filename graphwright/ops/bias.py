"""Adding a vector along the channel axis, and the gradient of that vector."""

from __future__ import annotations

from graphwright.ir import Array, Computed, Inferred, ShapeError, TensorType, shapes
from graphwright.ir.traits import DENY, SMOOTH, Outputs, Ports
from graphwright.ops.families import Formatted, Summation
from graphwright.ops.numeric import NUMBER, Numeric
from graphwright.ops.registry import register


class AlongChannels(Numeric):
    """An op that adds a bias, or gives its gradient."""

    accepts = NUMBER

    def channel_axis(self, rank: int) -> int:
        """Find the channel axis of an operand of this rank."""
        if rank < 2:
            raise ShapeError("the input must have at least two axes")
        return 1 if self.is_channels_first else rank - 1


class FormattedBias(Formatted):
    """A bias op whose `data_format` has one spelling for images of any rank."""

    stated_rank = None
    cpu_takes_channels_first = True

    def format_name(self, rank: int, channels_first: bool) -> str:
        return super().format_name(4, channels_first)


@register("BiasAddV1")
class BiasAddition(Summation, AlongChannels):
    """Adds a vector along the channel axis, which is the last unless there is a `data_format`."""

    exact_for = NUMBER
    conditioning = SMOOTH
    may_alias_operand, may_overwrite_operand = False, True

    @property
    def is_row_wise(self) -> bool:
        return not self.is_channels_first

    def infer(self, x: TensorType, bias: TensorType) -> Inferred:
        if x.shape is None:
            return None
        axis = self.channel_axis(len(x.shape))
        channels = shapes.merge(x.shape[axis], bias.dims(1)[0])
        return x.with_shape((*x.shape[:axis], channels, *x.shape[axis + 1 :]))

    def compute(self, x: Array, bias: Array) -> Computed:
        self.require_kernel()
        axis = self.channel_axis(x.ndim)
        if bias.shape != (x.shape[axis],):
            raise ShapeError("the bias must have one element for each channel")
        return self.rounded(x + bias.reshape(bias.shape + (1,) * (x.ndim - axis - 1)))


@register()
class BiasAdd(BiasAddition, FormattedBias):
    ports = Ports()


@register()
class BiasAddGrad(AlongChannels, FormattedBias):
    is_backward = True
    precision = DENY
    ports = Ports(outputs=Outputs.SAME, exact=False)

    def infer(self, dy: TensorType) -> Inferred:
        channels = None if dy.shape is None else dy.shape[self.channel_axis(len(dy.shape))]
        return dy.with_shape((channels,))

    def compute(self, dy: Array) -> Computed:
        self.require_kernel(dy)
        axis = self.channel_axis(dy.ndim)
        self.require_short_sum(dy.size // max(dy.shape[axis], 1))
        dy = self.working(dy)
        return self.rounded(dy.sum(tuple(i for i in range(dy.ndim) if i != axis), dy.dtype))
