"""Gives float32 ops the operands and results that they would have in float16."""

from __future__ import annotations

from collections.abc import Mapping

from graphwright.ir import Effect, Node, Op, Taint, Value
from graphwright.ir.dtypes import FLOAT16, FLOAT32
from graphwright.ops.traits import precision
from graphwright.passes.precision.retyping import Converter
from graphwright.rewrite import Context, edits


def round_around(context: Context, forms: Mapping[Node, Op]) -> None:
    overrides, converter = context.workspace.options.precision_classes, Converter(context)
    # An op that does no arithmetic has nothing to round.
    working = {
        edits.detach_name(context, node): form
        for node, form in forms.items()
        if precision.class_of(node.op, overrides) is not precision.CLEAR
        and node.op.effect is Effect.NONE
    }

    def rounded(value: Value, reader: Node | None) -> Value:
        narrow = converter.convert(value, FLOAT32, FLOAT16, reader)
        narrow.node.taints &= ~Taint.MUTABLE
        return converter.convert(narrow, FLOAT16, FLOAT32, None)

    results = [
        v for n, f in working.items() for v in n.outputs if f.output_dtypes[v.index] is FLOAT16
    ]
    done = set()
    for value in results:
        if readers := list(value.users):
            done.add(new := rounded(value, None))
            for reader in readers:
                context.graph.replace_input(reader, value, new)
    for node, form in working.items():
        pairs = zip(node.inputs, form.input_dtypes, strict=True)
        inputs = [
            rounded(v, node) if dtype is FLOAT16 and v not in done else v for v, dtype in pairs
        ]
        context.graph.set_inputs(node, inputs)
    converter.remove_unread_constants()
