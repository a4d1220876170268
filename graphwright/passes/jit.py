"""Marks nodes for TensorFlow to compile with XLA when it loads the graph."""

from __future__ import annotations

from graphwright.analysis.calls import CallGraph
from graphwright.ir import Effect, Op, Role, Taint, dtypes
from graphwright.ops.collectives import CLUSTER
from graphwright.ops.control_flow import Functional
from graphwright.ops.families import Contraction
from graphwright.ops.sources import FunctionBoundary
from graphwright.ops.state import Assign, Assignment, OptimizerUpdate, ReadVariableOp
from graphwright.ops.tables.kernels import has_kernel
from graphwright.rewrite import ROUNDING, Context, declare

MARK_FOR_XLA = declare(
    "mark_for_xla", ROUNDING, "A node is marked for TensorFlow to compile with XLA."
)


def run(context: Context) -> None:
    """Mark the nodes of the main graph that XLA can compile without changing their meaning."""
    workspace, marked = context.workspace, []
    if context.function is not None or not context.allows(MARK_FOR_XLA, ()):
        return
    calls, takes_layers = CallGraph(workspace.module), workspace.options.xla == "graph"

    def is_suitable(op: Op) -> bool:
        if isinstance(op, Functional):
            inner = {node.op for node in calls.inner_nodes(op) if not node.op.functions}
            return all(isinstance(x, FunctionBoundary) or _keeps_meaning(x) for x in inner)
        return _keeps_meaning(op) and (takes_layers or not isinstance(op, Contraction))

    for node in context.graph.nodes.values():
        op = node.op
        if node.role & Role.FED or node.taints & (Taint.FLOW | Taint.MUTABLE):
            continue
        is_marked = CLUSTER in op.attrs or "_XlaCompile" in op.attrs
        is_wanted = not is_marked and op.signature and is_suitable(op)
        # XLA fuses products with sums, and multiplies where the graph divides.
        computing = (n for n in calls.with_inner_nodes([node]) if n.inputs and not n.op.moves_data)
        if is_wanted and context.may_round(*computing):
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


def _keeps_meaning(op: Op) -> bool:
    """Whether XLA compiles the op to what TensorFlow's kernel does, failures included."""
    is_on_variable = isinstance(op, ReadVariableOp | Assignment | OptimizerUpdate)
    if not (op.effect is Effect.NONE or (is_on_variable and not isinstance(op, Assign))):
        return False
    # XLA clamps a bad index, compiles again for each size, and draws other random numbers.
    if op.checks_values or op.has_dynamic_size or op.is_random:
        return False
    return dtypes.STRING not in op.output_dtypes and has_kernel(op, "xla")
