"""Which calls may be opened up, and which of those to inline."""

from __future__ import annotations

from graphwright.analysis.effects import reads_mutable
from graphwright.analysis.reachability import ancestors
from graphwright.ir import Effect, Function, Node
from graphwright.ops.control_flow import Call
from graphwright.passes.functions import copying, inlining
from graphwright.rewrite import Context

_BOUNDARY_MARKS = (
    "_XlaMustCompile",
    "_XlaCompile",
    "_implements",
    "_reference",
    "_tf_data_function",
    "api_implements",
    "executor_type",
)


def is_marked(call: Node, callee: Function, *marks: str) -> bool:
    """Whether the node, its reference to the function or the function has one of these set."""
    assert isinstance(call.op, Call)
    places = call.op.attrs, dict(call.op.callee.attrs), callee.attrs
    return any(attrs.get(mark) for attrs in places for mark in marks)


def is_boundary(context: Context, call: Node, callee: Function) -> bool:
    """Whether a compiler, a runtime or a later differentiation looks for this very call."""
    workspace = context.workspace
    marks = (
        _marks_that_outlast_freezing(context, callee)
        if workspace.options.freeze
        else _BOUNDARY_MARKS
    )
    return (
        callee.name in workspace.effects.recursive
        or (workspace.keep_gradients and callee.name in workspace.module.gradients)
        or is_marked(call, callee, *marks)
        or (workspace.reloadable and _holds_custom_gradient(context, callee))
    )


def _marks_that_outlast_freezing(context: Context, function: Function) -> tuple[str, ...]:
    """Whoever freezes a model wants one flat graph, so only what is needed to run it counts."""
    needs_xla = copying.is_or_calls(context, function.name, _xla_ops)
    marks = ["_tf_data_function", "executor_type", *["_XlaMustCompile", "_XlaCompile"] * needs_xla]
    return (*marks, *["api_implements"] * (context.target.device == "gpu"))


def _xla_ops(context: Context, name: str) -> tuple[bool, list[str]]:
    functions = context.workspace.module.functions
    names = functions[name].references()
    return any(each.startswith("Xla") for each in names), [n for n in names if n in functions]


@copying.remembered
def _holds_custom_gradient(context: Context, function: Function) -> bool:
    """A saved custom gradient captures tensors of the function that it was traced in."""
    nodes = function.body.nodes.values() if function.body is not None else ()
    return any(
        "_gradient_op_type" in node.op.attrs and context.workspace.role_of(node.op)
        for node in nodes
    )


def open_callee(context: Context, call: Node) -> Function | None:
    """The called function, if a copy of its body can stand in for it."""
    assert isinstance(call.op, Call)
    callee = context.workspace.module.functions.get(call.op.callee.name)
    if callee is None or callee.body is None or is_boundary(context, call, callee):
        return None
    fits = (len(callee.arguments), len(callee.results)) == (len(call.inputs), len(call.outputs))
    is_moved = _can_move(context, callee)
    return callee if fits and (is_moved or not copying.has_private_state(context, callee)) else None


def _can_move(context: Context, callee: Function) -> bool:
    """The body of a function that is called once takes its state along. But outside a function,
    the outputs of an unknown op have numbers that we do not know."""
    workspace = context.workspace
    assert callee.body is not None
    is_last_call = workspace.options.freeze and workspace.call_sites()[callee.name] == 1
    return is_last_call and all(node.op.signature for node in callee.body.nodes.values())


def should_inline(context: Context, call: Node, callee: Function) -> bool:
    is_forced = context.aggressive or context.workspace.options.freeze
    if reads_mutable(call) or (is_marked(call, callee, "_noinline") and not is_forced):
        return False
    # An exported function stays in the file whatever we do, so its body would be there twice.
    if callee.name in context.workspace.module.exported:
        return False
    if _may_have_dead_nodes(context, callee) or has_stray_effect(context, callee):
        return False
    return copying.afford(context, callee, prefix=inlining.scope_of(call))


@copying.remembered
def _may_have_dead_nodes(context: Context, function: Function) -> bool:
    assert function.body is not None
    return any(node.op.effect is Effect.FLOW for node in function.body.nodes.values())


@copying.remembered
def has_stray_effect(context: Context, function: Function) -> bool:
    """One that returning does not wait for, here or in a nested branch or loop.

    A call runs such an effect, but TensorFlow may prune it once it has lowered an If or While.
    """
    assert function.body is not None
    awaited = ancestors([*function.results, *function.control_results])
    writers = [node for node in function.body.nodes.values() if node.op.effect is Effect.WRITES]
    nested = [name for node in writers for name in node.op.functions]
    return not awaited.issuperset(writers) or may_lose_effect(context, nested)


def may_lose_effect(context: Context, names: list[str]) -> bool:
    """Whether one of these functions, if lowered, has an effect that runs only for some results."""
    return any(copying.is_or_calls(context, name, _unsure_effects) for name in names)


def _unsure_effects(context: Context, name: str) -> tuple[bool, set[str]]:
    """Whether some result does not wait for an effect, and the functions that have effects."""
    function = context.workspace.module.functions.get(name)
    if not (function and function.body) or context.workspace.effects.of(name) is not Effect.WRITES:
        return False, set()
    writers = {node for node in function.body.nodes.values() if node.op.effect is Effect.WRITES}
    unsure = writers - ancestors(function.control_results)
    is_sure = not unsure or (
        bool(function.results) and all(unsure <= ancestors([each]) for each in function.results)
    )
    return not is_sure, {callee for node in writers for callee in node.op.functions}
