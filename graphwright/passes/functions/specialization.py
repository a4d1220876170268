"""Gives a call that stays a function of its own, made for its types, constants and readers."""

from __future__ import annotations

from graphwright.formats import functions
from graphwright.ir import Function, FunctionRef, Node, Op, Value
from graphwright.ops.control_flow import Call, DirectCall
from graphwright.passes.functions import copying
from graphwright.rewrite import Context, constant, edits

_POSITIONAL_ATTRS = ("_read_only_resource_inputs", "_gradient_op_type")
_SMALL_BYTES = 1024


def bind_attributes(context: Context, call: Node) -> None:
    """Point a call of a polymorphic function at an instance with those attributes filled in."""
    assert isinstance(call.op, Call)
    workspace, reference = context.workspace, call.op.callee
    generic = workspace.module.functions.get(reference.name)
    if generic is None or generic.body is not None or not reference.attrs:
        return
    if generic.attrs.get("_nospecialize") or generic.name in workspace.module.gradients:
        return
    instances: dict[FunctionRef, Function | None] = context.memory.setdefault(bind_attributes, {})
    if reference not in instances:
        name = workspace.module.unique_function_name(f"{generic.name}_instance")
        instance = functions.instantiate(generic, name, dict(reference.attrs), workspace.ops)
        if instance is not None:
            workspace.add_function(instance)
            if generic.name in workspace.effects.recursive:
                workspace.effects.recursive.add(name)
        instances[reference] = instance
    if instance := instances[reference]:
        op = _call_of(context, call, instance)
        edits.become(context, call, op, call.inputs, call.controls)
        context.fired["bind_function_attributes"] += 1


def specialize(context: Context, call: Node, callee: Function) -> None:
    """Move constant arguments into the body, and drop results that nothing reads."""
    workspace = context.workspace
    if workspace.reloadable or callee.attrs.get("_nospecialize") or call.op.attr("_nospecialize"):
        return
    if callee.name in workspace.module.gradients or copying.has_private_state(callee):
        return
    known = {
        index: tensor
        for index, value in enumerate(call.inputs)
        if (tensor := constant(value)) and tensor.stored_bytes <= _SMALL_BYTES
    }
    # An unread result may be all that makes an effect run.
    keeps_all = call.role or call.op.effect
    read = [value for value in call.outputs if value.users or keeps_all]
    if (not known and len(read) == len(call.outputs)) or not copying.afford(workspace, callee):
        return

    copy = copying.clone(workspace, callee, "specialized")
    assert copy.body is not None
    for index, tensor in known.items():
        copy.body.set_op(copy.arguments[index], workspace.ops.constant(tensor))
        copy.arguments[index].role = 0
    copy.arguments = [node for index, node in enumerate(copy.arguments) if index not in known]
    results, copy.results = copy.results, [copy.results[value.index] for value in read]
    for result in set(results) - set(copy.results):
        copy.body.remove(result)
    workspace.add_function(copy)

    inputs = [value for index, value in enumerate(call.inputs) if index not in known]
    controls = edits.lost_dependencies(context, call, inputs)
    _renumber(call, read)
    edits.become(context, call, _call_of(context, call, copy), inputs, [*call.controls, *controls])
    context.fired["specialize_call"] += 1


def _renumber(call: Node, outputs: list[Value]) -> None:
    call.outputs = outputs
    for index, value in enumerate(outputs):
        value.index = index


def _call_of(context: Context, call: Node, function: Function) -> Op:
    workspace = context.workspace
    attrs = {
        key: value
        for key, value in call.op.attrs.items()
        if key not in _POSITIONAL_ATTRS and (key[:1] == "_" or not isinstance(call.op, DirectCall))
    }
    if isinstance(call.op, DirectCall):
        workspace.ops.functions[function.name] = functions.signature(function)
        return workspace.effects.annotate(workspace.ops.get(function.name, attrs))
    attrs["f"] = FunctionRef(function.name)
    attrs["Tin"] = tuple(node.op.attrs["T"] for node in function.arguments)
    attrs["Tout"] = tuple(node.op.attrs["T"] for node in function.results)
    return workspace.effects.annotate(workspace.ops.get(call.op.name, attrs))
