"""Copies the program of one replica onto each CPU or GPU.

Each replica has a loop or a conditional of its own, unless they exchange values inside it. Then
they share one, whose body holds the nodes of all, and so there is just one predicate.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence

from graphwright.formats import replicas
from graphwright.ir import (
    Function,
    Graph,
    Node,
    Op,
    Role,
    Tensor,
    TensorType,
    Value,
    dtypes,
    shapes,
)
from graphwright.ir.graph import is_back_edge
from graphwright.ops.collectives import Communication
from graphwright.ops.control_flow import Conditional, While
from graphwright.ops.random import Sample
from graphwright.ops.resource_keys import is_anonymous, shared_name
from graphwright.ops.sources import Const, FunctionArgument, FunctionBoundary
from graphwright.ops.state import Variable
from graphwright.passes.functions import copying
from graphwright.passes.sharding import ordering
from graphwright.passes.sharding.nest import with_bodies
from graphwright.passes.sharding.partition import INSIDE
from graphwright.passes.sharding.replica import ReplicaProgram
from graphwright.rewrite import Context, Workspace, edits
from graphwright.rewrite.builder import index_tensor

_ACROSS_DEVICES = {"_lower_using_switch_merge": True}
"""Only as Switch/Merge control flow can TensorFlow spread a body over devices."""


def unroll(program: ReplicaProgram) -> Graph:
    """Build the graph that has a copy of the program on each device."""
    graph, source = Graph(), program.context.graph
    _Unroller(program, source, graph, range(program.count)).copy(source.ordered())
    return graph


def copy_name(node: Node, number: int) -> str:
    """Name a replica's copy of a variable, or of an argument that is one."""
    separator = "_" if isinstance(node.op, FunctionArgument) else "/"
    return f"replica_{number}{separator}{node.name}" if number else node.name


def variable_copy(context: Context, node: Node, number: int) -> tuple[str, Op]:
    """Name a replica's copy of a variable and give its op. The first is the original."""
    if not number or isinstance(node.op, FunctionArgument):
        return copy_name(node, number), node.op
    attrs = {**node.op.attrs}
    if not is_anonymous(node.op):
        attrs["shared_name"] = f"replica_{number}/{shared_name(node)}"
    if shard := attrs.get(replicas.SHARD):
        attrs[replicas.SHARD] = shard[0], number, shard[2]
    return copy_name(node, number), context.workspace.ops.get(node.op.name, attrs)


def device_of(workspace: Workspace, number: int) -> str:
    """Name a replica's device."""
    return f"/device:{workspace.target.likely_device.upper()}:{number}"


def _apart(known: TensorType) -> TensorType:
    """Drop the symbols, as another replica's sizes need not be the first's."""
    return TensorType(known.dtype, known.static_dims, known.ints, known.held)


