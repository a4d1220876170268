"""Follows the restore op, to find the checkpoint tensors that each variable and table gets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from graphwright.formats import replicas
from graphwright.ir import DType, Effect, Graph, Module, Node, Op, ShapeAttr, Tensor, Value, dtypes
from graphwright.ir.graph import topological_order
from graphwright.ops import OpTable
from graphwright.ops.collectives import Broadcast
from graphwright.ops.control_flow import Call
from graphwright.ops.families import Forwarding, Measurement
from graphwright.ops.resource_keys import is_anonymous, shared_name
from graphwright.ops.runtime import Restore, TableUpdate
from graphwright.ops.sources import Const
from graphwright.ops.state import Assign, ReadVariableOp, Variable, makes_resource
from graphwright.support import limits


class Source(NamedTuple):
    """A tensor in a checkpoint, or a slice of one."""

    key: str
    slice: str = ""
    """The whole shape, and the part that is meant, as in "10 4 0,5:-". Empty for all of it."""


@dataclass
class Restored:
    """What a saver restores, by node name in the main graph."""

    variables: dict[str, Source] = field(default_factory=dict)
    tables: dict[str, tuple[Source, Source]] = field(default_factory=dict)
    """The keys and the values of each mutable lookup table."""
    others: set[str] = field(default_factory=set)
    """What is restored in a way that we cannot follow."""


_Known: TypeAlias = Node | Source | Tensor | None
"""A value is a resource of the main graph, a restored tensor, a constant, or something else."""


def trace(module: Module, restore: Node) -> Restored:
    """Follow a restore op through the graph and its functions."""
    restored = Restored()
    _follow(module, module.main, [restore], {}, restored, 0)
    return restored


def setter(resource: Node, types: Sequence[DType], ops: OpTable) -> Op:
    """Make the op that gives a variable its value, or a table its keys and values."""
    is_handle = resource.op.output_dtypes == (dtypes.RESOURCE,)
    if not isinstance(resource.op, Variable):
        return ops.get("LookupTableImport" + "V2" * is_handle, {"Tin": types[0], "Tout": types[1]})
    name, type_attr = ("AssignVariableOp", "dtype") if is_handle else ("Assign", "T")
    return ops.get(name, {type_attr: types[0]})


def set_to(graph: Graph, resource: Node, contents: Sequence[Tensor], ops: OpTable) -> Node:
    """Add a node that gives a resource these contents, from constants."""
    held = [graph.add(f"{resource.name}/saved", ops.constant(x)).outputs[0] for x in contents]
    if len(contents) > 1 and len(contents[0].shape) != 1:
        # A dense table needs its keys as a matrix, which TensorFlow refuses if it can see that.
        attrs = {"dtype": held[0].dtype, "shape": ShapeAttr(None)}
        shapeless = ops.get("PlaceholderWithDefault", attrs)
        held[0] = graph.add(f"{resource.name}/keys", shapeless, held[:1]).outputs[0]
    # Its control inputs may need a feed, so an initializer takes a handle of its own.
    if resource.controls and not is_anonymous(resource.op):
        named = {**resource.op.attrs, "shared_name": shared_name(resource)}
        alias = ops.with_attrs(resource.op, named)
        resource = graph.add(f"{resource.name}/handle", alias, resource.inputs, (), resource.device)
    op = setter(resource, [x.dtype for x in contents], ops)
    inputs = [resource.outputs[0], *held]
    return graph.add(f"{resource.name}/restore", op, inputs, device=resource.device)


def _follow(
    module: Module,
    graph: Graph,
    roots: Sequence[Node],
    known: dict[Value, _Known],
    restored: Restored,
    depth: int,
) -> None:
    for node in topological_order(roots):
        op, inputs = node.op, [known.get(value) for value in node.inputs]
        outputs: Sequence[_Known] = ()
        if isinstance(op, Const):
            outputs = [op.value]
        elif _forwards(op):
            outputs = inputs
        elif op.name == "Split" and replicas.BLOCKS in op.attrs:
            outputs = inputs[1:]
        elif graph is module.main and _is_resource(node):
            outputs = [node]
        elif isinstance(op, Call) and depth < limits.MAX_CALL_DEPTH:
            outputs = _follow_call(module, op, inputs, restored, depth + 1)
        elif isinstance(op, Restore):
            outputs = _sources(inputs[1:])
        else:
            _note_assignment(op, inputs, restored)
        known.update(zip(node.outputs, outputs, strict=False))


def _forwards(op: Op) -> bool:
    if isinstance(op, Broadcast):
        return op.sends
    return isinstance(op, Forwarding) and op.effect is not Effect.FLOW


def _is_resource(node: Node) -> bool:
    return makes_resource(node.op) or (node.op.signature is None and not node.inputs)


def _follow_call(
    module: Module, call: Call, inputs: list[_Known], restored: Restored, depth: int
) -> list[_Known]:
    callee = module.functions.get(call.callee.name)
    if callee is None or callee.body is None:
        _note_assignment(call, inputs, restored)
        return []
    known = {node.outputs[0]: item for node, item in zip(callee.arguments, inputs, strict=False)}
    _follow(module, callee.body, list(callee.body.nodes.values()), known, restored, depth)
    return [known.get(result.inputs[0]) for result in callee.results]


def _sources(operands: list[_Known]) -> list[_Known]:
    """Decode a restore op's names and, if it has them, its slices."""
    columns = []
    for operand in operands:
        if not isinstance(operand, Tensor) or operand.dtype is not dtypes.STRING:
            return []
        columns.append([text.decode(errors="surrogateescape") for text in operand.array.flat])
    return [Source(*row[:2]) for row in zip(*columns, strict=False)]


def _note_assignment(op: Op, inputs: list[_Known], restored: Restored) -> None:
    match op, inputs:
        case Assign(), [Node() as target, Source() as source]:
            restored.variables[target.name] = source
        case TableUpdate(clears=True), [Node() as table, Source() as keys, Source() as values]:
            restored.tables[table.name] = keys, values
        case ReadVariableOp() | Measurement(), _:
            pass
        case _:
            restored.others.update(item.name for item in inputs if type(item) is Node)
