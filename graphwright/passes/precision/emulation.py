"""Gives float32 ops the operands and results that they would have in float16."""

from __future__ import annotations

from collections.abc import Mapping

from graphwright.ir import Effect, Node, Op, Taint, Value
from graphwright.ir.dtypes import FLOAT16, FLOAT32
from graphwright.ir.traits import CLEAR
from graphwright.passes.precision.eligibility import Narrowing
from graphwright.passes.precision.retyping import CastCache
from graphwright.rewrite import Context, edits


def round_around(context: Context, narrowing: Narrowing, narrow_ops: Mapping[Node, Op]) -> None:
    """Round the operands and results of these nodes to float16 and back."""
    casts = CastCache(context)
    # An op that does no arithmetic has nothing to round.
    working = {
        edits.detach_name(context, node): narrowed
        for node, narrowed in narrow_ops.items()
        if narrowing.class_of(node) is not CLEAR and node.op.effect is Effect.NONE
    }

    def rounded(value: Value, reader: Node | None) -> Value:
        narrow = casts.convert(value, FLOAT32, FLOAT16, reader)
        narrow.node.taints &= ~Taint.MUTABLE
        return casts.convert(narrow, FLOAT16, FLOAT32, None)

    outputs = (value for node in working for value in node.outputs)
    results = [v for v in outputs if working[v.node].output_dtypes[v.index] is FLOAT16]
    done = set()
    for value in results:
        if readers := list(value.users):
            done.add(new := rounded(value, None))
            for reader in readers:
                context.graph.replace_input(reader, value, new)
    for node, narrowed in working.items():
        pairs = zip(node.inputs, narrowed.input_dtypes, strict=True)
        inputs = [rounded(v, node) if t is FLOAT16 and v not in done else v for v, t in pairs]
        context.graph.set_inputs(node, inputs)
    casts.remove_unread_constants()