class _Unroller:
    def __init__(
        self, program: ReplicaProgram, source: Graph, graph: Graph, numbers: Sequence[int]
    ) -> None:
        self._program, self._source, self._numbers = program, source, numbers
        self._workspace = program.context.workspace
        self._context, self._ops = Context(self._workspace, graph), self._workspace.ops
        self._copies: dict[Node, list[Node]] = {}
        self._values: dict[Value, list[Value]] = {}
        """One for each of `numbers`, even of a value on the host."""

    def copy(self, order: Sequence[Node]) -> None:
        for node in order:
            self._context.check_time()
            if node.op.name == "TPUReplicatedInput":
                self._enter(node)
            elif node.op.name == "TPUReplicatedOutput":
                each = zip(node.outputs, self._values[node.inputs[0]], strict=True)
                self._values.update((old, [new] * len(self._numbers)) for old, new in each)
            elif node not in self._program.inside:
                self._note(node, [self._once(node)])
            elif self._is_shared(node):
                self._shared(node)
            else:
                self._note(node, [self._copy(node, i) for i in range(len(self._numbers))])
        for node in order:
            if any(is_back_edge(value.node, node) for value in node.inputs):
                operands = [self._values[x][0] for x in node.inputs]
                self._context.graph.set_inputs(self._copies[node][0], operands)

    def _free(self, name: str) -> str:
        """Avoid the names that must stay, although their nodes may not be copied yet."""
        nodes = self._source.nodes
        while name in nodes and nodes[name].role & Role.KEPT:
            name += "_"
        return name

    def _note(self, node: Node, copies: list[Node]) -> None:
        self._copies[node], declared = copies, self._workspace.inference.declared
        if node in declared:
            declared.update(dict.fromkeys(copies, declared[node]))
        for value in node.outputs:
            self._bind(value, [copy.outputs[value.index] for copy in copies])

    def _bind(self, value: Value, each: list[Value]) -> None:
        for i, new in enumerate(each):
            new.type = _apart(value.type) if i else value.type
        self._values[value] = each * (len(self._numbers) // len(each))

    def _enter(self, node: Node) -> None:
        blocks = self._values[node.outputs[0]] = [self._values[x][0] for x in node.inputs]
        self._copies[node] = [block.node for block in blocks]
        for number, block in enumerate(blocks):
            if isinstance(block.node.op, Const):
                self._context.graph.set_device(block.node, device_of(self._workspace, number))

    def _once(self, node: Node) -> Node:
        operands = [self._values[x][0] for x in node.inputs if x in self._values]
        name = node.name if node.role & Role.KEPT else self._free(node.name)
        return self._context.graph.add_clone(node, name, operands, self._awaited(node, node.inputs))

    def _awaited(self, node: Node, firsts: Sequence[Value]) -> list[Node]:
        """List the controls of a node that stands once, and reads these from the first replica."""
        controls = [copy for control in node.controls for copy in self._copies[control]]
        for value in firsts:
            if value.node in self._program.inside:  # The first replica may need the others to run.
                controls += self._copies[value.node][1:]
        return controls

    def _copy(self, node: Node, position: int) -> Node:
        number = self._numbers[position]
        op, name = node.op, self._free(f"replica_{number}/{node.name.removeprefix(INSIDE)}")
        operands = [self._values[value][position] for value in node.inputs]
        controls = [self._copies[c][position % len(self._copies[c])] for c in node.controls]
        device = device_of(self._workspace, number)
        if isinstance(op, Variable | FunctionArgument):
            name, op = variable_copy(self._context, node, number)
        elif bodies := self._bodies(node):
            copies = [self._function(body, [number]) for body in bodies]
            op = with_bodies(self._workspace, op, copies, [x.type for x in node.outputs])
            operands = [self._on_device(value, number) for value in operands]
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

    def _on_device(self, value: Value, number: int) -> Value:
        """TensorFlow keeps a loop's variable where it came from, and sends it in each iteration."""
        device = device_of(self._workspace, number)
        if value.is_handle or (value.node.device == device and not value.node.op.blocks):
            return value
        op, name = self._ops.identity((value.dtype,)), f"replica_{number}/{value.node.name}/local"
        local = self._context.graph.add(self._free(name), op, [value], device=device)
        local.role, local.outputs[0].type = Role.PINNED, value.type
        return local.outputs[0]

    def _bodies(self, node: Node) -> list[Function]:
        """List a node's functions, if they are programs of one replica."""
        if not isinstance(node.op, While | Conditional):
            return []
        found = [self._workspace.module.functions.get(name) for name in node.op.functions]
        inside = self._program.inside
        if not any(f and f.body and not inside.isdisjoint(f.body.nodes.values()) for f in found):
            return []
        return [self._workspace.module.functions[callee.name] for callee in node.op.callees]

    def _is_shared(self, holder: Node) -> bool:
        inner = (node for body in self._bodies(holder) for node in body.graph.nodes.values())
        return any(
            node not in self._program.inside
            or isinstance(node.op, Communication)
            or self._is_shared(node)
            for node in inner
        )

    def _shared(self, node: Node) -> None:
        bodies, is_loop = self._bodies(node), isinstance(node.op, While)
        selector = [] if is_loop else node.inputs[:1]
        operands, arguments = [self._values[value][0] for value in selector], bodies[0].arguments
        for index, position in self._layout(arguments):
            x = self._values[node.inputs[len(selector) + index]][position]
            is_inside = arguments[index] in self._program.inside
            operands.append(self._on_device(x, self._numbers[position]) if is_inside else x)
        originals = [node.outputs[index] for index, _ in self._layout(bodies[-1].results)]
        types = [value.type for value in originals]
        copies = [self._function(f, self._numbers, is_loop and f is bodies[0]) for f in bodies]
        # Collectives must start in one order, so iterations may not overlap.
        attrs = _ACROSS_DEVICES | ({"parallel_iterations": 1} if is_loop else {})
        op = with_bodies(self._workspace, node.op, copies, types, **attrs)
        name = self._free(f"replicas/{node.name.removeprefix(INSIDE)}")
        copy = self._context.graph.add(name, op, operands, self._awaited(node, selector))
        self._copies[node], outputs = [copy], defaultdict(list)
        for old, new in zip(originals, copy.outputs, strict=True):
            outputs[old].append(new)
        for value, each in outputs.items():
            self._bind(value, each)

    def _layout(self, boundary: Sequence[Node]) -> list[tuple[int, int]]:
        """List the index and the replica's position for each copy of these arguments or results.

        The first replica's come first, as Python's gradient of a While takes two of them by place.
        """
        pairs = itertools.product(range(len(self._numbers)), enumerate(boundary))
        return [(i, at) for at, (i, node) in pairs if not at or node in self._program.inside]

    def _function(self, body: Function, numbers: Sequence[int], tests: bool = False) -> Function:
        """Copy a body for these replicas. If it `tests` a loop's end, the first one answers."""
        workspace = self._workspace
        copy = copying.start(workspace, body.name)
        inner = _Unroller(self._program, body.graph, copy.graph, numbers)
        arguments = defaultdict(list)
        for node in (body.arguments[index] for index, _ in inner._layout(body.arguments)):
            added = copying.add_argument(workspace, copy, "input", node.outputs[0].dtype)
            arguments[node].append(added.node)
        for node, copies in arguments.items():
            inner._note(node, copies)
        inner.copy([n for n in body.graph.ordered() if not isinstance(n.op, FunctionBoundary)])
        results = [
            inner._values[body.results[i].inputs[0]][at] for i, at in inner._layout(body.results)
        ]
        if tests:
            controls = inner._awaited(body.results[0], body.results[0].inputs)
            op = self._ops.identity((results[0].dtype,))
            results = copy.graph.add("predicate", op, results[:1], controls).outputs
        for index, value in enumerate(results):
            copying.add_result(workspace, copy, f"output_{index}", value)
        copy.control_results = [x for node in body.control_results for x in inner._copies[node]]
        if len(numbers) > 1:
            ordering.chain(inner._context)
        copying.register(workspace, copy)
        return copy
