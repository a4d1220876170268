"""Spells TensorFlow's internal fused ops out, so that rules and other runtimes can read them."""

from __future__ import annotations

from typing import Any

from graphwright.ir import Node, Op, Role, Unsupported, Value
from graphwright.ops.fused import Fused
from graphwright.passes import gates
from graphwright.passes.remap import kernels, placement
from graphwright.rewrite import Builder, Context, edits


def unfuse(context: Context) -> None:
    options = context.workspace.options
    is_for_cpu = options.target in ("portable", "cpu")
    for node in [node for node in context.graph.nodes.values() if isinstance(node.op, Fused)]:
        is_open = not node.role & (Role.PINNED | Role.FED) and node.outputs[0].dtype.is_float
        # Where the kernel does not run, there are no bits to keep.
        runs = is_for_cpu and kernels.runs_on_cpu(node.op, options.onednn)
        if is_open and context.allows_rounding("unfuse", [node] if runs else []):
            placement.release(context, node)
            _unfuse(context, node)


def _unfuse(context: Context, node: Node) -> None:
    b, op = Builder(context, node), node.op
    assert isinstance(op, Fused)

    def apply(plain: Op, *operands: Any) -> Any:
        if plain.signature is None or plain.input_count != len(operands):
            raise Unsupported(f"its attributes do not fit {plain.name}")
        values = [x if isinstance(x, Value) else b.const(x) for x in operands]
        made = b.apply(context.workspace.ops.get(plain.name, plain.attrs), *values).node
        return made.outputs if len(made.outputs) > 1 else made.outputs[0]

    try:
        results = op.unfused(apply, node.inputs)
    except (Unsupported, StopIteration) as error:
        context.skip(node, str(error) or "it has too few operands")
        edits.sweep(context, b.created[::-1])
        return
    for made in b.created if node.controls else ():
        context.graph.add_controls(made, node.controls)
    gates.pass_on(context, node, results, ())
    context.record("unfuse", node)
