"""Generates seeded inputs that have a model's shapes, and indices that are in range."""

from __future__ import annotations

import math
import re
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from graphwright.analysis.call_sites import first_argument
from graphwright.analysis.cost import CostModel
from graphwright.config import hardware
from graphwright.executors.feeding import fed_value
from graphwright.executors.host_arrays import is_inexact
from graphwright.executors.program import Program
from graphwright.ir import Array, DType, Graph, Node, Shape, TensorType, Value, dtypes
from graphwright.ir.shapes import Dim, all_ints
from graphwright.ops.families import Layer, Measurement
from graphwright.ops.fused import FusedProduct
from graphwright.ops.indexing import Gather, GatherNd
from graphwright.ops.segments import SparseSegments
from graphwright.ops.sources import Placeholder
from graphwright.ops.state import ResourceGather, VariableGather
from graphwright.support import limits

_KEEPS_ALL = re.compile(r"keep_?prob", re.I)
_DROPOUT = re.compile(rf"{_KEEPS_ALL.pattern}|drop(out)?_?(rate|prob)", re.I)
_COLOURS = 3
_WORDS = b"the of a and to in model 1 2 0.5".split()


class Guess(NamedTuple):
    """The sizes and the range of numbers to use where a model states none."""

    batch: int = 1
    size: int = 32
    """The size of any other unknown axis."""
    rank: int = 2
    is_positive: bool = False
    """Whether numbers lie between 0 and 1, and flags are true."""
    spread: float = 1
    """A factor for the floats."""


def declared_shape(program: Program, name: str) -> Shape | None:
    """Return the shape that a feed declares, if it is a placeholder."""
    op = fed_value(program, name).node.op
    return op.declared_dims(program.module.producer) if isinstance(op, Placeholder) else None


def sizes(program: Program, name: str, stated: Shape | None, guess: Guess) -> tuple[int, ...]:
    """Choose a feed's shape: as stated, declared or inferred, with guesses for unknown sizes."""
    shape = declared_shape(program, name) if stated is None else stated
    if shape is None:
        value = fed_value(program, name)
        is_scalar = value.dtype is dtypes.BOOL or _DROPOUT.search(name)
        shape = () if is_scalar else _inferred(program, value)
    if shape is None:
        shape = (None, None, None, _COLOURS) if guess.rank == 4 else (None,) * guess.rank
    return tuple(
        size if isinstance(size, int) else guess.size if axis else guess.batch
        for axis, size in enumerate(shape)
    )


def _inferred(program: Program, value: Value) -> Shape | None:
    """Take a shape from the file's hint, from inference, or from the weights that follow."""
    hints = getattr(value.node.extras, "hint", None) or ()
    if value.index < len(hints) and hints[value.index].dims is not None:
        hinted: Shape = hints[value.index].dims
        return hinted
    types = _cost_model(program).estimate(program.module.main).types
    if types[value].shape is not None and value.node.inputs:
        return types[value].shape
    for user in value.users:
        weights = types[user.inputs[1]].shape if user.inputs[1:] else None
        if weights and weights[1:] and isinstance(user.op, Layer | FusedProduct):
            channels = weights[-1 if user.op.attr("transpose_b") else -2]
            return (*[None] * (len(weights) - 1), channels)
    return None


def _cost_model(program: Program) -> CostModel:
    return CostModel(program.module, hardware.preset("cpu"))


def sample(
    program: Program, shapes: Mapping[str, Shape | None], guess: Guess, seed: int = 0
) -> dict[str, Array]:
    """Draw a value for each of these feeds."""
    values = {name: fed_value(program, name) for name in shapes}
    chosen = {name: sizes(program, name, shapes[name], guess) for name in shapes}
    types = {name: TensorType(value.dtype, chosen[name]) for name, value in values.items()}
    bounds = _Bounds(program)
    labels = {value: {name} for name, value in values.items() if value.dtype.is_integer}
    if labels:
        inputs = {value.node: [types[name]] for name, value in values.items() if not value.index}
        bounds.walk(program.module.main, inputs, labels)
    return {
        name: _numbers(name, value.dtype, chosen[name], guess, seed, bounds.found.get(name))
        for name, value in values.items()
    }


def near(feeds: Mapping[str, Array], seed: int) -> dict[str, Array]:
    """Vary the inputs: fractions change by up to a tenth, and all else is shuffled."""
    draw = np.random.default_rng(seed)

    def varied(x: Array) -> Array:
        if x.ndim and is_inexact(x) and (x.real % 1).any():
            return (x * draw.uniform(0.9, 1, x.shape)).astype(x.dtype)
        return draw.permutation(x.reshape(-1)).reshape(x.shape)

    with np.errstate(invalid="ignore"):
        return {name: varied(x) for name, x in feeds.items()}


