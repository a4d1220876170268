"""The program of one replica, and how its nodes are made.

Nodes in `ReplicaProgram.inside` run on every replica; the others run once, on the host. An edge
from the host gives every replica the same value. TPUReplicatedInput and TPUReplicatedOutput carry
one value for each replica, whatever the target.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from graphwright.ir import DType, Function, Node, Op, Value, dtypes, shapes
from graphwright.ops.collectives import Exchange
from graphwright.ops.families import ADD, Combiner
from graphwright.ops.reductions import reduction_by
from graphwright.ops.sources import Const
from graphwright.passes.sharding.batches import Axis, Batches
from graphwright.rewrite import Builder, Context, edits

_GROUP = 1
_CUSTOM_GRADIENT = "_gradient_op_type"
_SHORT = (dtypes.BOOL, dtypes.INT8, dtypes.UINT8, dtypes.INT16, dtypes.UINT16)
_CARRIED_AS = dict.fromkeys(_SHORT, dtypes.INT32)
_CARRIED_AS |= {dtypes.UINT32: dtypes.INT64, dtypes.BFLOAT16: dtypes.FLOAT32}


class RankOrder(NamedTuple):
    """How a group's ranks map to replicas. TensorFlow ranks GPUs by their links, at run time."""

    replicas: Value
    """The replica that has each rank."""
    ranks: Value
    """The rank that each replica has."""


class Extent(enum.Enum):
    """A number of rows of a batch."""

    WHOLE = enum.auto()
    FULL = enum.auto()
    """Those of the first block, which no other exceeds."""
    BEFORE = enum.auto()
    """Those of the blocks before a replica's own."""
    OWN = enum.auto()


@dataclass(eq=False)
class ReplicaProgram:
    """The graph that stands for all replicas, while it is being built; or one body in it."""

    context: Context
    batches: Batches
    measure: Callable[[Axis | int, Extent], Value] = field(init=False)
    """Gives a number of rows of a batch, which has a known size or that of an axis."""
    caller: Node | None = None
    """The original's outermost loop or conditional that this body is in."""
    inside: set[Node] = field(default_factory=set)
    keys: Iterator[int] = field(default_factory=lambda: itertools.count(_GROUP + 1))
    constants: dict[Op, Value] = field(default_factory=dict)
    rank_order: RankOrder | None = None

    @property
    def count(self) -> int:
        """The number of replicas."""
        return self.batches.count

    def for_body(self, body: Function, caller: Node) -> ReplicaProgram:
        """Start the program of a function that a node of this one holds."""
        context = Context(self.context.workspace, body.graph, body)
        return ReplicaProgram(context, self.batches, self.caller or caller, self.inside, self.keys)


class HostBuilder(Builder):
    """Builds nodes that run once, named after `root`, with `controls` as control inputs."""

    def __init__(self, program: ReplicaProgram, root: Node, controls: Sequence[Node] = ()) -> None:
        super().__init__(program.context, root)
        self.program, self.count, self.controls = program, program.count, controls
        self._collectives = program.context.target.collectives

    def add(self, name: str, op: Op, inputs: Sequence[Value]) -> Node:
        """Add a node under this name."""
        self.created.append(
            edits.add(self.context, name, op, inputs, self.controls, self.root.device)
        )
        return self.created[-1]

    def apply(self, op: Op, *inputs: Value) -> Value:
        if op.name != self.root.op.name and _CUSTOM_GRADIENT in op.attrs:
            op = self.context.workspace.op_like(op, **{_CUSTOM_GRADIENT: None})
        return self.add(f"{self.root.name}/{op.name}", op, inputs).outputs[0]

    def cast(self, x: Value, dtype: DType) -> Value:
        """Cast a value, unless it has this type already."""
        return x if x.dtype is dtype else self.Cast(x, DstT=dtype)

    def shape(self, x: Value) -> Value:
        """Build a value's shape, as a constant if it is known."""
        static = shapes.all_ints(x.type.shape)
        return self.Shape(x) if static is None else self.indices(static)

    def entry(self, vector: Value, position: int) -> Value:
        """Pick one element of a vector of sizes."""
        return self.cast(
            self.GatherV2(vector, self.indices(position), self.indices(0)), dtypes.INT32
        )


