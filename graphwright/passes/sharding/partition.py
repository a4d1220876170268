"""Writes the program of one replica: each node by its strategy, with collectives to reshard."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

import numpy as np

from graphwright.formats import replicas
from graphwright.ir import Graph, Node, Role, ShapeAttr, Tensor, TensorType, Value, dtypes
from graphwright.ir.graph import is_back_edge
from graphwright.ir.sizes import elements
from graphwright.ops.sources import Const
from graphwright.ops.state import Assign, Variable
from graphwright.passes.sharding import shardings
from graphwright.passes.sharding.propagation import ShardingPlan
from graphwright.passes.sharding.replica import HostBuilder, ReplicaBuilder, ReplicaProgram
from graphwright.passes.sharding.shardings import (
    HOST,
    REPLICATED,
    Partial,
    Sharded,
    Sharding,
    ShardShape,
)
from graphwright.rewrite import Context, constant, edits

_MAX_COPIED_BYTES = 1024
"""A larger constant stands in the file once."""
INSIDE = "replica/"
"""The prefix of a replica's copy of a node. The name itself is for the host's result."""


def partition(context: Context, plan: ShardingPlan, fed: Collection[Node]) -> ReplicaProgram:
    """Write the program that each replica runs under this plan."""
    program = ReplicaProgram(Context(context.workspace, Graph()), plan.count)
    _Writer(context, program, plan, fed).write(context.graph.ordered())
    return program


class _Writer:
    def __init__(
        self, original: Context, program: ReplicaProgram, plan: ShardingPlan, fed: Collection[Node]
    ) -> None:
        self._original, self._program, self._plan, self._fed = original, program, plan, fed
        self._graph, self._workspace = program.context.graph, program.context.workspace
        self._values: dict[Value, Value] = {}
        self._ends: dict[Node, list[Node]] = {}
        self._resharded = functools.cache(self._reshard)

    def write(self, order: Sequence[Node]) -> None:
        # A name that must stay is taken at once, so that no new node gets it.
        placeholder = self._workspace.ops.get("NoOp", {})
        held = {n: self._graph.add(n.name, placeholder) for n in order if n.role & Role.KEPT}
        for node in order:
            self._program.context.check_time()
            if "_class" in node.op.attrs:
                edits.set_attrs(self._original, node, _class=None)
            controls = [end for control in node.controls for end in self._ends[control]]
            keeps_name = node in self._plan.hosted or isinstance(node.op, Variable)
            if keeps_name and node in held:
                self._graph.remove(held.pop(node))
            if node in self._plan.hosted:
                self._on_host(node, controls)
            elif isinstance(node.op, Variable):
                self._variable(node, controls)
            else:
                self._on_replicas(node, controls)
            if node in held:
                self._publish(node, held[node])
        for node in order:
            if any(is_back_edge(value.node, node) for value in node.inputs):
                operands = [self._resharded(value, HOST) for value in node.inputs]
                self._graph.set_inputs(self._ends[node][0], operands)

    def _on_host(self, node: Node, controls: list[Node]) -> None:
        ready = [value for value in node.inputs if value in self._values]
        operands = [self._resharded(value, HOST) for value in ready]
        copy = self._graph.add_clone(node, node.name, operands, controls)
        copy.taints = node.taints
        for old, new in zip(node.outputs, copy.outputs, strict=True):
            new.type = old.type
        declared = self._workspace.inference.declared
        if node in declared:
            declared[copy] = declared[node]
        self._note(node, copy.outputs, [copy])

    def _variable(self, node: Node, controls: list[Node]) -> None:
        op, sharding = node.op, self._plan.produced(node.outputs[0])
        assert isinstance(op, Variable)
        known, attrs = node.outputs[0].type, dict(op.attrs)
        attrs[replicas.ORIGINAL] = node.name
        if isinstance(sharding, Sharded):
            dims = list(op.shape.dims or ())
            dims[sharding.axis] = (dims[sharding.axis] or 0) // self._plan.count
            attrs["shape"] = ShapeAttr(tuple(dims))
            attrs[replicas.SHARD] = sharding.axis, 0, self._plan.count
            block = TensorType(op.dtype, tuple(dims))
            known = known._replace(held=block) if known.held else block
        b = ReplicaBuilder(self._program, node, controls)
        copy = b.add(node.name, self._workspace.ops.with_attrs(op, attrs), ())
        copy.role, copy.outputs[0].type = node.role, known
        self._workspace.inference.declared[copy] = [known]
        self._note(node, copy.outputs, [copy])

    def _on_replicas(self, node: Node, controls: list[Node]) -> None:
        strategy, b = self._plan.strategies[node], ReplicaBuilder(self._program, node, controls)
        operands = list(map(self._resharded, node.inputs, strategy.takes))
        is_mirrored = isinstance(node.op, Assign) and strategy.takes[1] == REPLICATED
        if is_mirrored and self._plan.produced(node.inputs[1]) == HOST:
            initial = self._values[node.inputs[1]]
            dims = (node.inputs[0].type.held or node.inputs[0].type).static_dims
            if initial.type.shape is None and dims is not None:  # It is restored from a file.
                host = HostBuilder(self._program, node)
                initial = host.EnsureShape(initial, shape=ShapeAttr(dims))
            operands[1] = b.broadcast(initial)
        if strategy.build is None:
            copy = b.add(INSIDE + node.name, node.op, operands)
            self._note(node, copy.outputs, [copy])
        else:
            built = strategy.build(b, *operands)
            results = [built] if isinstance(built, Value) else built
            self._note(node, results, [results[0].node])

    def _note(self, node: Node, results: Sequence[Value], ends: list[Node]) -> None:
        self._values.update(zip(node.outputs, results, strict=True))
        self._ends[node] = ends

    def _publish(self, node: Node, holder: Node) -> None:
        """Give a kept node's whole results under its own name, once all replicas have them."""
        results = [self._resharded(value, HOST) for value in node.outputs]
        op = self._workspace.ops.identity(tuple(value.dtype for value in results))
        self._graph.remove(holder)
        b = HostBuilder(self._program, node, () if results else self._ends[node])
        b.add(node.name, op, results).role = node.role & ~Role.FED

    def _reshard(self, value: Value, wanted: Sharding) -> Value:
        produced, x = self._plan.produced(value), self._values[value]
        if produced == wanted:
            return x
        b, rank = ReplicaBuilder(self._program, value.node), value.type.rank or 0
        host = HostBuilder(self._program, value.node)
        match produced, wanted:
            case shardings.OnHost(), shardings.Replicated():
                return self._shared(b, value)
            case shardings.OnHost(), Sharded(axis):
                return self._scattered(host, value, axis)
            case Sharded(axis), shardings.OnHost():
                each = host.TPUReplicatedOutput(x, num_replicas=b.count).node.outputs
                return host.ConcatV2(each, host.indices(axis))
            case Partial() | ShardShape(), shardings.OnHost():
                return host.Identity(self._resharded(value, REPLICATED))
            case _, shardings.OnHost():
                return host.Identity(x)
            case Sharded(axis), shardings.Replicated():
                return b.all_gather(x, rank, axis)
            case Sharded(old), Sharded(new):
                return b.all_to_all(x, rank, old, new)
            case Partial(merge), shardings.Replicated():
                return b.all_reduce(x, merge)
            case Partial(merge), Sharded(axis):
                return b.reduce_scatter(x, rank, axis, merge)
            case ShardShape(axis), shardings.Replicated():
                return b.scaled(x, elements(value.type), axis)
            case _, Sharded(axis):
                return b.own_shard(self._resharded(value, REPLICATED), rank, axis)
            case _, ShardShape(axis):
                whole = self._resharded(value, REPLICATED)
                if (known := constant(whole)) is None:
                    return b.scaled(whole, elements(value.type), axis, "FloorDiv")
                sizes = known.array.copy()
                sizes[axis] //= b.count  # This keeps -1.
                return b.const(sizes, known.dtype)
        raise AssertionError(f"{value} cannot go from {produced} to {wanted}")

    def _constant(self, node: Node) -> Tensor | None:
        """Give the value of a Const that may be copied: it is not fed, and has no controls."""
        is_free = node not in self._fed and not node.controls
        return node.op.value if isinstance(node.op, Const) and is_free else None

    def _shared(self, b: ReplicaBuilder, value: Value) -> Value:
        x, tensor = self._values[value], self._constant(value.node)
        if tensor is None:
            return x
        # TensorFlow folds the Identity when it loads the graph, which leaves a copy on each device.
        return b.apply(value.node.op) if tensor.stored_bytes <= _MAX_COPIED_BYTES else b.Identity(x)

    def _scattered(self, host: HostBuilder, value: Value, axis: int) -> Value:
        node, x, count = value.node, self._values[value], self._plan.count
        if (tensor := self._constant(node)) is not None and tensor.is_readable:
            blocks = [host.const(Tensor.of(part)) for part in np.split(tensor.array, count, axis)]
        else:
            host.controls = self._checks(host, x, axis)
            if node in self._fed or x.type.shape is None:
                x = host.EnsureShape(x, shape=ShapeAttr(value.type.static_dims))
            attrs = {"num_split": count, replicas.BLOCKS: True}
            blocks = host.Split(host.indices(axis), x, **attrs).node.outputs
        return ReplicaBuilder(self._program, node).TPUReplicatedInput(blocks)

    def _checks(self, b: HostBuilder, x: Value, axis: int) -> list[Node]:
        """Build an assertion that refuses a size that does not divide, and an empty one."""
        if x.type.shape and isinstance(x.type.shape[axis], int):
            return []
        size = b.GatherV2(b.Shape(x), b.indices(axis), b.indices(0))
        is_even = b.Equal(b.FloorMod(size, b.indices(b.count)), b.indices(0))
        holds = b.LogicalAnd(is_even, b.Greater(size, b.indices(0)))
        text = f"Axis {axis} of {b.root.name} must divide among {b.count} replicas, but its size is"
        data = [b.const(Tensor.of(np.array(text.encode(), object), dtypes.STRING)), size]
        check = self._workspace.ops.get("Assert", {"T": tuple(value.dtype for value in data)})
        return [b.add(f"{b.root.name}/Assert", check, [holds, *data])]
