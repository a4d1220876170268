"""Copies the program of one replica onto each CPU or GPU."""

from __future__ import annotations

from graphwright.formats import replicas
from graphwright.ir import Graph, Node, Op, Role, Tensor, Value, dtypes, shapes
from graphwright.ir.graph import is_back_edge
from graphwright.ops.random import Sample
from graphwright.ops.resource_keys import is_anonymous, shared_name
from graphwright.ops.sources import Const
from graphwright.ops.state import Variable
from graphwright.passes.sharding.partition import INSIDE
from graphwright.passes.sharding.replica import ReplicaProgram
from graphwright.rewrite import Context, edits
from graphwright.rewrite.builder import index_tensor


def unroll(program: ReplicaProgram) -> Graph:
    """Build the graph that has a copy of the program on each device."""
    return _Unroller(program).run()


def variable_copy(context: Context, node: Node, number: int) -> tuple[str, Op]:
    """Name a replica's copy of a variable and give its op. The first is the original."""
    if not number:
        return node.name, node.op
    attrs = {**node.op.attrs}
    if not is_anonymous(node.op):
        attrs["shared_name"] = f"replica_{number}/{shared_name(node)}"
    if shard := attrs.get(replicas.SHARD):
        attrs[replicas.SHARD] = shard[0], number, shard[2]
    return f"replica_{number}/{node.name}", context.workspace.ops.get(node.op.name, attrs)


class _Unroller:
    def __init__(self, program: ReplicaProgram) -> None:
        self._program, self._count = program, program.count
        self._context = Context(program.context.workspace, Graph())
        self._ops = self._context.workspace.ops
        kind = program.context.target.likely_device.upper()
        self._devices = [f"/device:{kind}:{i}" for i in range(program.count)]
        self._copies: dict[Node, list[Node]] = {}
        self._values: dict[Value, list[Value]] = {}
        """One for each replica, even of a value on the host."""

    def run(self) -> Graph:
        source, graph = self._program.context.graph, self._context.graph
        for node in source.ordered():
            self._context.check_time()
            if node.op.name == "TPUReplicatedInput":
                self._enter(node)
            elif node.op.name == "TPUReplicatedOutput":
                each = zip(node.outputs, self._values[node.inputs[0]], strict=True)
                self._values.update((old, [new] * self._count) for old, new in each)
            elif node in self._program.inside:
                self._note(node, [self._copy(node, i) for i in range(self._count)])
            else:
                self._note(node, [self._once(node)])
        for node in source.ordered():
            if any(is_back_edge(value.node, node) for value in node.inputs):
                graph.set_inputs(self._copies[node][0], [self._values[x][0] for x in node.inputs])
        return graph

    def _free(self, name: str) -> str:
        """Avoid the names that must stay, although their nodes may not be copied yet."""
        nodes = self._program.context.graph.nodes
        while name in nodes and nodes[name].role & Role.KEPT:
            name += "_"
        return name

    def _note(self, node: Node, copies: list[Node]) -> None:
        self._copies[node], declared = copies, self._context.workspace.inference.declared
        if node in declared:
            declared.update(dict.fromkeys(copies, declared[node]))
        for value in node.outputs:
            each = [copy.outputs[value.index] for copy in copies]
            for new in each:
                new.type = value.type
            self._values[value] = each * (self._count // len(copies))

    def _enter(self, node: Node) -> None:
        blocks = self._values[node.outputs[0]] = [self._values[x][0] for x in node.inputs]
        for block, device in zip(blocks, self._devices, strict=True):
            if isinstance(block.node.op, Const):
                self._context.graph.set_device(block.node, device)

    def _once(self, node: Node) -> Node:
        operands = [self._values[x][0] for x in node.inputs if x in self._values]
        controls = [copy for control in node.controls for copy in self._copies[control]]
        for value in node.inputs:
            if value.node in self._program.inside:  # The first replica may need the others to run.
                controls += self._copies[value.node][1:]
        name = node.name if node.role & Role.KEPT else self._free(node.name)
        return self._context.graph.add_clone(node, name, operands, controls)

    def _copy(self, node: Node, number: int) -> Node:
        op, name = node.op, self._free(f"replica_{number}/{node.name.removeprefix(INSIDE)}")
        operands = [self._values[value][number] for value in node.inputs]
        controls = [self._copies[c][number % len(self._copies[c])] for c in node.controls]
        device = self._devices[number]
        if isinstance(op, Variable):
            name, op = variable_copy(self._context, node, number)
        elif isinstance(op, Sample) and (op.seed or op.seed2):
            seed = (op.seed2 + number * 0x9E3779B1) % 2**62 if number else op.seed2
            op = self._ops.get(op.name, {**op.attrs, "seed2": seed})
        elif op.name == "XlaReplicaId":
            op = self._ops.constant(Tensor.of(number, dtypes.INT32))
        elif op.name == "CollectiveBcastSendV2" and number:
            sizes = index_tensor(shapes.all_ints(node.inputs[0].type.shape) or (), node)
            constant = self._ops.constant(sizes)
            shape = edits.add(self._context, f"{name}/shape", constant, device=device)
            op = self._ops.get("CollectiveBcastRecvV2", op.attrs)
            operands = [*operands[1:], *shape.outputs]
        copy = self._context.graph.add(name, op, operands, controls, device)
        copy.role = node.role
        return copy
