"""Loop-invariant code motion for While loops.

Each hoisted value that the body still reads becomes one more loop variable, which is invariant.
"""

from __future__ import annotations

from graphwright.analysis.reachability import ancestors
from graphwright.analysis.traversal import skip_identities
from graphwright.ir import DType, Function, FunctionRef, Node, Op, ShapeAttr, Value
from graphwright.ops.control_flow import While
from graphwright.passes.functions import copying, placement, resolution
from graphwright.passes.loops import hoisting, zero_trip
from graphwright.rewrite import Context, Workspace, edits


def hoist(context: Context) -> None:
    """Give each While with invariant work a copy of its body without it, and do the work first."""
    # Python's gradient of a reloaded While relies on the layout of its loop variables.
    if context.workspace.reloadable:
        return
    for loop in [node for node in context.graph.nodes.values() if isinstance(node.op, While)]:
        context.check_time()
        if functions := copyable_functions(context, loop):
            cond, body = functions
            invariants = _invariants(context, loop, body)
            if _live_out(invariants) and copying.reserve_growth(context, cond, body):
                _rebuild(context, loop, cond, body, invariants)


def copyable_functions(context: Context, loop: Node) -> list[Function]:
    """List a While's condition and body, if edited copies may replace them; else nothing."""
    functions = copying.copyable_callees(context, loop, len(loop.inputs))
    return functions if functions and len(functions[1].results) == len(loop.inputs) else []


def with_functions(
    workspace: Workspace, op: Op, cond: Function, body: Function, **attrs: object
) -> Op:
    """Make a While op for other loop variables, without the attributes that count them."""
    attrs |= {"_num_original_outputs": None, "_read_only_resource_inputs": None}
    return workspace.op_like(op, cond=FunctionRef(cond.name), body=FunctionRef(body.name), **attrs)


def _invariants(context: Context, loop: Node, body: Function) -> dict[Node, None]:
    """Find the body's nodes that can be computed before the loop, in topological order."""
    workspace = context.workspace
    types = {
        argument.outputs[0]: initial.type
        for argument, result, initial in zip(body.arguments, body.results, loop.inputs, strict=True)
        if skip_identities(result.inputs[0]).node is argument
    }
    needed = ancestors([*body.results, *body.control_results])
    runs = zero_trip.entry_condition(context, loop)
    found: dict[Node, None] = {}
    for node in body.graph.ordered():
        if node.controls or node not in needed or not all(v in types for v in node.inputs):
            continue
        operands = [types[value] for value in node.inputs]
        if _is_trivial(node):
            moves = not workspace.role_of(node.op)
        else:
            is_movable = hoisting.is_movable(context, node)
            moves = is_movable and (runs or hoisting.cannot_fail(node, operands))
        if moves:
            types[node.outputs[0]] = workspace.inference.output_types(node.op, operands)[0]
            found[node] = None
    return found


def _is_trivial(node: Node) -> bool:
    """Whether the node does no work, and is hoisted only for the sake of its readers."""
    if node.op.name == "Const":
        return bool(node.outputs) and hoisting.is_small_constant(node.outputs[0])
    return hoisting.is_plain_identity(node)


def _live_out(invariants: dict[Node, None]) -> list[Node]:
    """List the invariants that the rest of the body reads. Folding deals with constant ones."""
    varying: set[Node] = set()
    for node in invariants:
        if any(v.node in varying or v.node not in invariants for v in node.inputs):
            varying.add(node)
    work = {node for node in varying if not _is_trivial(node)}
    return [n for n in invariants if n in work and not work.issuperset(n.readers())]


def _rebuild(
    context: Context, loop: Node, cond: Function, body: Function, invariants: dict[Node, None]
) -> None:
    workspace, live_out = context.workspace, _live_out(invariants)
    copies = _copy_before(context, loop, body, invariants)
    initial = [copies[node.outputs[0]] for node in live_out]
    cond, body = (copying.clone(workspace, function, "hoisted") for function in (cond, body))
    for node in live_out:
        value = body.graph.nodes[node.name].outputs[0]
        body.graph.replace_uses(value, add_invariant(workspace, cond, body, value.dtype))
    for node in [body.graph.nodes[node.name] for node in reversed(invariants)]:
        if not node.has_readers and not node.control_successors:
            body.graph.remove(node)
    for function in (cond, body):
        copying.register(workspace, function)
    attrs = {"T": loop.op.attrs["T"] + tuple(value.dtype for value in initial)}
    if shapes := loop.op.attrs.get("output_shapes"):
        attrs["output_shapes"] = shapes + tuple(ShapeAttr(x.type.static_dims) for x in initial)
    op = with_functions(workspace, loop.op, cond, body, **attrs)
    resolution.retarget(context, loop, op, [*loop.inputs, *initial], loop.controls)
    edits.remove_unused(context, [copies[node.outputs[0]].node for node in invariants])
    context.record(hoisting.HOIST_INVARIANT, *live_out)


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


def add_invariant(workspace: Workspace, cond: Function, body: Function, dtype: DType) -> Value:
    """Give both functions one more argument, which the body returns. Returns the body's."""
    copying.add_argument(workspace, cond, "hoisted", dtype)
    argument = copying.add_argument(workspace, body, "hoisted", dtype)
    copying.add_result(workspace, body, f"{argument.node.name}_out", argument)
    return argument
