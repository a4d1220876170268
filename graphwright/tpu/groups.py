"""Sums over groups of replicas. An empty group stands for all, until their number is known."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from graphwright.config.option_forms import names
from graphwright.ir import Effect, Node, Tensor, Value, dtypes
from graphwright.ops import training
from graphwright.ops.collectives import CrossReplica, CrossReplicaSum, Permute
from graphwright.ops.registry import disallowed_type
from graphwright.ops.state import OptimizerUpdate, SparseOptimizerUpdate, VariableScatter
from graphwright.protos.graph_pb2 import GraphDef
from graphwright.rewrite import Builder, constant
from graphwright.support.errors import InputError, check_choice
from graphwright.tpu import options
from graphwright.tpu.editing import GraphEditor, checked_name

Groups = Sequence[Sequence[int]] | None
_IS_MEAN = {"mean": True, "sum": False, "weighted_mean": True, "weighted_sum": False}
"""The last two are the values of `tf.compat.v1.losses.Reduction`."""


def cross_replica_sum(
    graph: Any,
    x: Iterable[str] | None = None,
    group_assignment: Groups = None,
    name: str | None = None,
    *,
    tensors: Iterable[str] | None = None,
) -> GraphDef:
    """Replace each tensor by its sum over the replicas of a group: by default, over all."""
    editor, listed = GraphEditor(graph), names(options.either(x=x, tensors=tensors), "the tensors")
    for value in dict.fromkeys(editor.value(each, "sum") for each in listed):
        node = value.node
        if node.op.effect is Effect.SOURCE or not node.op.signature:
            raise InputError(
                f"cannot sum {node.name!r} in its place: sum an Identity of it instead"
            )
        b = editor.builder(node.name)
        editor.insert_after(value, functools.partial(_summed, b, groups=group_assignment))
        if checked_name(name) and name:
            editor.graph.rename(b.created[-1], editor.graph.unique_name(name))
    return editor.finished()


def cross_shard_optimizer(
    graph: Any,
    reduction: str = "mean",
    group_assignment: Groups = None,
    *,
    opt: Iterable[str] | None = None,
    name: str | None = "CrossShardOptimizer",
) -> GraphDef:
    """Give the optimizer ops among `opt`, or all, the mean or the sum of a group's gradients."""
    check_choice("reduction", reduction, _IS_MEAN)
    editor = GraphEditor(graph)
    nodes = editor.graph.nodes.values() if opt is None else editor.matching(opt, "wrap")
    for node in nodes:
        if isinstance(node.op, SparseOptimizerUpdate | VariableScatter):
            raise InputError(
                f"{node.name!r} is a sparse update: use auto_parallel, or leave it out of opt"
            )
    functions = editor.context.workspace.module.functions.values() if opt is None else ()
    for function in functions:
        body = function.body.nodes.values() if function.body else ()
        if any(isinstance(node.op, OptimizerUpdate) for node in body):
            raise InputError(f"the function {function.name!r} has an optimizer op: inline it first")
    updates = [node for node in dict.fromkeys(nodes) if isinstance(node.op, OptimizerUpdate)]
    if not updates:
        where = "the graph has" if opt is None else "opt names"
        raise InputError(f"{where} no optimizer op, such as ResourceApplyAdam")
    for node in updates:
        b = editor.builder(f"{checked_name(name)}/{node.name}" if name else node.name)
        own = training.named_operands(node.op, node.inputs)["grad"]
        total = _summed(b, own, group_assignment)
        if _IS_MEAN[reduction]:
            total = b.RealDiv(total, _summed(b, b.const(1, own.dtype), group_assignment))
        editor.graph.replace_input(node, own, total)
    return editor.finished()


def _summed(b: Builder, x: Value, groups: Groups) -> Value:
    try:
        assignment = np.array([[]] if groups is None else groups, ndmin=2)
    except (TypeError, ValueError):
        assignment = np.array(None)
    if assignment.ndim != 2 or (assignment.size and assignment.dtype.kind not in "iu"):
        raise InputError(f"a group assignment must be rows of one length, not {groups!r}")
    total = b.CrossReplicaSum(x, b.indices(assignment.astype(np.int32)))
    if disallowed_type(total.node.op):
        raise InputError(f"cannot sum {b.root.name!r}: a TPU does not sum {x.dtype}")
    return total


def resolve(editor: GraphEditor, node: Node, name: str, count: int) -> list[Node]:
    """Check or fill in the groups of a node, if it has any. Returns the nodes that this adds."""
    op = node.op
    if not isinstance(op, CrossReplica) or isinstance(op, Permute):
        return []
    (x, given), b = node.inputs, editor.builder(node.name)
    if (stated := constant(given)) is None:
        return []
    assignment = stated.array if stated.size else np.arange(count)[None]
    if sorted(assignment.flat) != list(range(count)):
        raise InputError(f"the groups of {name!r} must list each of {count} replicas once")
    addend = constant(x) if isinstance(op, CrossReplicaSum) else None
    if addend is not None and addend.array.shape == () and addend.array == 1:
        # It counts the members of a group, which takes no exchange.
        editor.forward(node, [b.const(assignment.shape[-1], x.dtype)], list(node.controls))
    elif not stated.size:
        editor.graph.set_inputs(node, [x, b.const(Tensor.of(assignment, dtypes.INT32))])
    return b.created
