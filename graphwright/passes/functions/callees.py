"""Decides which calls may be inlined or specialized, and which are worth inlining."""

from __future__ import annotations

from graphwright.analysis.effects import reads_mutable
from graphwright.analysis.reachability import ancestors
from graphwright.ir import Effect, Function, Node
from graphwright.ops.control_flow import Call, While
from graphwright.ops.portability import Requirement, requirement
from graphwright.ops.state import makes_resource
from graphwright.passes.functions import copying, inlining
from graphwright.rewrite import Context
from graphwright.support.phrases import scaled

_RUNTIME_MARKS = "_tf_data_function", "executor_type"
_XLA_MARKS = "_XlaMustCompile", "_XlaCompile"
_BOUNDARY_MARKS = *_RUNTIME_MARKS, *_XLA_MARKS, "_implements", "_reference", "api_implements"


def is_marked(call: Node, callee: Function, *marks: str) -> bool:
    """Whether the node, its reference to the function or the function has one of these set."""
    assert isinstance(call.op, Call)
    places = call.op.attrs, dict(call.op.callee.attrs), callee.attrs
    return any(attrs.get(mark) for attrs in places for mark in marks)


def is_boundary(context: Context, call: Node, callee: Function) -> bool:
    """Whether a compiler, a runtime or a later differentiation looks for this very call."""
    workspace = context.workspace
    marks = _marks_when_frozen(context, callee) if workspace.options.freeze else _BOUNDARY_MARKS
    return (
        callee.name in workspace.effects.recursive
        or (workspace.keep_gradients and callee.name in workspace.module.gradients)
        or is_marked(call, callee, *marks)
        or (workspace.reloadable and _holds_custom_gradient(context, callee))
    )


def _marks_when_frozen(context: Context, function: Function) -> tuple[str, ...]:
    """List the marks without which the call could not run. A frozen graph should be flat."""
    needs_xla = copying.holds_transitively(context, function.name, _has_xla_only_op)
    marks = (*_RUNTIME_MARKS, *_XLA_MARKS) if needs_xla else _RUNTIME_MARKS
    return (*marks, "api_implements") if context.target.device == "gpu" else marks


def can_open(context: Context, callee: Function) -> bool:
    """Whether a copy of the body can stand anywhere, if no compiler need see it as a whole."""
    workspace = context.workspace
    if callee.body is None or callee.name in workspace.effects.recursive:
        return False
    if workspace.keep_gradients and callee.name in workspace.module.gradients:
        return False
    ops = {node.op for node in callee.body.nodes.values()}
    is_bound = any(op.signature is None or makes_resource(op) for op in ops)
    needs_xla = copying.holds_transitively(context, callee.name, _has_xla_only_op)
    return not (is_bound or needs_xla or _may_have_dead_nodes(context, callee))


def _has_xla_only_op(context: Context, name: str) -> tuple[bool, list[str]]:
    """Follows gradients too, as a SymbolicGradient runs one that no node names."""
    module = context.workspace.module
    names = module.functions[name].references()
    reached = [*names, *(module.gradients.get(each, "") for each in names)]
    needs = {requirement(op) for op in names if op not in module.functions}
    return Requirement.XLA in needs, [each for each in reached if each in module.functions]


@copying.memoized
def _holds_custom_gradient(context: Context, function: Function) -> bool:
    """Whether it has a saved custom gradient, which captures tensors of this very function."""
    nodes = function.body.nodes.values() if function.body is not None else ()
    ops = (node.op for node in nodes if "_gradient_op_type" in node.op.attrs)
    return any(map(context.workspace.role_of, ops))


def copyable_callee(context: Context, call: Node) -> Function | None:
    """Return the called function, if a copy of its body can replace it."""
    assert isinstance(call.op, Call)
    callee = context.workspace.module.functions.get(call.op.callee.name)
    if callee is None or callee.body is None or is_boundary(context, call, callee):
        return None
    fits = (len(callee.arguments), len(callee.results)) == (len(call.inputs), len(call.outputs))
    is_moved = _can_move(context, callee)
    return callee if fits and (is_moved or not copying.has_private_state(context, callee)) else None


