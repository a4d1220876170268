"""What the choice of a layout needs to know of values, beyond their inferred types."""

from __future__ import annotations

import functools
import math

from graphwright.ir import Effect, Node, Role, Shape, Taint, TensorType, Value
from graphwright.ir.graph import is_back_edge
from graphwright.ops.control_flow import Enter, Exit, NextIteration
from graphwright.ops.families import Formatted
from graphwright.ops.normalization import BatchNorm
from graphwright.rewrite import Context

_GUESSED_SIZE = 32
_GUESSED_ITERATIONS = 8
_MAX_LOOP_PASSES = 8


class ImageFacts:
    """Shapes, sizes and mutability in the graph as it stands, each computed on demand."""

    def __init__(self, context: Context) -> None:
        self._graph = context.graph
        self._inference = context.workspace.inference

    def shape(self, value: Value) -> Shape | None:
        """Give a value's inferred shape, or else the one that formats and loops imply."""
        shape = value.type.shape
        return self._assumed.get(value, value.type).shape if shape is None else shape

    def rank(self, value: Value) -> int | None:
        """Give the length of `shape`."""
        return None if (shape := self.shape(value)) is None else len(shape)

    def traffic(self, value: Value, rank: int) -> int:
        """Estimate the bytes that transposing this value would move in one run."""
        shape = self.shape(value)
        dims = (None,) * rank if shape is None else shape
        size = math.prod(dim if isinstance(dim, int) else _GUESSED_SIZE for dim in dims)
        depth = self._depths[value.node] if value.node.taints & Taint.FRAME else 0
        return int(size * (value.dtype.width or 1) * _GUESSED_ITERATIONS**depth)

    def may_change(self, value: Value) -> bool:
        """Whether it matters when this image is read, because something overwrites its buffer."""
        return bool(value.node.taints & Taint.MUTABLE) and value.node in self._overwritten

    @functools.cached_property
    def _overwritten(self) -> set[Node]:
        """The nodes whose buffers may change. Taints alone also mark what follows a layer whose
        weights are reference variables."""
        found: set[Node] = set()
        for node in self._graph.ordered():
            if not node.taints & Taint.MUTABLE:
                continue
            is_source = node.op.effect or node.role & Role.FED
            passes_on = not isinstance(node.op, Formatted)
            if is_source or (passes_on and any(value.node in found for value in node.inputs)):
                found.add(node)
        return found

    @functools.cached_property
    def _depths(self) -> dict[Node, int]:
        """How many loop frames are around each node's outputs."""
        depths: dict[Node, int] = {}
        for node in self._graph.ordered():
            depth = max((depths.get(source, 0) for source in node.predecessors()), default=0)
            depths[node] = max(depth + isinstance(node.op, Enter) - isinstance(node.op, Exit), 0)
        return depths

    @functools.cached_property
    def _assumed(self) -> dict[Value, TensorType]:
        """Types that follow from formats, and from the fixed points of Switch/Merge loops."""
        merges = (node for node in self._graph.ordered() if node.op.takes_back_edge)
        back_edges = [(v, n) for n in merges for v in n.inputs if is_back_edge(v.node, n)]
        weakened: dict[Node, TensorType] = {}
        for _ in range(_MAX_LOOP_PASSES):
            types, is_stable = self._assume(weakened), True
            for value, merge in back_edges:
                assumed = types.get(merge.outputs[0], merge.outputs[0].type)
                joined = assumed.join(types.get(value, value.type))
                if joined != assumed:
                    weakened[merge], is_stable = joined.join(weakened.get(merge, joined)), False
            if is_stable:
                return types
        return self._assume({merge: merge.outputs[0].type for _, merge in back_edges})

    def _assume(self, weakened: dict[Node, TensorType]) -> dict[Value, TensorType]:
        """Infer types as if each loop variable kept its initial one, unless that is weakened."""
        types: dict[Value, TensorType] = {}
        for node in self._graph.ordered():
            op = node.op
            if op.signature is None or node.role & Role.FED or op.effect is Effect.SOURCE:
                continue
            if all(value.type.shape is not None for value in node.outputs):
                continue
            inputs = [types.get(v, v.type) for v in node.inputs if not is_back_edge(v.node, node)]
            if isinstance(op, NextIteration | Exit):
                found = inputs
            elif op.takes_back_edge and inputs:
                inputs += [weakened[node]] if node in weakened else []
                found = [functools.reduce(TensorType.join, inputs)]
            elif isinstance(op, Formatted) or any(value in types for value in node.inputs):
                found = list(self._inference.output_types(op, inputs))
            else:
                continue
            if isinstance(op, Formatted) and found[0].shape is None:
                found[0] = _image_type(op, found[0])
            pairs = zip(node.outputs, found, strict=False)
            types.update((value, known) for value, known in pairs if known.shape is not None)
        return types


def _image_type(op: Formatted, known: TensorType) -> TensorType:
    rank = op.stated_rank
    is_plain = op.attr("data_format") != "NCHW_VECT_C" and not isinstance(op, BatchNorm)
    return known.with_shape((None,) * rank) if rank and is_plain else known
