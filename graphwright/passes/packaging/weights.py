"""Moves a frozen model's large constants into its checkpoint, as variables that nothing writes.

TensorFlow copies a Const a dozen times while it loads and optimizes a graph, and a variable never.
What a Const buys is that oneDNN reorders it for its layer once, and not in every run.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from graphwright.config.options import Options
from graphwright.config.target import Target
from graphwright.formats import startup
from graphwright.formats.object_graph import VALUE_SUFFIX
from graphwright.formats.restoring import Source
from graphwright.formats.savers import SavedResource
from graphwright.ir import Graph, Module, Node, Op, ShapeAttr, Tensor, dtypes
from graphwright.ops import OpTable
from graphwright.ops.control_flow import Enter
from graphwright.ops.convolution import Convolution
from graphwright.ops.families import Layer, Summation
from graphwright.ops.fused import FusedProduct
from graphwright.ops.sources import Const, constant
from graphwright.ops.state import Variable
from graphwright.passes.packaging import lifting, onednn
from graphwright.protos.saved_model_pb2 import MetaGraphDef
from graphwright.rewrite import edits
from graphwright.support import limits


@dataclass
class Stored:
    """The variables that a new checkpoint restores, and their values by key."""

    taken_keys: set[str]
    variables: list[SavedResource] = field(default_factory=list)
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def add(self, variable: Node, tensor: Tensor) -> None:
        """Have a variable restored to this value, under a new key."""
        stem = variable.name
        while (key := stem + VALUE_SUFFIX) in self.taken_keys or key in self.tensors:
            stem += "_"
        self.tensors[key] = tensor
        self.variables.append(SavedResource(variable, (Source(key),), (tensor.dtype,)))

    def add_initial_values(self, graph: Graph, header: MetaGraphDef) -> None:
        """Restore the variables that the main op sets from constants, as Python's loader must."""
        for main in (graph.nodes[name] for name in startup.main_ops(header)):
            for setter in [node for node in main.controls if node.op.name == "AssignVariableOp"]:
                handle, value = setter.inputs
                is_alone = not setter.controls and len(setter.control_successors) == 1
                if (
                    is_alone
                    and (tensor := constant(value))
                    and isinstance(handle.node.op, Variable)
                ):
                    graph.swap_control(main, setter, ())
                    graph.remove(setter)
                    if not (value.users or value.node.control_successors):
                        graph.remove(value.node)
                    self.add(handle.node, tensor)
            if not main.controls:
                graph.remove(main)
                del header.collection_def[startup.MAIN_OP]


def store(module: Module, ops: OpTable, options: Options, stored: Stored) -> int:
    """Make variables of the weights for which the budget has no room, and return their size."""
    chosen = _chosen(module, options)
    onednn.state_constant_weights(module, ops, Target.of(options), chosen)
    lifting.lift(module, ops, chosen)
    graph, handles = module.main, dict[tuple[Tensor, str], Node]()
    for node in _movable(graph):
        if (tensor := node.op.attrs["value"]) not in chosen:
            continue
        if (place := (tensor, node.device)) not in handles:
            handles[place] = _add_variable(graph, ops, node, tensor)
            stored.add(handles[place], tensor)
        attrs = edits.inherited_attrs(node.op) | {"dtype": tensor.dtype}
        graph.set_op(node, ops.get("ReadVariableOp", attrs))
        graph.set_inputs(node, handles[place].outputs)
    return sum(tensor.stored_bytes for tensor in {tensor for tensor, _ in handles})


def _movable(graph: Graph) -> list[Node]:
    """List the large constants. A control input may put one in a frame, out of a handle's reach."""
    nodes = graph.nodes.values()
    has_frames = any(isinstance(node.op, Enter) for node in nodes)
    large = (node for node in nodes if type(node.op) is Const and _is_large(node.op.value))
    return [node for node in large if not (has_frames and node.controls)]


def _is_large(tensor: Tensor) -> bool:
    is_dense = tensor.stored is not None and len(tensor.stored) == tensor.size
    is_plain = is_dense and tensor.dtype is not dtypes.STRING
    return is_plain and tensor.stored_bytes >= limits.SMALLEST_STORED_BYTES


def _chosen(module: Module, options: Options) -> set[Tensor]:
    """Spend the budget on the weights that gain by it: filters first, and the smallest first.

    Those in bfloat16 are outside it, as no layer can state that they are constant.
    """
    holders: dict[Tensor, list[Node]] = defaultdict(list)
    for node in (node for graph in module.graphs() for node in _movable(graph)):
        holders[node.op.attrs["value"]].append(node)
    costs = {tensor: tensor.stored_bytes * len(nodes) for tensor, nodes in holders.items()}
    room = min(options.constant_budget, limits.MAX_MESSAGE_BYTES // 2)
    if sum(costs.values()) <= room:
        return set()
    target = Target.of(options)
    readers = {t: [x for n in nodes for x in _gaining(n, target)] for t, nodes in holders.items()}

    def rank(tensor: Tensor) -> tuple[bool, int]:
        return not any(isinstance(op, Convolution) for op in readers[tensor]), costs[tensor]

    ranked = sorted((tensor for tensor in holders if readers[tensor]), key=rank)
    kept, in_message = [], limits.MAX_MESSAGE_BYTES // 2
    for tensor in ranked:
        spent = 0 if tensor.dtype is dtypes.BFLOAT16 else costs[tensor]
        if spent <= room and costs[tensor] <= in_message:
            room, in_message = room - spent, in_message - costs[tensor]
            kept.append(tensor)
    return holders.keys() - kept


def _gaining(node: Node, target: Target) -> Iterator[Op]:
    """Yield the layers whose kernel keeps these weights reordered only if they are a constant."""
    weights = node.outputs[0]
    for user in () if target.is_accelerator else weights.users:
        op = user.op.product if isinstance(user.op, FusedProduct) else user.op
        if not isinstance(op, Layer) or user.inputs[1] is not weights:
            continue
        # A plain product never keeps them, but TensorFlow fuses one with its bias.
        is_fused = op is not user.op or any(isinstance(x.op, Summation) for x in user.readers())
        if (is_fused or isinstance(op, Convolution)) and not onednn.takes_statement(user, target):
            yield op


def _add_variable(graph: Graph, ops: OpTable, node: Node, tensor: Tensor) -> Node:
    name = graph.unique_name(f"{node.name}/stored")
    attrs = {"dtype": tensor.dtype, "shape": ShapeAttr(tensor.shape), "shared_name": name}
    return graph.add(name, ops.get("VarHandleOp", attrs), device=node.device)
