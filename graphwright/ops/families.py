"""The families whose members are spread over several modules."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from graphwright.ir import Inferred, Op, ShapeError, TensorType, dtypes
from graphwright.ir.sizes import Types, elements
from graphwright.ir.traits import ALLOW, CLEAR, INFER, SMOOTH


class Combiner(enum.Enum):
    """How an op merges two elements. The values are TensorFlow's words."""

    UPDATE = "Update"
    """The new element replaces the old one."""
    ADD = "Add"
    SUB = "Sub"
    MUL = "Mul"
    DIV = "Div"
    MIN = "Min"
    MAX = "Max"

    @property
    def ufunc(self) -> np.ufunc | None:
        """NumPy's function for it; None for UPDATE."""
        return _UFUNCS.get(self)


UPDATE, ADD, SUB, MUL, DIV, MIN, MAX = Combiner
_UFUNCS: dict[Combiner, np.ufunc] = {ADD: np.add, SUB: np.subtract, MUL: np.multiply}
_UFUNCS |= {DIV: np.divide, MIN: np.minimum, MAX: np.maximum}


class Combining(Op):
    """An op that merges elements in one way: a reduction, a scatter or an assignment."""

    combiner: ClassVar[Combiner] = UPDATE


class DataMovement(Op):
    """An op that only copies elements, and so adds no error in any precision."""

    moves_data = True
    precision = CLEAR


class KeepsShape(Op):
    """An op whose one result has the shape of its first operand."""

    def infer(self, x: TensorType, *_: TensorType) -> Inferred:
        return x.with_shape(x.shape)


class Forwarding(Op):
    """An op whose outputs are its operands, unchanged, as with Identity, Switch and Enter."""

    conditioning = SMOOTH

    def forwarded_operands(self, output: int = 0) -> Sequence[int]:
        return (0,)

    @property
    def value_form(self) -> str:
        """The name of the op that forwards values where this one forwards references."""
        return self.name.removeprefix("Ref")

    @property
    def is_ref_form(self) -> bool:
        """Whether it forwards a reference, as RefSwitch does."""
        return self.name != self.value_form


class Measurement(Op):
    """An op that gives its operand's shape, size or rank."""

    reads_only_shape = is_free = True


class Summation(Op):
    """An op that adds its operands: Add, AddN or BiasAdd."""

    precision = INFER


class Indexing(Op):
    """An op that reads or writes at positions which an operand holds."""

    checks_values = True


class Contraction(Op):
    """An op whose time goes into sums of products: a matrix product, convolution or RNN cell."""

    def multiply_adds(self, inputs: Types, output: TensorType) -> int:
        """Estimate the number of products."""
        return elements(output)

    def flops(self, inputs: Types, outputs: Types) -> int:
        return 2 * self.multiply_adds(inputs, outputs[0])


class Layer(Contraction):
    """A linear map whose second operand holds the weights: MatMul, or a convolution.

    Its result has `rank` axes, as its weights do.
    """

    precision = ALLOW
    may_alias_operand = False

    @property
    def rank(self) -> int:
        """The number of axes."""
        return 2

    @property
    def channel_axis(self) -> int:
        """The axis of the result that holds the channels, counted from the start."""
        return 1


class Formatted(Op):
    """An op on images whose `data_format` the layout pass may change."""

    has_onednn_kernel = True

    @property
    def stated_rank(self) -> int | None:
        """The rank of its images, unless its kernels take several."""
        return 5 if "3D" in self.name else 4

    def permuted_attrs(self, order: Sequence[int]) -> dict[str, Any]:
        """Reorder the attributes that have an entry, or a pair of them, for each axis."""
        attrs = {}
        for name, width in ("strides", 1), ("ksize", 1), ("dilations", 1), ("explicit_paddings", 2):
            if numbers := self.attrs.get(name):
                if len(numbers) != len(order) * width:
                    raise ShapeError(f"its {name} do not fit {len(order)} axes")
                attrs[name] = tuple(numbers[k * width + i] for k in order for i in range(width))
        return attrs

    def format_name(self, rank: int, channels_first: bool) -> str:
        """Spell a layout as this op's `data_format` does."""
        if rank == 4:
            return "NCHW" if channels_first else "NHWC"
        return "NCDHW" if channels_first else "NDHWC"

    @property
    def cpu_takes_channels_first(self) -> bool:
        """Whether TensorFlow's own CPU kernel works with channels first."""
        return False

    @property
    def onednn_takes_channels_first(self) -> bool:
        """Whether oneDNN has a kernel for it with channels first."""
        is_plain = self.attr("T") is dtypes.FLOAT32 and self.attr("padding") != "EXPLICIT"
        return is_plain and self.has_onednn_kernel

    @property
    def gpu_takes_channels_first(self) -> bool:
        """Whether a GPU has a kernel for it. Without one it would fall back on the CPU and fail."""
        return self.attr("T") in (dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.FLOAT32)
