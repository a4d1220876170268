"""Leaves a loop with just the variables that matter, so that no other has to be exchanged."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from graphwright.analysis.effects import mark_taints
from graphwright.analysis.traversal import closure, skip_identities
from graphwright.ir import Effect, Function, Node, Role, Value
from graphwright.ops.control_flow import Conditional, While
from graphwright.ops.state import ReadVariableOp
from graphwright.passes.loops.while_invariants import add_invariant
from graphwright.passes.sharding.nest import Nest, Port, with_bodies
from graphwright.rewrite import Context, edits

_COUNTERS = 2
"""Python's gradient of a While expects its counter and its limit to come first."""


def hoist_reads(nest: Nest) -> None:
    """Read each variable once, before a loop that writes none."""
    for context in reversed(nest.contexts()):
        for loop in [node for node in context.graph.ordered() if isinstance(node.op, While)]:
            if (bodies := nest.bodies(loop)) and loop.op.effect <= Effect.READS:
                _hoist_reads(nest, context, loop, *bodies)


def _hoist_reads(nest: Nest, context: Context, loop: Node, cond: Function, body: Function) -> None:
    workspace, graph, inner = nest.workspace, context.graph, nest.context_of(body)
    operands, types = list(loop.inputs), [value.type for value in loop.outputs]
    for handle, (_, argument), (returned,), output in nest.ports(loop):
        assert handle and output
        if not handle.is_handle or skip_identities(returned) is not argument:
            continue
        if reads := [user for user in argument.users if isinstance(user.op, ReadVariableOp)]:
            name, start = f"{loop.name}/read", edits.start_controls(context, loop)
            operands += edits.add(context, name, reads[0].op, [handle], start).outputs
            types.append(operands[-1].type)
            invariant = add_invariant(workspace, cond, body, operands[-1].dtype)
            for read in reads:
                edits.replace_with_identity(inner, read, [invariant], list(read.controls))
        for user in list(output.users):
            if edits.accepts_controls(user):
                graph.add_controls(user, [loop])
                graph.replace_input(user, output, handle)
    if len(operands) > len(loop.inputs):
        mark_taints(body.graph, workspace.effects, body.arguments)
        graph.set_op(loop, with_bodies(workspace, loop.op, [cond, body], types))
        graph.set_inputs(loop, operands)


def prune(nest: Nest) -> None:
    """Remove the nodes, loop variables, arguments and results that no kept node needs."""
    holders = {node: nest.ports(node) for node in nest.nodes() if nest.bodies(node)}
    ports = {
        value: port
        for each in holders.values()
        for port in each
        for value in (*port.arguments, port.output)
        if value
    }

    def needs(item: Node | Value) -> Iterator[Node | Value]:
        if isinstance(item, Value):
            yield item.node
            yield from ports[item].values if item in ports else ()
            return
        yield from item.controls
        if item not in holders:
            yield from item.inputs
            yield from (value for value in item.outputs if value in ports)
            return
        yield from item.outputs if item.role & Role.KEPT else ()
        yield from (node for body in nest.bodies(item) for node in body.control_results)
        if isinstance(item.op, While):
            yield from nest.bodies(item)[0].results
            yield from item.outputs[: _COUNTERS if nest.workspace.reloadable else 0]
        else:
            yield item.inputs[0]

    nodes = nest.context.graph.nodes.values()
    roots: list[Node | Value] = [node for node in nodes if node.role & Role.KEPT]
    live = set(closure(roots, needs))
    contexts = nest.contexts()
    for context in reversed(contexts):
        for node in [node for node in context.graph.nodes.values() if node in holders]:
            if node in live:
                _narrow(nest, context, node, [_is_live(port, live) for port in holders[node]])
    for context in contexts:
        function = context.function
        boundary = {*function.arguments, *function.results} if function else set()
        for node in [
            n for n in context.graph.nodes.values() if n not in live and n not in boundary
        ]:
            context.graph.remove(node)


def _is_live(port: Port, live: set[Node | Value]) -> bool:
    return (port.output or port.arguments[0]) in live


def _narrow(nest: Nest, context: Context, node: Node, keeps: list[bool]) -> None:
    if all(keeps):
        return
    bodies, is_conditional = nest.bodies(node), isinstance(node.op, Conditional)
    taken, given = keeps[: len(bodies[0].arguments)], keeps[len(keeps) - len(node.outputs) :]
    for body in bodies:
        body.arguments = list(itertools.compress(body.arguments, taken))
    for body in bodies[not is_conditional :]:
        body.results = list(itertools.compress(body.results, given))
    operands = list(itertools.compress(node.inputs, [True] * is_conditional + taken))
    context.graph.keep_outputs(node, list(itertools.compress(node.outputs, given)))
    types = [value.type for value in node.outputs]
    context.graph.set_op(node, with_bodies(nest.workspace, node.op, bodies, types))
    context.graph.set_inputs(node, operands)
