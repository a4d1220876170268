"""Moves work that is the same in every iteration to before its loop."""

from __future__ import annotations

from graphwright.analysis.effects import reads_mutable
from graphwright.ir import Function, FunctionRef, Node, Role, ShapeAttr, TensorType, Value, shapes
from graphwright.ops.control_flow import Enter, While
from graphwright.passes.functions import copying
from graphwright.passes.loops.functional import first_test
from graphwright.rewrite import Context, constant, edits

_POSITIONAL_ATTRS = ("_num_original_outputs", "_read_only_resource_inputs")


def hoist(context: Context) -> None:
    _hoist_from_frames(context)
    # Python's gradient of a reloaded While relies on the layout of its loop variables.
    if not context.workspace.reloadable:
        for node in [node for node in context.graph.nodes.values() if isinstance(node.op, While)]:
            context.check_time()
            if not node.role & (Role.PINNED | Role.FED) and not reads_mutable(node):
                _hoist_from_while(context, node)


def _is_movable(node: Node) -> bool:
    op = node.op
    if op.effect or op.functions or node.role or node.followers or len(node.outputs) != 1:
        return False
    return bool(node.inputs) and op.name != "Identity" and op.output_dtypes[0].numpy is not None


def _cannot_fail(node: Node, types: list[TensorType]) -> bool:
    """Hoisted work also runs when the loop does not, so it must not be able to raise."""
    if not all(t.dtype.is_float for t in types):
        return False
    known = [t.shape for t in types if t.shape != ()]
    if node.op.name == "MatMul":
        a, b = (t.shape or () for t in types)
        if (len(a), len(b)) != (2, 2):
            return False
        return shapes.same((a[not node.op.attr("transpose_a")],), (b[node.op.attr("transpose_b")],))
    broadcasts = (
        node.op.elementwise and node.op.input_count in (1, 2) and "Grad" not in node.op.name
    )
    return broadcasts and (len(known) < 2 or shapes.same(known[0], known[1]))


def _hoist_from_frames(context: Context) -> None:
    graph, ops = context.graph, context.workspace.ops
    enters = [node for node in graph.nodes.values() if _is_constant_enter(node)]
    for enter in enters:
        for node in enter.readers():
            if not node.alive or not _is_movable(node) or node.controls or reads_mutable(node):
                continue
            sources = [value.node for value in node.inputs]
            if not all(_is_constant_enter(s) or _is_plain_constant(s) for s in sources):
                continue
            if not _cannot_fail(node, [value.type for value in node.inputs]):
                continue
            entered = [source for source in sources if source.inputs]
            waits = [control for source in entered for control in source.controls]
            outer = [edits.anchor(context, enter.inputs[0])] if enter.inputs[0].node.guards else []
            operands = [
                source.inputs[0]
                if source.inputs
                else edits.add(context, source.name, source.op, (), outer).outputs[0]
                for source in sources
            ]
            moved = edits.add(
                context, f"{node.name}/hoisted", node.op, operands, waits, node.device
            )
            # A constant in a frame waits for the loop's body to run; its readers must still wait.
            pivots = [c for source in sources if not source.inputs for c in source.controls]
            attrs = {**enter.op.attrs, "T": moved.outputs[0].dtype}
            attrs.pop("_class", None)
            op = ops.get("Enter", attrs)
            inside = edits.add(context, f"{node.name}/Enter", op, moved.outputs, (), node.device)
            identity = ops.get("Identity", {"T": attrs["T"]})
            edits.become(context, node, identity, inside.outputs, pivots)
            if edits.bypass(context, node, inside.outputs, pivots):
                enters.append(inside)
            context.fired["hoist_invariant"] += 1


def _is_constant_enter(node: Node) -> bool:
    is_enter = isinstance(node.op, Enter) and node.op.name == "Enter"
    return is_enter and node.op.attr("is_constant") and not node.role & Role.FED


def _is_plain_constant(node: Node) -> bool:
    tensor = constant(node.outputs[0])
    return tensor is not None and tensor.stored_bytes <= 1024


