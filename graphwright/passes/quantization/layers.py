"""Finds the layers that can work in 8 bits, each with the steps after it that it takes in."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from graphwright.analysis.calibration import Choice, Statistics
from graphwright.ir import Array, Graph, Node, Role, Taint, Tensor, Value, dtypes, shapes
from graphwright.ops import versions
from graphwright.ops.bias import BiasAddition
from graphwright.ops.convolution import Conv2D, Convolution, DepthwiseConv2dNative
from graphwright.ops.families import Contraction
from graphwright.ops.indexing import Gather
from graphwright.ops.linalg import BatchMatMul, MatMul
from graphwright.ops.quantization import FakeQuant
from graphwright.ops.tables.kernels import kind_of
from graphwright.rewrite import constant

_MOST_TERMS = 2**15
"""A sum of so many products of bytes leaves half of int32 to the bias."""
_FEWEST_IN_TABLE, _FEWEST_IN_ROW = 4096, 8
_FEWEST_ALIKE, _LEAST_COMMON_SHARE = 256, 0.25


class TrainedRange(NamedTuple):
    """The levels of a FakeQuant."""

    scale: float
    zero: int
    low: float
    high: float


def trained_range(value: Value) -> TrainedRange | None:
    """Read the levels that a value lies on, if a FakeQuant of at most 8 bits makes it."""
    op, bounds = value.node.op, list(map(constant, value.node.inputs[1:]))
    if (
        not isinstance(op, FakeQuant)
        or op.num_bits > 8
        or not all(b and not b.shape for b in bounds)
    ):
        return None
    low, high = op.bounds(*(b.array for b in bounds if b))
    if not -math.inf < low < high < math.inf:
        return None
    low, high, step = map(float, op.levels(np.zeros(()), low, high)[:3])
    return TrainedRange(step, round(-low / step) + op.narrow_range, low, high)


def affine_step(node: Node, x: Value) -> tuple[Array, Array] | None:
    """Give the gain and the offset by which a node changes each channel of x, if that is all."""
    op, others = node.op, [constant(each) for each in node.inputs if each is not x]
    if not others or None in others or op.is_channels_first or not x.type.shape:
        return None
    arrays, channels = [each.array.astype(np.float64) for each in others if each], x.type.shape[-1]
    if not all(a.ndim <= len(x.type.shape) and a.size in (1, channels) for a in arrays):
        return None
    if any(a.size != (a.shape or (1,))[-1] or not np.isfinite(a).all() for a in arrays):
        return None
    first, *rest = (a.ravel() for a in arrays)
    if op.name in versions("FusedBatchNorm") and not op.attr("is_training") and len(rest) == 3:
        offset, mean, variance = rest
        gain = first / np.sqrt(variance + op.attr("epsilon"))
        is_alone = len(node.readers()) == len(node.outputs[0].users) and not node.role
        return (gain, offset - mean * gain) if is_alone else None
    if op.name == "Mul":
        return first, np.zeros(1)
    if op.name in versions("Add") or (isinstance(op, BiasAddition) and node.inputs[0] is x):
        return np.ones(1), first
    return None


def is_free(node: Node) -> bool:
    """Whether it runs once in each run, on a CPU, and may be rewritten."""
    is_bound = node.role & Role.OPAQUE or node.taints & (Taint.FLOW | Taint.MUTABLE)
    return not is_bound and kind_of(node.device) in (None, "cpu")


@dataclass(eq=False)
class Layer:
    """clip(x * weights * gain + bias + residual), where * is a product or a convolution."""

    nodes: list[Node]
    weights: Tensor
    gain: Array = field(default_factory=lambda: np.ones(1))
    bias: Array = field(default_factory=lambda: np.zeros(1))
    branch: Value | None = None
    """What the residual is added to."""
    residual: Value | None = None
    bounds: tuple[float, float] = (-math.inf, math.inf)
    linear_steps: int = 1
    """How many of the nodes come before the residual and the clipping."""
    common: Array | None = None
    """A column that all of a matrix's have in common, and whose product stays in floats."""

    @property
    def node(self) -> Node:
        """The product or the convolution."""
        return self.nodes[0]

    @property
    def x(self) -> Value:
        """Its input."""
        return self.node.inputs[0]

    @property
    def rank(self) -> int | None:
        """That of its input and its result."""
        op = self.node.op
        return self.x.type.rank if isinstance(op, BatchMatMul) else len(self.weights.shape)

    @property
    def result(self) -> Value:
        """The value that its last step gives."""
        return self.nodes[-1].outputs[0]

    @property
    def choice(self) -> Choice:
        """What decides whether it is quantized."""
        return Choice(self.weights, dtypes.INT8)

    @property
    def convolution(self) -> Convolution | None:
        """Its op, unless it is a product."""
        return self.node.op if isinstance(self.node.op, Convolution) else None

    @property
    def is_depthwise(self) -> bool:
        """Whether each input channel has outputs of its own."""
        return isinstance(self.node.op, DepthwiseConv2dNative)

    @property
    def is_transposed(self) -> bool:
        """Whether its matrix has a row for each output."""
        return bool(self.node.op.attr("transpose_b") or self.node.op.attr("adj_y"))

    @property
    def filters(self) -> Array:
        """The weights as [taps, inputs, outputs]; if depthwise, the outputs of one input."""
        array = self.weights.array.T if self.is_transposed else self.weights.array
        array = array if self.common is None else array - self.common
        return array.reshape(-1, *array.shape[-2:])

    def terms(self, x: Array, most: int) -> Array:
        """Pick some rows of the numbers that meet a column of the filters, from an input."""
        window = self.weights.shape[:2]
        rows = self.convolution.patches(x, window) if self.convolution else x[..., None, None, :]
        count = math.prod(positions := rows.shape[:-3])
        chosen = np.random.default_rng(0).permutation(count)[:most]
        return rows[np.unravel_index(chosen, positions)].reshape(-1, math.prod(rows.shape[-3:]))

    def in_floats(self, x: Statistics) -> Layer:
        """The same layer for a result in floats, which leaves its activation a node.

        Where the columns are much alike, as in a language model's head, their mean is split off.
        """
        matrix, common = self.filters[0], self.common
        is_plain = self.rank == 2 and common is None and (self.gain == 1).all()
        if is_plain and matrix.shape[1] >= _FEWEST_ALIKE:
            mean, squares = matrix.mean(1, keepdims=True), np.einsum("io,io->i", matrix, matrix)
            share = x.variance @ mean[:, 0] ** 2 * matrix.shape[1] / (x.variance @ squares or 1)
            common = mean if share > _LEAST_COMMON_SHARE else None
        nodes = self.nodes[: self.linear_steps]
        return Layer(
            nodes, self.weights, self.gain, self.bias, linear_steps=len(nodes), common=common
        )

    def _next(self) -> Node | None:
        user = None if self.nodes[-1].control_successors else self.result.sole_user
        return user if user and is_free(user) and user.device == self.node.device else None

    def take_steps(self, taken: set[Node]) -> None:
        """Take in the nodes that follow, but for those that other layers have."""
        while (node := self._next()) and (step := affine_step(node, self.result)):
            self.gain, self.bias = self.gain * step[0], self.bias * step[0] + step[1]
            self.nodes.append(node)
        self.linear_steps = len(self.nodes)
        self._take_clipping()
        is_clipped = len(self.nodes) - self.linear_steps > bool(trained_range(self.result))
        if self.convolution and not is_clipped and (node := self._next()) and node not in taken:
            other = next((x for x in node.inputs if x is not self.result), self.result)
            is_alike = shapes.same(other.type.shape, self.result.type.shape)
            if node.op.name in versions("Add") and is_alike and not constant(other):
                self.branch, self.residual = self.result, other
                self.nodes.append(node)
                self.bounds = -math.inf, math.inf
                self._take_clipping()

    def _take_clipping(self) -> None:
        while not trained_range(self.result) and (node := self._next()):
            if trained := trained_range(node.outputs[0]) if node.outputs else None:
                low, high = trained.low, trained.high
            elif node.op.name == "Relu" or node.op.name == "Relu6":
                low, high = 0, math.inf if node.op.name == "Relu" else 6
            else:
                return
            self.bounds = max(low, self.bounds[0]), min(high, self.bounds[1])
            self.nodes.append(node)