def _can_move(context: Context, callee: Function) -> bool:
    """Whether the body can move to its only call site, taking its state along.

    It may hold no unknown op: outside a function, its outputs have numbers that we do not know.
    """
    workspace = context.workspace
    is_last_call = workspace.options.freeze and workspace.call_sites()[callee.name] == 1
    return is_last_call and all(node.op.signature for node in callee.graph.nodes.values())


def should_inline(context: Context, call: Node, callee: Function) -> bool:
    """Decide whether to inline a call of a copyable function, and reserve the room for it."""
    is_forced = context.aggressive or context.workspace.options.freeze
    if reads_mutable(call) or (is_marked(call, callee, "_noinline") and not is_forced):
        return False
    # An exported function stays in the file whatever we do, so its body would be there twice.
    if callee.name in context.workspace.module.exported:
        return False
    if _may_have_dead_nodes(context, callee) or _has_unawaited_effect(context, callee):
        return False
    if copying.reserve_growth(context, callee, prefix=inlining.scope_of(call)):
        return True
    if context.workspace.options.freeze:
        context.workspace.warn(
            "the frozen graph still holds calls, as inlining them all would add more than "
            + scaled(copying.growth_budget(context.workspace), "B")
        )
    return False


@copying.memoized
def _may_have_dead_nodes(context: Context, function: Function) -> bool:
    return any(node.op.effect is Effect.FLOW for node in function.graph.nodes.values())


@copying.memoized
def _has_unawaited_effect(context: Context, function: Function) -> bool:
    """Whether no result depends on some effect, here or in a nested branch or loop.

    A call runs such an effect, but TensorFlow may prune it once it has lowered an If or While.
    """
    awaited = ancestors([*function.results, *function.control_results])
    writers = [node for node in function.graph.nodes.values() if node.op.effect is Effect.WRITES]
    nested = [name for node in writers for name in node.op.functions]
    return not awaited.issuperset(writers) or may_lose_effect(context, nested)


def may_lose_effect(context: Context, names: list[str]) -> bool:
    """Whether one of these functions, if lowered, has an effect that runs only for some results."""
    return any(copying.holds_transitively(context, name, _has_prunable_effect) for name in names)


def _has_prunable_effect(context: Context, name: str) -> tuple[bool, set[str]]:
    """Tell whether some result does not depend on an effect, and list the callees with effects."""
    function = context.workspace.module.functions.get(name)
    if not (function and function.body) or context.workspace.effects.of(name) is not Effect.WRITES:
        return False, set()
    writers = {node for node in function.body.nodes.values() if node.op.effect is Effect.WRITES}
    optional = writers - ancestors(function.control_results)
    results = function.results
    if name in _loop_bodies(context):  # A loop that ends tests a variable that changes.
        pairs = zip(results, function.arguments, strict=False)
        results = [result for result, given in pairs if result.inputs[0].node is not given]
    always_run = not optional or (
        bool(results) and all(optional <= ancestors([each]) for each in results)
    )
    return not always_run, {callee for node in writers for callee in node.op.functions}


def _loop_bodies(context: Context) -> set[str]:
    """The functions that are only ever the body of a While whose condition reads no state."""
    cache = context.workspace.cache
    if _loop_bodies not in cache:
        bodies, others = set[str](), set[str]()
        for op in (op for op in context.workspace.module.ops() if op.functions):
            if isinstance(op, While) and not context.workspace.effects.of(op.cond.name):
                bodies.add(op.body.name)
                others.add(op.cond.name)
            else:
                others.update(op.functions)
        cache[_loop_bodies] = bodies - others
    found: set[str] = cache[_loop_bodies]
    return found
