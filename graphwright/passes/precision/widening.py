"""Converts a model from float16 or bfloat16 to float32.

All graphs of the module change at once, so that functions and tensor lists change with them.
Feeds, fetches, variables and exported functions keep their types, behind casts.
"""

from __future__ import annotations

from graphwright.analysis.calls import CallGraph
from graphwright.ir import Effect, Function, Node, Op, dtypes
from graphwright.ops.binary import AddN
from graphwright.ops.control_flow import DirectCall, Functional
from graphwright.ops.generators import ZerosLike
from graphwright.ops.lists import TensorListOp
from graphwright.ops.numeric import HALF
from graphwright.ops.sources import FunctionBoundary, Identity, IdentityN
from graphwright.passes.precision import retyping
from graphwright.rewrite import LOSSY, Context, Workspace, declare, edits

USE_FLOAT32 = declare("use_float32", LOSSY, "Ops in 16 bits compute in float32.")


def widen_module(main: Context) -> None:
    """Convert the main graph and all functions."""
    workspace = main.workspace
    functions = workspace.module.functions.values()
    inner = (Context(workspace, f.body, f, skipped=main.skipped) for f in functions if f.body)
    contexts = [main, *inner]
    widener = _Widener(workspace, contexts)
    if changed := [node for context in contexts for node in widener.widen(context)]:
        main.record(USE_FLOAT32, *changed)


class _Widener:
    def __init__(self, workspace: Workspace, contexts: list[Context]) -> None:
        self._workspace = workspace
        self._fixed = self._functions_with_fixed_types(contexts)
        self._lists_change = all(
            self._is_list_op(node, context.function)
            for context in contexts
            for node in context.graph.nodes.values()
            if _touches_variant(node)
        )

    def _functions_with_fixed_types(self, contexts: list[Context]) -> set[str]:
        module = self._workspace.module
        calls = CallGraph(module)
        fixed = {*module.exported, *module.gradients, *module.gradients.values()}
        for function in module.functions.values():
            if companions := list(calls.companions(function)):
                fixed.update((function.name, *companions))
            if function.body is None:
                fixed.update((function.name, *calls.callees(function)))
            elif "api_implements" in function.attrs:
                fixed.add(function.name)
        callers = [n for each in contexts for n in each.graph.nodes.values() if n.op.functions]
        for node in callers:
            states_types = isinstance(node.op, Functional) and not isinstance(node.op, DirectCall)
            if not states_types or retyping.is_pinned(self._workspace, node):
                fixed.update(node.op.functions)
        groups = [set(node.op.functions) for node in callers]
        while mixed := [names for names in groups if names & fixed and names - fixed]:
            fixed.update(*mixed)
        return fixed

    def _is_list_op(self, node: Node, function: Function | None) -> bool:
        op = node.op
        if isinstance(op, FunctionBoundary) or op.functions:
            return self._may_change(node, function)
        is_known = isinstance(op, TensorListOp | Identity | IdentityN | AddN | ZerosLike)
        is_seen = retyping.is_pinned(self._workspace, node) or (function is None and node.role)
        return (is_known or op.effect is Effect.FLOW) and not is_seen

    def _may_change(self, node: Node, function: Function | None) -> bool:
        op = node.op
        if isinstance(op, FunctionBoundary):
            return function is not None and function.name not in self._fixed
        if op.functions:
            return self._fixed.isdisjoint(op.functions)
        if op.signature is None or op.reads_bits or retyping.is_pinned(self._workspace, node):
            return False
        is_ref = any(dtype.is_ref for dtype in op.output_dtypes)
        return op.effect in (Effect.NONE, Effect.FLOW) and not is_ref

    def widen(self, context: Context) -> list[Node]:
        changes = {}
        for node in list(context.graph.nodes.values()):
            holds_list = _touches_variant(node)
            if holds_list and self._lists_change:
                context.graph.set_extras(node, None)  # It may spell out the elements' type.
            if (op := self._widened(node.op)) is None:
                continue
            is_list_op = holds_list and not node.op.functions
            if self._may_change(node, context.function) and (self._lists_change or not is_list_op):
                is_seen = context.function is None and op.output_dtypes != node.op.output_dtypes
                changes[edits.detach_name(context, node) if is_seen else node] = op
            elif not node.op.effect and not node.role:
                context.skip(node, "its type is fixed by its meaning or its neighbours")
        retyping.retype(context, changes)
        return list(changes)

    def _widened(self, op: Op) -> Op | None:
        """Give the float32 version of a 16-bit op. A constant follows its readers instead."""
        if op.signature is None or op.name == "Const":
            return None
        attrs = {key: _wide(value) for key, value in op.attrs.items()}
        if attrs == op.attrs:
            return None
        return self._workspace.effects.annotate(self._workspace.ops.get(op.name, attrs))


def _wide(value: object) -> object:
    if type(value) is tuple:
        return tuple(map(_wide, value))
    return dtypes.FLOAT32 if isinstance(value, dtypes.DType) and value in HALF else value


def _touches_variant(node: Node) -> bool:
    return any(value.dtype is dtypes.VARIANT for value in (*node.inputs, *node.outputs))
