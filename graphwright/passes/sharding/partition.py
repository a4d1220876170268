"""Writes the program of one replica: each node by its strategy, with collectives to reshard."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

from graphwright.analysis.inference import assume
from graphwright.analysis.reachability import ancestors
from graphwright.formats import replicas
from graphwright.ir import Extras, Function, Graph, Node, Role, ShapeAttr, TensorType, Value
from graphwright.ir.graph import is_back_edge
from graphwright.ops.control_flow import While
from graphwright.ops.sources import FunctionArgument, FunctionBoundary
from graphwright.ops.state import Assign, Variable
from graphwright.passes.functions import copying
from graphwright.passes.sharding.batches import Axis
from graphwright.passes.sharding.containers import is_container
from graphwright.passes.sharding.empty_blocks import EmptyBlocks
from graphwright.passes.sharding.nest import with_bodies
from graphwright.passes.sharding.plan import ShardingPlan
from graphwright.passes.sharding.replica import Extent, HostBuilder, ReplicaBuilder, ReplicaProgram
from graphwright.passes.sharding.resharding import Resharder
from graphwright.passes.sharding.shardings import (
    HOST,
    REPLICATED,
    OnHost,
    ReserveSpace,
    Sharded,
    Sharding,
)
from graphwright.rewrite import Context, edits

INSIDE = "replica/"
"""The prefix of a replica's copy of a node. The name itself is for the host's result."""
_STANDING = Variable | FunctionArgument
"""The first replica's copy of these keeps the name."""


def partition(plan: ShardingPlan, fed: Collection[Node]) -> ReplicaProgram:
    """Write the program that each replica runs under this plan."""
    original = plan.nest.context
    context = Context(original.workspace, Graph())
    program = ReplicaProgram(context, plan.batches)
    writer = _Writer(original, program, plan, fed)
    program.measure = writer.resharder.measure
    writer.write_outermost()
    return program


def _local_type(value: Value, sharding: Sharding, count: int = 0) -> TensorType:
    """Give the sizes that all blocks of a value share. `count` says that the blocks are equal."""
    known = value.type.held if value.is_handle and value.type.held else value.type
    dims = known.static_dims
    if dims and isinstance(sharding, Sharded) and not is_container(value):
        size = dims[sharding.axis]
        own = size // count if size and count else None
        dims = (*dims[: sharding.axis], own, *dims[sharding.axis + 1 :])
    local = TensorType(known.dtype, dims)
    return local if known is value.type else value.type._replace(held=local)


