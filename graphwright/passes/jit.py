"""Marks nodes for TensorFlow to compile with XLA when it loads the graph."""

from __future__ import annotations

import re

from graphwright.analysis.calls import CallGraph
from graphwright.ir import Effect, Node, Op, Role, Taint, dtypes
from graphwright.ops import training
from graphwright.ops.collectives import CLUSTER
from graphwright.ops.control_flow import Functional
from graphwright.ops.traits import costs
from graphwright.ops.traits.kernels import has_kernel
from graphwright.rewrite import ROUNDING, Context, declare

MARK_FOR_XLA = declare(
    "mark_for_xla", ROUNDING, "A node is marked for TensorFlow to compile with XLA."
)
_CHECKING = re.compile(
    r"Gather|Scatter|Segment|Sparse|Stitch|Partition|InTopK|Bincount|Unique|Where"
)
"""Compiled, these would clamp a bad index instead of failing, or compile again for each size."""
_DIVISIONS = ("Div", "FloorDiv", "FloorMod", "Mod", "TruncateDiv", "TruncateMod")
_ON_VARIABLES = ("ReadVariableOp", "AssignAddVariableOp", "AssignSubVariableOp", *training.FORMULAS)


def run(context: Context) -> None:
    workspace, marked = context.workspace, []
    if context.function is not None or not context.allows(MARK_FOR_XLA, ()):
        return
    calls, takes_layers = CallGraph(workspace.module), workspace.options.xla == "graph"

    def is_suitable(op: Op) -> bool:
        if isinstance(op, Functional):
            bodies = [
                workspace.module.functions[name].body for name in calls.reachable(op.functions)
            ]
            inner = {
                n.op for body in bodies if body for n in body.nodes.values() if not n.op.functions
            }
            return None not in bodies and all(
                x.name in ("_Arg", "_Retval") or _keeps_meaning(x) for x in inner
            )
        return _keeps_meaning(op) and (takes_layers or not costs.is_product(op))

    for node in context.graph.nodes.values():
        op = node.op
        is_open = not (
            node.role & Role.FED
            or node.taints & (Taint.FLOW | Taint.MUTABLE)
            or CLUSTER in op.attrs
        )
        is_wanted = is_open and "_XlaCompile" not in op.attrs and op.signature and is_suitable(op)
        # XLA fuses products with sums, and multiplies where the graph divides.
        if is_wanted and context.may_round(*_computing(context, calls, node)):
            attrs = {k: value for k, value in op.attrs.items() if k != "_lower_using_switch_merge"}
            name = op.name
            # TensorFlow would fuse a BiasAdd with its layer, into an op that XLA does not have.
            if name == "BiasAdd" and takes_layers and op.attr("data_format") == "NHWC":
                name, attrs = "AddV2", {k: x for k, x in attrs.items() if k != "data_format"}
            marked_op = workspace.ops.get(name, attrs | {"_XlaCompile": True})
            context.graph.set_op(node, workspace.effects.annotate(marked_op), node.extras)
            marked.append(node)
    if marked:
        context.record(MARK_FOR_XLA, *marked)


def _computing(context: Context, calls: CallGraph, node: Node) -> list[Node]:
    """The node and those in its functions, unless they only pass values on."""
    functions = context.workspace.module.functions
    bodies = (functions[name].body for name in calls.reachable(node.op.functions))
    nodes = (node, *(each for body in bodies if body for each in body.nodes.values()))
    return [each for each in nodes if each.inputs and not each.op.moves_data]


def _keeps_meaning(op: Op) -> bool:
    if op.signature is None or not (op.effect is Effect.NONE or op.name in _ON_VARIABLES):
        return False
    if _CHECKING.search(op.name) or "Random" in op.name or dtypes.STRING in op.output_dtypes:
        return False
    return has_kernel(op, "xla") and not (op.name in _DIVISIONS and op.attr("T").is_integer)
