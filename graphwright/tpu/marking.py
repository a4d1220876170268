"""Annotates a computation before it is replicated: where its nodes run, and in what type."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from graphwright.ir import Effect, Node, Value, dtypes
from graphwright.ops.tables.kernels import has_kernel
from graphwright.protos.graph_pb2 import GraphDef
from graphwright.rewrite import edits
from graphwright.support.errors import InputError
from graphwright.tpu import options
from graphwright.tpu.editing import GraphEditor

OUTSIDE = "_xla_outside_compilation"
CORE = "/device:TPU_REPLICATED_CORE:"


def outside_compilation(graph: Any, nodes: Iterable[str]) -> GraphDef:
    """Run these nodes on each replica's host, in the midst of the computation."""
    editor = GraphEditor(graph)
    taken = {node.op.attrs.get(OUTSIDE) for node in editor.graph.nodes.values()}
    label = next(str(number) for number in range(len(taken) + 1) if str(number) not in taken)
    for node in _computing(editor, nodes, "move to the host"):
        if OUTSIDE in node.op.attrs:
            raise InputError(f"{node.name!r} is compiled outside already")
        edits.set_attrs(editor.context, node, **{OUTSIDE: label})
    return editor.finished()


def core(
    graph: Any, nodes: Iterable[str], num: int | None = None, *, number: int | None = None
) -> GraphDef:
    """Place these nodes on one core of each replica."""
    num = options.at_least(0, options.either(num=num, number=number), "the number of a core")
    editor = GraphEditor(graph)
    for node in _computing(editor, nodes, "place"):
        editor.graph.set_device(node, f"{CORE}{num}")
    return editor.finished()


def _computing(editor: GraphEditor, patterns: Iterable[str], verb: str) -> list[Node]:
    """Find the matching nodes that can be in a cluster, as variables and placeholders cannot."""
    matches = dict.fromkeys(editor.matching(patterns, verb))
    found = [node for node in matches if node.op.effect is not Effect.SOURCE]
    if matches and not found:
        raise InputError(f"cannot {verb} {next(iter(matches)).name!r}: it computes nothing")
    return found


def bfloat16_scope(graph: Any, name: str | None = None, *, scope: str | None = None) -> GraphDef:
    """Make the float32 ops under a name scope compute in bfloat16. Variables stay float32."""
    scope = options.either(name=name, scope=scope)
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