class _Writer:
    def __init__(
        self, original: Context, program: ReplicaProgram, plan: ShardingPlan, fed: Collection[Node]
    ) -> None:
        self._original, self._program, self._plan = original, program, plan
        self._graph, self._workspace = program.context.graph, program.context.workspace
        self.resharder = Resharder(program, plan, fed)
        self._values, self._resharded = self.resharder.values, self.resharder.get
        self._ends: dict[Node, list[Node]] = {}
        self._empty_blocks = EmptyBlocks()

    def write_outermost(self) -> None:
        order = self._original.graph.ordered()
        # A name that must stay is taken at once, so that no new node gets it.
        placeholder = self._workspace.ops.get("NoOp", {})
        held = {n: self._graph.add(n.name, placeholder) for n in order if n.role & Role.KEPT}
        for node in order:
            keeps_name = node in self._plan.hosted or isinstance(node.op, _STANDING)
            if keeps_name and node in held:
                self._graph.remove(held.pop(node))
            self._write(node)
            if node in held:
                self._publish(node, held[node])
        for node in order:
            if any(is_back_edge(value.node, node) for value in node.inputs):
                operands = [self._resharded(value, HOST) for value in node.inputs]
                self._graph.set_inputs(self._ends[node][0], operands)

    def write_body(self, original: Function, body: Function) -> None:
        """Write a body whose arguments are there."""
        for old, new in zip(original.arguments, body.arguments, strict=False):
            self._note(old, new.outputs, [new])
        for node in original.graph.ordered():
            if not isinstance(node.op, FunctionBoundary):
                self._write(node)
        for index, node in enumerate(original.results):
            (wanted,) = self._plan.strategies[node].takes
            value = self._resharded(node.inputs[0], wanted)
            copying.add_result(self._workspace, body, f"output_{index}", value)
            if wanted != HOST:
                self._program.inside.add(body.results[-1])
        body.control_results = [end for n in original.control_results for end in self._ends[n]]
        for node in body.control_results:
            node.role |= Role.KEPT

    def _write(self, node: Node) -> None:
        self._program.context.check_time()
        if "_class" in node.op.attrs:
            edits.set_attrs(self._original, node, _class=None)
        controls = [end for control in node.controls for end in self._ends[control]]
        if node in self._plan.hosted:
            self._on_host(node, controls)
        elif isinstance(node.op, _STANDING):
            self._variable(node, controls)
        elif bodies := self._plan.nest.bodies(node):
            self._through(node, bodies, controls)
        else:
            self._on_replicas(node, controls)

    def _on_host(self, node: Node, controls: list[Node]) -> None:
        ready = [value for value in node.inputs if value in self._values]
        operands = [self._resharded(value, HOST) for value in ready]
        copy = self._graph.add_clone(node, node.name, operands, controls)
        copy.taints = node.taints
        for old, new in zip(node.outputs, copy.outputs, strict=True):
            new.type = old.type._replace(held=None) if is_container(old) else old.type
        declared = self._workspace.inference.declared
        if node in declared:
            declared[copy] = declared[node]
        self._note(node, copy.outputs, [copy])

    def _variable(self, node: Node, controls: list[Node]) -> None:
        """Write a replica's copy of a variable, or the argument that stands for it."""
        op, sharding = node.op, self._plan.produced(node.outputs[0])
        known = node.outputs[0].type
        if isinstance(sharding, Sharded):
            known = self._type_of(node.outputs[0])
        if isinstance(op, Variable):
            attrs = {**op.attrs, replicas.ORIGINAL: node.name}
            if isinstance(sharding, Sharded):
                attrs["shape"] = ShapeAttr((known.held or known).static_dims)
                attrs[replicas.SHARD] = sharding.axis, 0, self._program.count
            op = self._workspace.ops.with_attrs(op, attrs)
        copy = ReplicaBuilder(self._program, node, controls).add(node.name, op, ())
        copy.role, copy.outputs[0].type = node.role, known
        self._workspace.inference.declared[copy] = [known]
        self._note(node, copy.outputs, [copy])

    def _on_replicas(self, node: Node, controls: list[Node]) -> None:
        strategy, b = self._plan.strategies[node], ReplicaBuilder(self._program, node, controls)
        operands = list(map(self._resharded, node.inputs, strategy.takes))
        is_mirrored = isinstance(node.op, Assign) and strategy.takes[1] == REPLICATED
        is_outermost = self._program.caller is None
        if is_mirrored and is_outermost and self._plan.produced(node.inputs[1]) == HOST:
            initial = self._values[node.inputs[1]]
            dims = (node.inputs[0].type.held or node.inputs[0].type).static_dims
            if initial.type.shape is None and dims is not None:  # It is restored from a file.
                host = HostBuilder(self._program, node)
                initial = host.EnsureShape(initial, shape=ShapeAttr(dims))
            operands[1] = b.broadcast(initial)
        if strategy.build is None:
            results, copy = self._empty_blocks.copy(b, INSIDE + node.name, strategy, operands)
            self._note(node, results, [copy])
        else:
            built = strategy.build(b, *operands)
            results = [built] if isinstance(built, Value) else list(built)
            self._note(node, results, [results[0].node if results else b.created[-1]])

    def _through(self, node: Node, originals: list[Function], controls: list[Node]) -> None:
        """Write a loop or a conditional. The sizes that its bodies need become more operands."""
        workspace, program, is_loop = self._workspace, self._program, isinstance(node.op, While)
        operands = list(map(self._resharded, node.inputs, self._plan.strategies[node].takes))
        bodies = [copying.start(workspace, original.name) for original in originals]
        for original, body in zip(originals, bodies, strict=True):
            for old in original.arguments:
                self._add_argument(body, self._type_of(old.outputs[0]), old)

        @functools.cache
        def captured(batch: Axis | int, extent: Extent) -> int:
            operands.append(program.measure(batch, extent))
            for body in bodies:
                self._add_argument(body, TensorType(operands[-1].dtype, ()))
            return len(bodies[0].arguments) - 1

        def measure(body: Function, batch: Axis | int, extent: Extent) -> Value:
            return body.arguments[captured(batch, extent)].outputs[0]

        for original, body in zip(originals, bodies, strict=True):
            inner = program.for_body(body, node)
            inner.measure = functools.partial(measure, body)
            context = self._plan.nest.context_of(original)
            _Writer(context, inner, self._plan, ()).write_body(original, body)
        types = list(map(self._type_of, node.outputs))
        for argument in bodies[-1].arguments[len(types) :] if is_loop else ():
            copying.add_result(workspace, bodies[-1], f"{argument.name}_out", argument.outputs[0])
            program.inside.add(bodies[-1].results[-1])
            types.append(argument.outputs[0].type)
        for body in bodies:
            remove_unneeded(body.graph)
            copying.register(workspace, body)
        op = with_bodies(workspace, node.op, bodies, types)
        copy = ReplicaBuilder(program, node, controls).add(INSIDE + node.name, op, operands)
        self._note(node, copy.outputs[: len(node.outputs)], [copy])

    def _add_argument(self, body: Function, known: TensorType, like: Node | None = None) -> None:
        value = copying.add_argument(self._workspace, body, "input", known.dtype)
        self._workspace.inference.declared[value.node] = [known]
        assume(value, known)
        if like not in self._plan.hosted:
            self._program.inside.add(value.node)

    def _type_of(self, value: Value) -> TensorType:
        sharding, batches = self._plan.produced(value), self._plan.batches
        is_even = isinstance(sharding, Sharded) and (
            batches.of(Axis(value, sharding.axis).dim) == batches.count
        )
        return _local_type(value, sharding, batches.count * is_even)

    def _note(self, node: Node, results: Sequence[Value], ends: list[Node]) -> None:
        self._ends[node] = ends
        for old, new in zip(node.outputs, results, strict=True):
            self._values[old] = new
            if not isinstance(self._plan.produced(old), OnHost | ReserveSpace):
                assume(new, self._type_of(old))

    def _publish(self, node: Node, holder: Node) -> None:
        """Give a kept node's whole results under its own name, once all replicas have them."""
        results = [self._resharded(value, HOST) for value in node.outputs]
        op = self._workspace.ops.identity(tuple(value.dtype for value in results))
        self._graph.remove(holder)
        b = HostBuilder(self._program, node, () if results else self._ends[node])
        published = b.add(node.name, op, results)
        published.role = node.role & ~Role.FED
        if self._original.function and node.extras:  # Python reads a result's shape from its hint.
            self._graph.set_extras(published, Extras(node.extras.hint))


def remove_unneeded(graph: Graph) -> None:
    """Remove the nodes that no kept node needs."""
    nodes = graph.nodes.values()
    roots = (n for n in nodes if n.role & Role.KEPT or n.op.name == "TPUCompilationResult")
    needed = ancestors(roots)
    for node in [node for node in nodes if node not in needed]:
        graph.remove(node)