class ReplicaBuilder(HostBuilder):
    """Builds nodes that every replica runs."""

    def add(self, name: str, op: Op, inputs: Sequence[Value]) -> Node:
        node = super().add(name, op, inputs)
        self.program.inside.add(node)
        return node

    def apply(self, op: Op, *inputs: Value) -> Value:
        if not isinstance(op, Const):
            return super().apply(op, *inputs)
        if op not in self.program.constants:
            node = ReplicaBuilder(self.program, self.root).add(f"{self.root.name}/Const", op, ())
            self.program.constants[op] = node.outputs[0]
        return self.program.constants[op]

    def same(self, *operands: Value) -> Value:
        """Apply the op that is being lowered to this replica's operands."""
        return self.apply(self.root.op, *operands)

    def number(self) -> Value:
        """Build the replica's own number."""
        return self.XlaReplicaId()

    def scaled(self, shape: Value, rank: int, axis: int, op: str = "Mul") -> Value:
        """Multiply one size of a shape by the number of replicas, or divide it with FloorDiv."""
        factors = [self.count if other == axis else 1 for other in range(rank)]
        return self.build(op, shape, self.const(factors, shape.dtype))

    def moved(self, x: Value, rank: int, source: int, target: int) -> Value:
        """Move one axis to another place."""
        order = [axis for axis in range(rank) if axis != source]
        order.insert(target, source)
        return x if source == target else self.Transpose(x, self.indices(order))

    def broadcast(self, x: Value) -> Value:
        """Broadcast from the first replica, which alone reads `x`."""
        is_possible = x.dtype in (dtypes.FLOAT16, dtypes.FLOAT32, dtypes.FLOAT64, dtypes.INT64)
        is_sized = shapes.all_ints(x.type.shape) is not None and x.type.size != 0
        if self._collectives.in_clusters or not (is_possible and is_sized):
            return x
        return self._collective(Exchange.BROADCAST, x)

    def all_reduce(self, x: Value, merge: Combiner = ADD) -> Value:
        """Combine partial results into a replicated value."""
        if not self._collectives.in_clusters:
            return self._collective(Exchange.ALL_REDUCE, x, merge_op=merge.value, final_op="Id")
        if merge is ADD and (x.dtype.is_float or x.dtype is dtypes.INT32):
            return self.CrossReplicaSum(x, self._everyone())
        each = self.ExpandDims(self.cast(x, _CARRIED_AS.get(x.dtype, x.dtype)), self.indices(0))
        merged = self.build(reduction_by(merge), self._gather_rows(each), self.indices(0))
        return self.cast(merged, x.dtype)

    def all_gather(self, x: Value, rank: int, axis: int) -> Value:
        """Join equal shards along an axis into a replicated value."""
        return self.moved(self._gather_rows(self.moved(x, rank, axis, 0)), rank, 0, axis)

    def _gather_rows(self, x: Value) -> Value:
        if self._collectives.in_clusters:
            multiples = self._with_rows(self.OnesLike(self.Shape(x)), "Mul")
            return self.all_to_all(self.Tile(x, multiples), 1, 0, 0)
        if isinstance(x.type.size, int) and x.type.size:
            return self._collective(Exchange.ALL_GATHER, x)
        # Gathering no elements crashes TensorFlow, so each replica sends one more.
        flat = self.Pad(self.Reshape(x, self.indices([-1])), self.indices([[0, 1]]))
        gathered = self._collective(Exchange.ALL_GATHER, flat)
        rows = self.Reshape(gathered, self.indices([self.count, -1]))
        own = self.Slice(rows, self.indices([0, 0]), self.Pack([self.indices(-1), self.Size(x)]))
        return self.Reshape(own, self._with_rows(self.Shape(x), "Mul"))

    def _with_rows(self, shape: Value, op: str) -> Value:
        """Scale axis 0 of a shape as `scaled` does, whatever the rank."""
        first = self.SplitV(shape, self.indices([1, -1]), self.indices(0), num_split=2)
        parts = [self.build(op, first, self.indices(self.count)), first.node.outputs[1]]
        return self.ConcatV2(parts, self.indices(0))

    def reduce_scatter(self, x: Value, rank: int, axis: int, merge: Combiner) -> Value:
        """Combine partial results into a value that is sharded on this axis."""
        rows = self.moved(x, rank, axis, 0)
        block = self._collective(Exchange.REDUCE_SCATTER, rows, merge_op=merge.value, final_op="Id")
        return self.moved(block, rank, 0, axis)

    def all_to_all(self, x: Value, rank: int, old: int, new: int) -> Value:
        """Reshard from the axis `old` to the axis `new`."""
        if self._collectives.in_clusters:
            axes = {"concat_dimension": old, "split_dimension": new}
            return self.AllToAll(x, self._everyone(), split_count=self.count, **axes)
        part = self.scaled(self.Shape(x), rank, new, "FloorDiv")
        sizes = self.ConcatV2([part, self.indices([self.count])], self.indices(0))
        order = self.indices([*range(new), rank, *range(new, rank)])
        parts = self.Reshape(x, self.GatherV2(sizes, order, self.indices(0)))
        received = self._collective(Exchange.ALL_TO_ALL, self.moved(parts, rank + 1, new, 0))
        return self.Reshape(self.moved(received, rank + 1, 0, old), self.scaled(part, rank, old))

    def _everyone(self) -> Value:
        return self.indices(np.arange(self.count)[None])

    def _collective(self, kind: Exchange, x: Value, **attrs: Any) -> Value:
        """Build a collective whose blocks go by replica number. TensorFlow's go by rank."""
        carried = self._carried(x)
        if kind in (Exchange.REDUCE_SCATTER, Exchange.ALL_TO_ALL):
            carried = self._permuted_blocks(carried, self._rank_order().replicas)
        result = self._by_rank(kind, carried, **attrs)
        if kind in (Exchange.ALL_GATHER, Exchange.ALL_TO_ALL):
            result = self._permuted_blocks(result, self._rank_order().ranks)
        return self.cast(result, x.dtype)

    def _carried(self, x: Value) -> Value:
        """Cast to a type that the target's collectives take."""
        dtype = _CARRIED_AS.get(x.dtype, x.dtype)
        is_on_host = dtype is dtypes.INT32 and not self._collectives.int32
        return self.cast(x, dtypes.INT64 if is_on_host else dtype)

    def _rank_order(self) -> RankOrder:
        """Have the replicas gather their own numbers, once in a step."""
        if self.program.rank_order is None:
            b = ReplicaBuilder(self.program, self.root)  # All fetches share it, so no controls.
            own = b._carried(b.Reshape(b.number(), b.indices([1])))
            replicas = b.cast(b._by_rank(Exchange.ALL_GATHER, own), dtypes.INT32)
            self.program.rank_order = RankOrder(replicas, b.InvertPermutation(replicas))
        return self.program.rank_order

    def _permuted_blocks(self, x: Value, order: Value) -> Value:
        """Reorder blocks of rows, one for each replica: block `order[i]` becomes block `i`."""
        blocks = self.Reshape(x, self.indices([self.count, -1]))
        permuted = self.GatherV2(blocks, order, self.indices(0))
        return self.Reshape(permuted, self.shape(x))

    def _by_rank(self, kind: Exchange, x: Value, **attrs: Any) -> Value:
        attrs["communication_hint"] = self._collectives.library
        name = kind.op_name
        tokens: list[list[Value]] = [] if kind is Exchange.BROADCAST else [[]]
        size, key = self.indices(self.count), self.indices(next(self.program.keys))
        if shapes.all_ints(x.type.shape) is not None:
            return self.build(name, x, size, self.indices(_GROUP), key, *tokens, **attrs)
        # TensorFlow ties an instance key to one shape for good. So a tensor of varying shape goes
        # flat, in a group of its own, with its size for a key.
        flat = self.Reshape(x, self.indices([-1]))
        result = self.build(name, flat, size, key, self.Size(flat), *tokens, **attrs)
        shape = self.Shape(x)
        if kind in (Exchange.ALL_GATHER, Exchange.REDUCE_SCATTER):
            shape = self._with_rows(shape, "Mul" if kind is Exchange.ALL_GATHER else "FloorDiv")
        return self.Reshape(result, shape)