def variable(node: Node, seed: int) -> Array | None:
    """Draw a value for a variable. A small positive one suits weights, variances and sums."""
    dtype, shape = node.op.attr("dtype"), all_ints(node.op.attr("shape").dims)
    if shape is None or dtype.numpy is None:
        return None
    drawn = _numbers(node.name, dtype, shape, Guess(is_positive=True), seed, None)
    fan_in = max(1, math.prod(shape[:-1]))
    return np.asarray(drawn / fan_in, drawn.dtype) if dtype.is_float else drawn


def _numbers(
    name: str, dtype: DType, size: tuple[int, ...], guess: Guess, seed: int, bound: int | None
) -> Array:
    draw = np.random.default_rng([seed, zlib.crc32(name.encode())])
    values: Any
    if dtype is dtypes.STRING:
        values = draw.choice(_WORDS, size).tolist()
    elif dtype is dtypes.BOOL:
        values = draw.random(size) < 0.5 if size else guess.is_positive
    elif dtype.is_integer and bound is not None:
        values = draw.integers(0, max(1, min(bound, np.iinfo(str(dtype.numpy)).max)), size)
    elif dtype.is_integer:  # It may be a pixel, a mask or a length.
        least = int(guess.is_positive)
        values = draw.integers(least, 256 if dtype is dtypes.UINT8 else least + 2, size)
    elif not size and _DROPOUT.search(name):
        values = bool(_KEEPS_ALL.search(name))  # Dropout would hide all that follows it.
    elif guess.is_positive or not size:
        values = draw.uniform(0.1, 1, size) * guess.spread
    else:
        values = draw.normal(size=size) * guess.spread
    return np.array(values, dtype.numpy or np.uint8)


class _Bounds:
    """Follows integer feeds to the tables that they index, and keeps the smallest for each."""

    def __init__(self, program: Program) -> None:
        self._program, self._model = program, _cost_model(program)
        self._walked: set[tuple[str, frozenset[str]]] = set()
        self.found: dict[str, int] = {}

    def walk(
        self,
        graph: Graph,
        inputs: Mapping[Node, list[TensorType]],
        labels: dict[Value, set[str]],
        depth: int = 0,
    ) -> None:
        types = self._model.estimate(graph, None, inputs).types
        for node in graph.ordered():
            operands = [labels.get(value, set()) for value in node.inputs]
            if not any(operands) or isinstance(node.op, Measurement):
                continue
            known = [types.get(value, TensorType(value.dtype)) for value in node.inputs]
            position, bound = _indexed(node, known)
            if position is not None:
                if isinstance(bound, int):
                    for name in operands[position]:
                        self.found[name] = min(self.found.get(name, bound), bound)
                operands[position] = set()
            if depth < limits.MAX_CALL_DEPTH:
                self._walk_functions(node, known, operands, depth)
            # Keras passes indices through floats, and a loop through a list.
            passes = node.op.name == "Cast" or node.op.moves_data
            for value in node.outputs:
                if passes or not value.dtype.is_float:
                    labels.setdefault(value, set()).update(*operands)

    def _walk_functions(
        self, node: Node, known: list[TensorType], operands: list[set[str]], depth: int
    ) -> None:
        first = first_argument(node.op)
        for name in (callee.name for callee in node.op.callees):
            function = self._program.module.functions.get(name)
            key = (name, frozenset().union(*operands))
            if function is None or function.body is None or key in self._walked:
                continue
            self._walked.add(key)
            triples = list(zip(function.arguments, known[first:], operands[first:], strict=False))
            labels = {argument.outputs[0]: set(names) for argument, _, names in triples}
            inputs = {argument: [given] for argument, given, _ in triples}
            self.walk(function.body, inputs, labels, depth + 1)


def _indexed(node: Node, known: list[TensorType]) -> tuple[int | None, Dim]:
    """Find the operand that holds indices, and the size that they must stay below."""
    op, shape = node.op, (known[0].held or known[0]).shape or ()
    if isinstance(op, Gather | ResourceGather | SparseSegments):
        axis = (known[2].ints or (0,))[0] if op.name == "GatherV2" else 0
        return 1, shape[axis] if -len(shape) <= axis < len(shape) else None
    if isinstance(op, GatherNd | VariableGather):
        depth = (known[1].shape or (1,))[-1]
        indexed = shape[: depth if isinstance(depth, int) else 1]
        return 1, min((size for size in indexed if isinstance(size, int)), default=None)
    match op.name:
        case "SparseSoftmaxCrossEntropyWithLogits":
            return 1, (known[0].shape or (None,))[-1]
        case "OneHot":
            return 0, (known[1].ints or (None,))[0]
        case "UnsortedSegmentSum":
            return 1, (known[2].ints or (None,))[0]
    return None, None