def _hoist_from_while(context: Context, loop: Node) -> None:
    """Each hoisted value that the body still reads becomes one more, unchanging, loop variable."""
    workspace, op = context.workspace, loop.op
    assert isinstance(op, While)
    cond, body = (workspace.module.functions.get(f.name) for f in (op.cond, op.body))
    if cond is None or body is None or cond.body is None or body.body is None:
        return
    if {len(cond.arguments), len(body.arguments), len(body.results)} != {len(loop.inputs)}:
        return
    names = [node.name for node in _invariant_nodes(context, loop, body)]
    if not names or any(map(copying.has_private_state, (cond, body))):
        return
    if not copying.afford(workspace, cond, body):
        return

    cond, body = (copying.clone(workspace, function, "hoisted") for function in (cond, body))
    assert body.body is not None
    nodes = [body.body.nodes[name] for name in names]
    outside = {arg.outputs[0]: v for arg, v in zip(body.arguments, loop.inputs, strict=True)}
    waits = [*loop.controls, *(edits.anchor(context, v) for v in loop.inputs if v.node.guards)]
    for node in nodes:
        inputs = [outside[value] for value in node.inputs]
        name, device = f"{loop.name}/{node.name}", node.device or loop.device
        outside[node.outputs[0]] = edits.add(context, name, node.op, inputs, waits, device).outputs[
            0
        ]
    moved = {node for node in nodes if node.inputs}
    carried = [n.outputs[0] for n in nodes if n.inputs and not moved.issuperset(n.readers())]
    for value in carried:
        _add_loop_variable(context, cond, body, value)
    for function in (cond, body):
        workspace.add_function(function)

    attrs = {key: value for key, value in op.attrs.items() if key not in _POSITIONAL_ATTRS}
    attrs.update(cond=FunctionRef(cond.name), body=FunctionRef(body.name))
    attrs["T"] += tuple(value.dtype for value in carried)
    if attrs.get("output_shapes"):
        attrs["output_shapes"] += (ShapeAttr(None),) * len(carried)
    longer = workspace.effects.annotate(workspace.ops.get(op.name, attrs))
    edits.become(
        context, loop, longer, [*loop.inputs, *map(outside.__getitem__, carried)], loop.controls
    )
    edits.sweep(context, [outside[node.outputs[0]].node for node in nodes])
    context.fired["hoist_invariant"] += len(moved)


def _invariant_nodes(context: Context, loop: Node, body: Function) -> list[Node]:
    """In order, the body's nodes that can move out, with the constants that they read."""
    assert body.body is not None and isinstance(loop.op, While)
    inference = context.workspace.inference
    types: dict[Value, TensorType] = {}
    for argument, result, operand in zip(body.arguments, body.results, loop.inputs, strict=True):
        value = result.inputs[0]
        while value.node.op.name == "Identity" and not value.node.op.effect:
            value = value.node.inputs[0]
        if value.node is argument:
            types[value] = operand.type
    runs = first_test(context, loop, loop.op)
    found: dict[Node, None] = {}
    for node in body.body.ordered():
        if node.controls or not _is_movable(node):
            continue
        constants = [
            v.node for v in node.inputs if _is_plain_constant(v.node) and not v.node.controls
        ]
        known = {source.outputs[0]: source.op.attrs["value"].type for source in constants}
        operands = [types.get(value) or known.get(value) for value in node.inputs]
        listed = [operand for operand in operands if operand is not None]
        if len(constants) < len(listed) == len(operands) and (runs or _cannot_fail(node, listed)):
            types[node.outputs[0]] = inference.output_types(node.op, listed)[0]
            found.update(dict.fromkeys((*constants, node)))
    return list(found)


def _add_loop_variable(context: Context, cond: Function, body: Function, value: Value) -> None:
    ops, attrs = context.workspace.ops, {"T": value.dtype, "index": 0}
    for function in (cond, body):
        assert function.body is not None
        argument = function.body.add(f"hoisted_{len(function.arguments)}", ops.get("_Arg", attrs))
        argument.role = Role.KEPT | Role.PINNED
        function.arguments.append(argument)
    assert body.body is not None
    body.body.replace_uses(value, argument.outputs[0])
    name = f"result:{argument.name}_out"
    result = body.body.add(name, ops.get("_Retval", attrs), argument.outputs)
    result.role = Role.KEPT | Role.PINNED
    body.results.append(result)
