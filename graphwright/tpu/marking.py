"""Annotates a computation before it is replicated, and adds the ops that start and stop a TPU."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from graphwright.config.option_forms import names
from graphwright.ir import Effect, Node, Value, dtypes
from graphwright.ops import training
from graphwright.ops.state import OptimizerUpdate, SparseOptimizerUpdate
from graphwright.ops.tables.kernels import has_kernel
from graphwright.protos.graph_pb2 import GraphDef
from graphwright.rewrite import Builder, edits
from graphwright.support.errors import InputError, check_choice
from graphwright.tpu.editing import GraphEditor

Groups = Sequence[Sequence[int]] | None
_OUTSIDE = "_xla_outside_compilation"


def _summed(b: Builder, x: Value, groups: Groups) -> Value:
    """Build a CrossReplicaSum. Without groups, `replicate` later fills in all replicas."""
    try:
        assignment = np.array([[]] if groups is None else groups, np.int32, ndmin=2)
    except (TypeError, ValueError):
        raise InputError(f"a group assignment must be rows of one length, not {groups!r}") from None
    return b.CrossReplicaSum(x, b.indices(assignment))


def cross_replica_sum(
    graph: Any, tensors: Iterable[str], group_assignment: Groups = None
) -> GraphDef:
    """Replace each tensor by its sum over the replicas of a group: by default, over all."""
    editor = GraphEditor(graph)
    for name in names(tensors, "tensors"):
        value = editor.value(name, "sum")
        if value.node.op.effect is Effect.SOURCE or not value.node.op.signature:
            raise InputError(f"cannot sum {name!r} in its place: sum an Identity of it instead")
        b = editor.builder(value.node.name)
        editor.insert_after(value, functools.partial(_summed, b, groups=group_assignment))
    return editor.finished()


def cross_shard_optimizer(
    graph: Any, reduction: str = "mean", group_assignment: Groups = None
) -> GraphDef:
    """Give each optimizer op the mean, or the sum, of its group's gradients."""
    check_choice("reduction", reduction, ("mean", "sum"))
    editor = GraphEditor(graph)
    updates = [node for node in editor.graph.nodes.values() if isinstance(node.op, OptimizerUpdate)]
    if not updates:
        raise InputError("the graph has no optimizer op, such as ResourceApplyAdam")
    for node in updates:
        if isinstance(node.op, SparseOptimizerUpdate):
            raise InputError(f"{node.name!r} applies a sparse gradient: use auto_parallel instead")
        b, own = editor.builder(node.name), training.named_operands(node.op, node.inputs)["grad"]
        total = _summed(b, own, group_assignment)
        if reduction == "mean":
            total = b.RealDiv(total, _summed(b, b.const(1, own.dtype), group_assignment))
        editor.graph.replace_input(node, own, total)
    return editor.finished()


def outside_compilation(graph: Any, nodes: Iterable[str]) -> GraphDef:
    """Run these nodes on each replica's host, in the midst of the computation."""
    editor = GraphEditor(graph)
    taken = {node.op.attrs.get(_OUTSIDE) for node in editor.graph.nodes.values()}
    label = next(str(number) for number in range(len(taken) + 1) if str(number) not in taken)
    for node in editor.matching(nodes, "move to the host"):
        edits.set_attrs(editor.context, node, **{_OUTSIDE: label})
    return editor.finished()


def core(graph: Any, nodes: Iterable[str], number: int) -> GraphDef:
    """Place these nodes on one core of each replica."""
    if type(number) is not int or number < 0:
        raise InputError(f"a core has a number from 0, not {number!r}")
    editor = GraphEditor(graph)
    for node in editor.matching(nodes, "place"):
        editor.graph.set_device(node, f"/device:TPU_REPLICATED_CORE:{number}")
    return editor.finished()


def bfloat16_scope(graph: Any, scope: str = "") -> GraphDef:
    """Make the float32 ops under a name scope compute in bfloat16. Variables stay float32."""
    editor, prefix = GraphEditor(graph), scope.rstrip("/") + "/" if scope else ""
    within = [node for node in editor.graph.ordered() if node.name.startswith(prefix)]
    if not within:
        raise InputError(f"no node is in the scope {scope!r}")
    narrowed: dict[Value, Value] = {}
    for node in filter(_is_plain_float32, within):
        op = editor.ops.get(node.op.name, {**node.op.attrs, "T": dtypes.BFLOAT16})
        if not has_kernel(op, "tpu"):
            continue
        b, pairs = editor.builder(node.name), list(zip(node.inputs, op.input_dtypes, strict=True))
        for x, wanted in pairs:
            if wanted is not x.dtype and x not in narrowed:
                narrowed[x] = b.Cast(x, DstT=wanted)
        operands = [x if x.dtype is wanted else narrowed[x] for x, wanted in pairs]
        inner = editor.graph.add(f"{node.name}/bfloat16", op, operands, node.controls, node.device)
        results = list(zip(node.outputs, inner.outputs, strict=True))
        narrowed.update(results)
        widened = [x if x.dtype is old.dtype else b.Cast(x, DstT=old.dtype) for old, x in results]
        editor.forward(node, widened)
    return editor.finished()


def _is_plain_float32(node: Node) -> bool:
    return node.op.effect is Effect.NONE and node.op.attr("T") is dtypes.FLOAT32


def initialize_system(graph: Any = None) -> GraphDef:
    """Add the node `ConfigureDistributedTPU`, which is to be run once, before any computation."""
    return _with_system_op(graph, "ConfigureDistributedTPU")


def shutdown_system(graph: Any = None) -> GraphDef:
    """Add the node `ShutdownDistributedTPU`."""
    return _with_system_op(graph, "ShutdownDistributedTPU")


def _with_system_op(graph: Any, name: str) -> GraphDef:
    editor = GraphEditor(graph)
    if name not in editor.graph.nodes:
        editor.graph.add(name, editor.ops.get(name, {}), device="/device:TPU_SYSTEM:0")
    return editor.finished()
