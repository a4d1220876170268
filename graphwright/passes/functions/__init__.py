"""Inlines calls, and specializes the functions of those that must stay."""

from __future__ import annotations

from collections import Counter, deque

from graphwright.ir import Role
from graphwright.ops.control_flow import Call
from graphwright.passes.functions import inlining, specialization
from graphwright.rewrite import Context


def run(context: Context) -> None:
    module = context.workspace.module
    if not module.functions:
        return
    calls = deque(node for node in context.graph.nodes.values() if isinstance(node.op, Call))
    if not calls:
        return
    sites: Counter[str] = context.workspace.call_sites()
    while calls:
        context.check_time()
        node = calls.popleft()
        if not node.alive or node.role & (Role.PINNED | Role.FED):
            continue
        specialization.bind_attributes(context, node)
        callee = inlining.callee_of(context, node)
        if callee is None:
            continue
        if inlining.is_safe(context, node, callee) and inlining.pays(context, callee, sites):
            copies = inlining.inline(context, node, callee)
            sites.update(name for copy in copies for name in copy.op.functions)
            calls += (copy for copy in copies if isinstance(copy.op, Call))
            context.fired["inline_call"] += 1
        else:
            specialization.specialize(context, node, callee)
