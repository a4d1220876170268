"""What the pass asks of an engine's spelling of integer arithmetic."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from graphwright.ir import Node, Tensor, Value
from graphwright.passes.quantization.layers import Layer
from graphwright.passes.quantization.weights import Rounded
from graphwright.rewrite import Builder


class Scale(NamedTuple):
    """Level q stands for (q - zero) * step."""

    step: float
    zero: int


class Levels(NamedTuple):
    """A tensor of unsigned bytes, and what they stand for."""

    value: Value
    scale: Scale


class Spelling(Protocol):
    """Builds the nodes. Images have their channels last, and a product's input is a matrix."""

    rounds_convolutions: bool
    """Whether each gives 8 bits: also for a reader of floats, and before a residual is added."""

    def quantize(self, b: Builder, x: Value, scale: Scale) -> Value:
        """Round floats to the nearest levels."""

    def dequantize(self, b: Builder, x: Levels) -> Value:
        """Give the floats that levels stand for."""

    def as_bytes(self, b: Builder, levels: Value) -> Value:
        """Give levels the type uint8, which plain ops take."""

    def pool(self, b: Builder, pool: Node, x: Levels) -> Value:
        """Pool levels, and keep their scale."""

    def weights(self, layer: Layer, rounded: Rounded) -> Tensor:
        """Shape a layer's weights, whose last two axes are the inputs and the outputs."""

    def layer(
        self,
        b: Builder,
        layer: Layer,
        x: Levels,
        rounded: Rounded,
        result: Scale | None,
        residual: tuple[Levels, Scale] | None,
    ) -> Value:
        """Compute a layer, as levels or else floats. A residual comes with the branch's scale."""
