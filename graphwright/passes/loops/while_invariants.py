"""Moves work that is the same in every iteration out of a While's body.

Each moved value that the body still reads becomes one more, unchanging, loop variable.
"""

from __future__ import annotations

from graphwright.analysis.effects import reads_mutable
from graphwright.analysis.reachability import ancestors
from graphwright.analysis.traversal import skip_identities
from graphwright.ir import Function, FunctionRef, Node, Op, Role, ShapeAttr, TensorType, Value
from graphwright.ops.control_flow import While
from graphwright.passes.functions import copying, placement, resolution
from graphwright.passes.loops import first_test, movable
from graphwright.rewrite import Context, Workspace, edits

POSITIONAL_ATTRS = ("_num_original_outputs", "_read_only_resource_inputs")


def hoist(context: Context) -> None:
    # Python's gradient of a reloaded While relies on the layout of its loop variables.
    if context.workspace.reloadable:
        return
    for loop in [node for node in context.graph.nodes.values() if isinstance(node.op, While)]:
        context.check_time()
        if not loop.alive or loop.role & Role.OPAQUE or reads_mutable(loop):
            continue
        if functions := copyable_functions(context, loop):
            cond, body = functions
            invariants = _invariants(context, loop, body)
            if _carried(invariants) and copying.afford(context, cond, body):
                _rebuild(context, loop, cond, body, invariants)


def copyable_functions(context: Context, loop: Node) -> tuple[Function, Function] | None:
    assert isinstance(loop.op, While)
    workspace = context.workspace
    cond, body = (workspace.module.functions.get(f.name) for f in (loop.op.cond, loop.op.body))
    if cond is None or body is None or cond.body is None or body.body is None:
        return None
    if {len(cond.arguments), len(body.arguments), len(body.results)} != {len(loop.inputs)}:
        return None
    for function in (cond, body):
        is_recursive = function.name in workspace.effects.recursive
        if is_recursive or copying.has_private_state(context, function):
            return None
    return None if cond is body else (cond, body)


def _invariants(context: Context, loop: Node, body: Function) -> dict[Node, None]:
    """In order, the body's nodes that can be computed before the loop."""
    assert body.body is not None
    workspace = context.workspace
    types = _unchanging_variables(loop, body)
    needed = ancestors([*body.results, *body.control_results])
    runs = first_test.of_while(context, loop)
    found: dict[Node, None] = {}
    for node in body.body.ordered():
        if node.controls or node not in needed or not all(v in types for v in node.inputs):
            continue
        operands = [types[value] for value in node.inputs]
        if _is_incidental(node):
            moves = not workspace.role_of(node.op)
        else:
            moves = movable.is_movable(context, node) and bool(
                runs or movable.cannot_fail(node, operands)
            )
        if moves:
            types[node.outputs[0]] = workspace.inference.output_types(node.op, operands)[0]
            found[node] = None
    return found


def _unchanging_variables(loop: Node, body: Function) -> dict[Value, TensorType]:
    types = {}
    for argument, result, initial in zip(body.arguments, body.results, loop.inputs, strict=True):
        value = skip_identities(result.inputs[0])
        if value.node is argument:
            types[value] = initial.type
    return types


def _is_incidental(node: Node) -> bool:
    """Whether the node is no work in itself, and moves only for the sake of its readers."""
    if node.op.name == "Const":
        return bool(node.outputs) and movable.is_small_constant(node.outputs[0])
    return movable.is_plain_identity(node)


def _carried(invariants: dict[Node, None]) -> list[Node]:
    """Those whose value the rest of the body reads. Folding deals with constant ones."""
    varying: set[Node] = set()
    for node in invariants:
        if any(v.node in varying or v.node not in invariants for v in node.inputs):
            varying.add(node)
    work = {node for node in varying if not _is_incidental(node)}
    return [n for n in invariants if n in work and not work.issuperset(n.readers())]


def _rebuild(
    context: Context, loop: Node, cond: Function, body: Function, invariants: dict[Node, None]
) -> None:
    workspace, carried = context.workspace, _carried(invariants)
    copies = _copy_before(context, loop, body, invariants)
    initial = [copies[node.outputs[0]] for node in carried]
    cond, body = (copying.clone(workspace, function, "hoisted") for function in (cond, body))
    assert body.body is not None
    for node in carried:
        _add_loop_variable(workspace, cond, body, body.body.nodes[node.name].outputs[0])
    for node in [body.body.nodes[node.name] for node in reversed(invariants)]:
        if not node.has_readers and not node.control_successors:
            body.body.remove(node)
    for function in (cond, body):
        copying.register(workspace, function)
    op = _longer(workspace, loop.op, cond, body, initial)
    resolution.retarget(context, loop, op, [*loop.inputs, *initial], loop.controls)
    edits.remove_unused(context, [copies[node.outputs[0]].node for node in invariants])
    context.record(movable.HOIST_INVARIANT, *carried)


def _copy_before(
    context: Context, loop: Node, body: Function, invariants: dict[Node, None]
) -> dict[Value, Value]:
    start = edits.start_controls(context, loop)
    copies = dict(zip((node.outputs[0] for node in body.arguments), loop.inputs, strict=True))
    for node in invariants:
        name, inputs = f"{loop.name}/{node.name}", [copies[value] for value in node.inputs]
        device = placement.device(node.device, loop.device)
        copy = edits.add(context, name, node.op, inputs, start, device)
        copies[node.outputs[0]] = copy.outputs[0]
    return copies


def _add_loop_variable(workspace: Workspace, cond: Function, body: Function, value: Value) -> None:
    """Both functions take one more argument; the body reads it for `value`, and returns it."""
    copying.add_argument(workspace, cond, "hoisted", value.dtype)
    argument = copying.add_argument(workspace, body, "hoisted", value.dtype)
    assert body.body is not None
    body.body.replace_uses(value, argument)
    op = workspace.ops.get("_Retval", {"T": value.dtype, "index": 0})
    result = body.body.add(f"result:{argument.node.name}_out", op, [argument])
    result.role = Role.KEPT | Role.PINNED
    body.results.append(result)


def _longer(workspace: Workspace, op: Op, cond: Function, body: Function, added: list[Value]) -> Op:
    attrs = {key: value for key, value in op.attrs.items() if key not in POSITIONAL_ATTRS}
    attrs.update(cond=FunctionRef(cond.name), body=FunctionRef(body.name))
    attrs["T"] += tuple(value.dtype for value in added)
    if attrs.get("output_shapes"):
        attrs["output_shapes"] += tuple(ShapeAttr(value.type.static_dims) for value in added)
    return workspace.ops.get(op.name, attrs)