def _obstacle(node: Node) -> str | None:
    op = node.op
    if not isinstance(op, MatMul | BatchMatMul | Conv2D | DepthwiseConv2dNative):
        return f"there is no 8-bit {op.name}"
    x, weights = node.inputs[0], constant(node.inputs[1])
    if weights is None or constant(x):
        return "it does not apply constant weights"
    if node.taints & Taint.FLOW:
        return "it is in a loop or a branch"
    if not is_free(node) or {x.dtype, weights.dtype, node.outputs[0].dtype} != {dtypes.FLOAT32}:
        return "it is pinned, placed on another device, or not in float32"
    rank = 4 if isinstance(op, Convolution) else 2
    is_flipped = op.is_channels_first or op.attr("transpose_a") or op.attr("adj_x")
    if is_flipped or len(weights.shape) != rank or not Layer([node], weights).rank:
        return "its input does not have the channels last, or has an unknown rank"
    filters = Layer([node], weights).filters
    if isinstance(depth := (x.type.shape or (None,))[-1], int) and depth != filters.shape[1]:
        return "it takes its channels in groups"
    if isinstance(op, DepthwiseConv2dNative) and max(op.attr("dilations")) > 1:
        return "only some of TensorFlow's kernels honour its dilations"
    if not weights.size or math.prod(filters.shape[:2]) > _MOST_TERMS:
        return "its sums are empty, or could overflow"
    return None if weights.all(np.isfinite) else "its weights are not finite"


def find(graph: Graph) -> tuple[list[Layer], dict[Node, str]]:
    """List the layers in the order of their results, and why each other contraction is none."""
    found, others, taken = [], {}, set[Node]()
    order = {node: place for place, node in enumerate(graph.ordered())}
    for node in (node for node in order if isinstance(node.op, Contraction)):
        if reason := _obstacle(node):
            others[node] = reason
        elif weights := constant(node.inputs[1]):
            found.append(layer := Layer([node], weights))
            layer.take_steps(taken)
            taken.update(layer.nodes)
    return sorted(found, key=lambda layer: order[layer.nodes[-1]]), others


def table_of(node: Node) -> Tensor | None:
    """Give the embeddings whose rows a node looks up, if they are worth storing in 8 bits."""
    if not isinstance(node.op, Gather) or node.op.attr("batch_dims") or not is_free(node):
        return None
    table, axes = constant(node.inputs[0]), [x.type.ints for x in node.inputs[2:]]
    if table is None or table.dtype is not dtypes.FLOAT32 or axes not in ([], [(0,)]):
        return None
    is_large = table.stored_bytes >= 4 * _FEWEST_IN_TABLE and len(table.shape) == 2
    return (
        table if is_large and table.shape[1] >= _FEWEST_IN_ROW and table.all(np.isfinite) else None
    )
