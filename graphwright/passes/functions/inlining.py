"""Replaces a call by a copy of its function's body, named `<call>/<node>`."""

from __future__ import annotations

from collections import Counter

from graphwright.analysis.effects import reads_mutable
from graphwright.analysis.reachability import ancestors
from graphwright.ir import Effect, Function, Guard, Node, Op, Role, Value
from graphwright.ops.control_flow import Call
from graphwright.passes.functions import copying
from graphwright.rewrite import Context, edits
from graphwright.rewrite.builder import inherited_attrs

_BOUNDARIES = ("_XlaMustCompile", "_XlaCompile", "api_implements", "_implements", "_reference")
_SMALL_BYTES = 2000


def callee_of(context: Context, call: Node) -> Function | None:
    """The called function, unless its boundary means something to a compiler or to gradients."""
    assert isinstance(call.op, Call)
    workspace, name = context.workspace, call.op.callee.name
    callee = workspace.module.functions.get(name)
    if callee is None or callee.body is None or name in workspace.effects.recursive:
        return None
    if (len(callee.arguments), len(callee.results)) != (len(call.inputs), len(call.outputs)):
        return None
    marks = {**callee.attrs, **dict(call.op.callee.attrs), **call.op.attrs}
    if any(marks.get(key) for key in (*_BOUNDARIES, "executor_type", "_tf_data_function")):
        return None
    return None if workspace.keep_gradients and name in workspace.module.gradients else callee


def is_safe(context: Context, call: Node, callee: Function) -> bool:
    assert callee.body is not None
    if (callee.attrs.get("_noinline") or call.op.attr("_noinline")) and not context.aggressive:
        return False
    nodes = callee.body.nodes.values()
    if copying.has_private_state(callee) or any(n.op.effect is Effect.FLOW for n in nodes):
        return False
    if reads_mutable(call) or any(node.op.name.startswith("Inplace") for node in nodes):
        return False
    # Whether TensorFlow runs an effect that nothing waits for depends on how it is configured.
    awaited = ancestors([*callee.results, *callee.control_results])
    return all(node in awaited for node in nodes if node.op.effect is Effect.WRITES)


def pays(context: Context, callee: Function, sites: Counter[str]) -> bool:
    """Inlining the last call of a private function is free, as the function then goes."""
    assert callee.body is not None
    workspace = context.workspace
    if callee.name in workspace.module.exported:
        return copying.weight(callee) <= _SMALL_BYTES and copying.afford(workspace, callee)
    if sites[callee.name] > 1 and not copying.afford(workspace, callee):
        return False
    sites[callee.name] -= 1
    if not sites[callee.name]:
        sites.subtract(name for node in callee.body.nodes.values() for name in node.op.functions)
    return True


def inline(context: Context, call: Node, callee: Function) -> list[Node]:
    """A call starts once all its inputs are there, and returns once all its effects are done."""
    assert callee.body is not None
    no_op = context.workspace.ops.get("NoOp", {})
    waits = [*call.controls, *(edits.anchor(context, v) for v in call.inputs if v.node.guards)]
    entry = (
        [edits.add(context, f"{call.name}/start", no_op, (), waits, call.device)] if waits else []
    )

    values: dict[Value, Value] = {}
    copies: dict[Node, Node] = {}
    for argument, operand in zip(callee.arguments, call.inputs, strict=True):
        values[argument.outputs[0]] = operand
    held: set[Node] = set()
    boundary = {*callee.arguments, *callee.results}
    for node in callee.body.ordered():
        if node in boundary:
            continue
        controls = [copies[control] for control in node.controls if control in copies]
        # Outside branches and loops, a constant is the same whenever it is made.
        is_free = node.op.name == "Const" and not call.guards & Guard.FLOW
        if not is_free:
            controls += entry if held.isdisjoint(node.predecessors()) or node.op.functions else ()
            held.add(node)
        inputs = [values[value] for value in node.inputs]
        op = _relocated(context, node.op, call)
        name, device = f"{call.name}/{node.name}", _device(node.device, call.device)
        copy = copies[node] = edits.add(context, name, op, inputs, controls, device)
        copy.extras = node.extras
        copy.role = context.workspace.role_of(op)
        values.update(zip(node.outputs, copy.outputs, strict=True))

    required = set(callee.control_results)
    done = [c for node, c in copies.items() if node in required or c.op.effect >= Effect.READS]
    done += entry
    results = [values[result.inputs[0]] for result in callee.results]
    _return(context, call, results, done)
    edits.sweep(context, [*copies.values(), *entry])
    return [copy for copy in copies.values() if copy.alive]


def _return(context: Context, call: Node, results: list[Value], done: list[Node]) -> None:
    graph, ops = context.graph, context.workspace.ops
    attrs = inherited_attrs(call.op)
    if call.role & Role.KEPT and results:
        types = tuple(value.dtype for value in call.outputs)
        name, attrs["T"] = ("Identity", types[0]) if len(types) == 1 else ("IdentityN", types)
        edits.become(context, call, ops.get(name, attrs), results, done)
        return
    for old, new in zip(call.outputs, results, strict=True):
        if old.users:
            identity = ops.get("Identity", {"T": old.dtype})
            name = f"{call.name}/result_{old.index}"
            after = [call] if done else []
            output = edits.add(context, name, identity, [new], after, call.device)
            graph.replace_uses(old, output.outputs[0])
    edits.become(context, call, ops.get("NoOp", attrs), (), done)
    edits.sweep(context, [call])


def _relocated(context: Context, op: Op, call: Node) -> Op:
    """Colocation names a node, and that node is being renamed."""
    groups = op.attrs.get("_class")
    if not groups or type(groups) is not tuple:
        return op
    renamed = tuple(str(group).replace("loc:@", f"loc:@{call.name}/", 1) for group in groups)
    workspace = context.workspace
    return workspace.effects.annotate(workspace.ops.get(op.name, {**op.attrs, "_class": renamed}))


def _device(own: str, callers: str) -> str:
    """A node in a function takes the job, replica and task of its caller unless it names them."""
    if not own or "job:" in own:
        return own or callers
    task = [part for part in callers.split("/") if part.startswith(("job:", "replica:", "task:"))]
    return "/".join(["", *task, own.lstrip("/")]) if task else own
