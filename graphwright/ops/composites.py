"""Ops of the IR alone, each of which stands for what frameworks spell in many ways.

No file holds one, so they are not registered by name. `unfused` is each one's definition.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

from graphwright.ir import Argument, DType, Inferred, Op, Signature, TensorType
from graphwright.ir.dtypes import FLOAT16
from graphwright.ops.families import KeepsShape
from graphwright.ops.fused import Apply, Fused
from graphwright.ops.registry import register


class Composite(Fused):
    """A function of several tensors of one type. Its annotated fields are its attributes."""

    exact = False

    @classmethod
    @functools.lru_cache(maxsize=256)
    def of(cls, dtype: DType, count: int, /, **attrs: Any) -> Self:
        """The op for this many operands."""
        operands, results = (Argument("operands", dtype, number_attr="N"),), (Argument("y", dtype),)
        signature = Signature(cls.__name__, operands, results, {}, {}, {}, {}, is_stateful=False)
        return cls(cls.__name__, {"T": dtype, "N": count, **attrs}, signature)


class RowNorm(Composite, KeepsShape):
    """Divides each row by its root mean square. A gain and an offset by column may follow.

    The operands are the rows, and then those two as far as it has them.
    """

    is_row_wise: ClassVar[bool] = True
    centers: ClassVar[bool]
    epsilon: float
    axis: int
    """The last one, counted from the start."""
    has_gain: bool

    def unfused(self, apply: Apply, operands: Sequence[Any]) -> list[Any]:
        x, *vectors = operands
        mean, axes = self.plain("Mean", keep_dims=True), [self.axis]
        if self.centers:
            x = apply(self.plain("Sub"), x, apply(mean, x, axes))
        squares = apply(mean, apply(self.plain("Square"), x), axes)
        inverse = apply(self.plain("Rsqrt"), apply(self.plain("AddV2"), squares, self.epsilon))
        y = apply(self.plain("Mul"), x, inverse)
        for name, vector in zip(("Mul", "AddV2")[not self.has_gain :], vectors, strict=False):
            y = apply(self.plain(name), y, vector)
        return [y]


class LayerNorm(RowNorm):
    """Subtracts each row's mean first."""

    centers = True


class RmsNorm(RowNorm):
    """Leaves each row's mean in."""

    centers = False


@register("_MklLayerNorm")
class OneDnnLayerNorm(Fused, KeepsShape):
    """oneDNN's kernel for a `LayerNorm` with a gain and an offset, on two or three axes."""

    def unfused(self, apply: Apply, operands: Sequence[Any]) -> list[Any]:
        attrs = {"epsilon": float(self.attr("epsilon")), "axis": -1, "has_gain": True}
        return LayerNorm.of(self.attr("T"), 3, **attrs).unfused(apply, operands)


class Gelu(Composite, KeepsShape):
    """factor * x * (1 + f(slope * (x + cubic * x**3))), where f is tanh, or erf if cubic is 0."""

    factor: float
    slope: float
    cubic: float
    keeps_tail: bool
    """Whether it has all its digits for a negative x too, as with Erfc."""

    @property
    def is_standard(self) -> bool:
        """Whether its numbers are those that fused kernels have built in."""
        usual = (0.5, math.sqrt(2 / math.pi), 0.044715) if self.cubic else (0.5, math.sqrt(0.5), 0)
        own = self.factor, self.slope, self.cubic
        slack = 2**-10 if self.attr("T") is FLOAT16 else 1e-6
        return all(math.isclose(a, b, rel_tol=slack) for a, b in zip(own, usual, strict=True))

    def unfused(self, apply: Apply, operands: Sequence[Any]) -> list[Any]:
        (x,), mul, add = operands, self.plain("Mul"), self.plain("AddV2")
        if self.keeps_tail:
            gate = apply(self.plain("Erfc"), apply(mul, x, -self.slope))
        elif self.cubic:
            cube = apply(mul, apply(mul, apply(self.plain("Square"), x), x), self.cubic)
            gate = apply(
                add, apply(self.plain("Tanh"), apply(mul, apply(add, x, cube), self.slope)), 1.0
            )
        else:
            gate = apply(add, apply(self.plain("Erf"), apply(mul, x, self.slope)), 1.0)
        return [apply(mul, apply(mul, x, self.factor), gate)]


class Attention(Composite):
    """softmax(scale * queries @ keys') @ values, with positions on the last axis but one.

    Further operands are masks and biases, which meet the scores in turn.
    """

    scale: float
    steps: tuple[str, ...]
    """For each further operand, the op that applies it: Mul, AddV2 or Sub."""
    transposes_keys: bool

    def infer(self, *inputs: TensorType) -> Inferred:
        def apply(op: Op, *operands: TensorType | float) -> Inferred:
            number = inputs[0].with_shape(())
            return op.infer(*(x if isinstance(x, TensorType) else number for x in operands))

        result: Inferred = self.unfused(apply, inputs)[0]
        return result

    def unfused(self, apply: Apply, operands: Sequence[Any]) -> list[Any]:
        queries, keys, values, *others = operands
        scores = apply(self.plain("BatchMatMulV2", adj_y=self.transposes_keys), queries, keys)
        if self.scale != 1:
            scores = apply(self.plain("Mul"), scores, self.scale)
        for name, other in zip(self.steps, others, strict=True):
            scores = apply(self.plain(name), scores, other)
        return [apply(self.plain("BatchMatMulV2"), apply(self.plain("Softmax"), scores), values)]
