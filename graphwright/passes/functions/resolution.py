"""Points calls at concrete functions, in place of polymorphic ones and symbolic gradients."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from graphwright.formats import functions
from graphwright.ir import Function, FunctionRef, Node, Op, Value
from graphwright.ops.control_flow import Call, DirectCall
from graphwright.passes.functions import callees, copying
from graphwright.rewrite import EXACT, Context, Workspace, declare, edits
from graphwright.support import limits

CALL_LIBRARY_GRADIENT = declare(
    "call_library_gradient", EXACT, "A SymbolicGradient calls the library's gradient function."
)
BIND_FUNCTION_ATTRIBUTES = declare(
    "bind_function_attributes", EXACT, "A call of a polymorphic function gets an instance of it."
)
_POSITIONAL_ATTRS = ("_read_only_resource_inputs", "_gradient_op_type")


def call_library_gradient(context: Context, node: Node) -> None:
    """Replace a SymbolicGradient by a call of the gradient function that the library names."""
    if node.op.name != "SymbolicGradient" or node.op.signature is None:
        return
    workspace, forward = context.workspace, node.op.attrs["f"]
    name = workspace.module.gradients.get(forward.name, "")
    if name not in workspace.module.functions:
        return
    op = workspace.ops.get(name, {**edits.inherited_attrs(node.op), **dict(forward.attrs)})
    if op.input_count == len(node.inputs) and op.output_dtypes == node.op.output_dtypes:
        retarget(context, node, op, node.inputs, node.controls)
        context.record(CALL_LIBRARY_GRADIENT, node)


def bind_attributes(context: Context, call: Node) -> None:
    """Point a call of a polymorphic function at an instance with its attributes filled in."""
    if call.alive and (op := _bound(context, call, limits.MAX_CALL_DEPTH)):
        retarget(context, call, op, call.inputs, call.controls)
        context.record(BIND_FUNCTION_ATTRIBUTES, call)


def _bound(context: Context, call: Node, depth: int) -> Op | None:
    if not depth or not isinstance(call.op, Call):
        return None
    workspace, reference = context.workspace, call.op.callee
    generic = workspace.module.functions.get(reference.name)
    if generic is None or generic.body is not None or callees.is_boundary(context, call, generic):
        return None
    if not may_specialize(workspace, call, generic):
        return None
    instances: dict[FunctionRef, Function | None] = context.cache.setdefault(_bound, {})
    if reference not in instances:
        instances[reference] = _instantiate(context, generic, reference, depth)
    instance = instances[reference]
    return None if instance is None else call_of(workspace, call.op, instance)


def _instantiate(
    context: Context, generic: Function, reference: FunctionRef, depth: int
) -> Function | None:
    """Instantiate a function and its callees, as a polymorphic callee's effects are unknown."""
    workspace = context.workspace
    name = workspace.module.unique_function_name(f"{generic.name}_instance")
    instance = functions.instantiate(generic, name, dict(reference.attrs), workspace.ops)
    if instance is None or instance.body is None:
        return None
    for node in instance.body.nodes.values():
        if op := _bound(context, node, depth - 1):
            instance.body.set_op(node, op)
    copying.register(workspace, instance)
    return instance


def may_specialize(workspace: Workspace, call: Node, callee: Function) -> bool:
    """Whether a renamed copy may be called instead. It would lose a registered gradient."""
    has_gradient = callee.name in workspace.module.gradients
    return not (has_gradient or callees.is_marked(call, callee, "_nospecialize"))


def call_of(workspace: Workspace, like: Call, function: Function) -> Op:
    """Make the same kind of call op for another function."""
    attrs = {key: value for key, value in like.attrs.items() if key not in _POSITIONAL_ATTRS}
    if isinstance(like, DirectCall):
        if function.name not in workspace.ops.functions:
            workspace.ops.functions[function.name] = functions.signature(function)
        return workspace.ops.get(function.name, {k: v for k, v in attrs.items() if k[:1] == "_"})
    marks = tuple(item for item in like.callee.attrs if item[0][:1] == "_")
    attrs["f"] = FunctionRef(function.name, marks)
    attrs["Tin"] = tuple(node.op.attrs["T"] for node in function.arguments)
    attrs["Tout"] = tuple(node.op.attrs["T"] for node in function.results)
    return workspace.ops.get(like.name, attrs)


def retarget(
    context: Context, node: Node, op: Op, inputs: Sequence[Value], controls: Iterable[Node]
) -> None:
    """Give a node an op that refers to other functions, and update the count of call sites."""
    copying.update_call_sites(context.workspace, node.op, [op])
    edits.replace_op(context, node, context.workspace.effects.annotate(op), inputs, controls)
