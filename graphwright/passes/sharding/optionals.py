"""Gives each branch of a conditional its own outputs for what its gradient needs.

TensorFlow has all branches share those outputs, so that one optional may hold an activation or a
weight, and could have no sharding.
"""

from __future__ import annotations

from graphwright.analysis.traversal import skip_identities
from graphwright.ir import Node, Value, dtypes
from graphwright.ops.control_flow import Conditional
from graphwright.passes.functions import copying
from graphwright.passes.sharding.nest import Nest, with_bodies
from graphwright.rewrite import Context, edits


def separate(nest: Nest) -> None:
    """Split each shared optional that only conditionals with the same selector read."""
    for context in nest.contexts():
        for node in [n for n in context.graph.ordered() if isinstance(n.op, Conditional)]:
            for output in list(node.outputs) if nest.bodies(node) else ():
                returned = (body.results[output.index].inputs[0] for body in nest.bodies(node))
                filled = [i for i, value in enumerate(returned) if _is_filled(value)]
                if all(_takes_same_branch(nest, user, node) for user in output.users):
                    for branch in filled[1:]:
                        _move(nest, context, output, branch)


def _is_filled(value: Value) -> bool:
    return skip_identities(value).node.op.name == "OptionalFromValue"


def _takes_same_branch(nest: Nest, user: Node, node: Node) -> bool:
    is_alike = type(user.op) is type(node.op) and len(nest.bodies(user)) == len(nest.bodies(node))
    return is_alike and skip_identities(user.inputs[0]) is skip_identities(node.inputs[0])


def _move(nest: Nest, context: Context, output: Value, branch: int) -> None:
    """Pass what one branch puts into an output through a new one."""
    workspace, node = nest.workspace, output.node
    for number, body in enumerate(nest.bodies(node)):
        empty = edits.add(nest.context_of(body), "none", workspace.ops.get("OptionalNone", {}))
        result, name = body.results[output.index], f"optional_{len(body.results)}"
        copying.add_result(
            workspace, body, name, (result.inputs if number == branch else empty.outputs)[0]
        )
        if number == branch:
            body.graph.set_inputs(result, empty.outputs)
    _update(nest, context, node, [*node.outputs, output])
    for user in list(output.users):
        bodies = nest.bodies(user)
        added = [copying.add_argument(workspace, f, "optional", dtypes.VARIANT) for f in bodies]
        for argument, operand in zip(bodies[branch].arguments, user.inputs[1:], strict=False):
            if operand is output:
                bodies[branch].graph.replace_uses(argument.outputs[0], added[branch])
        _update(nest, context, user, user.outputs)
        context.graph.set_inputs(user, [*user.inputs, node.outputs[-1]])


def _update(nest: Nest, context: Context, node: Node, like: list[Value]) -> None:
    types = [value.type for value in like]
    context.graph.set_op(node, with_bodies(nest.workspace, node.op, nest.bodies(node), types))
