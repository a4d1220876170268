"""Passes weights into functions in 16 bits, where that is how the functions will read them.

The cast then runs before a loop instead of in it, and a constant is stored at half its size.
"""

from __future__ import annotations

from graphwright.analysis.effects import reads_mutable
from graphwright.ir import DType, Function, FunctionRef, Node, Op, Role, Value, dtypes
from graphwright.ir.traits import ALLOW
from graphwright.ops.control_flow import Conditional, DirectCall, Functional, While
from graphwright.passes.functions import callees, copying
from graphwright.passes.precision import retyping
from graphwright.passes.precision.eligibility import Narrowing
from graphwright.rewrite import LOSSY, Context, Workspace, constant, declare

PASS_WEIGHTS_IN_16_BITS = declare(
    "pass_weights_in_16_bits",
    LOSSY,
    "A weight is cast once, before the loop or call that reads it.",
)


def narrow(context: Context, narrowing: Narrowing) -> None:
    """Give each call, If and While copies of its functions that take their weights in 16 bits."""
    if context.workspace.reloadable:  # Python rebuilds gradients from the saved signatures.
        return
    for node in [node for node in context.graph.nodes.values() if isinstance(node.op, Functional)]:
        functions = _editable_callees(context, node)
        first = isinstance(node.op, Conditional)
        positions = [
            position
            for position, value in enumerate(node.inputs[first:] if functions else ())
            if _is_candidate(node, position, value, narrowing)
            and _is_read_narrow(node, functions, position, narrowing)
        ]
        if positions and copying.reserve_growth(context, *functions):
            _rebuild(context, node, functions, positions, narrowing.dtype)


def _editable_callees(context: Context, node: Node) -> list[Function]:
    workspace, op = context.workspace, node.op
    if node.role & Role.OPAQUE or reads_mutable(node) or isinstance(op, DirectCall):
        return []
    functions = []
    for name in dict.fromkeys(op.functions):
        function = workspace.module.functions.get(name)
        if function is None or function.body is None or name in workspace.effects.recursive:
            return []
        if len(function.arguments) != len(node.inputs) - isinstance(op, Conditional):
            return []
        if name in workspace.module.gradients or copying.has_private_state(context, function):
            return []
        if "f" in op.attrs and callees.is_boundary(context, node, function):
            return []
        functions.append(function)
    return functions


def _is_candidate(node: Node, position: int, value: Value, narrowing: Narrowing) -> bool:
    tensor = constant(value)
    if value.dtype is not dtypes.FLOAT32 or (tensor is not None and narrowing.why_unfit(tensor)):
        return False
    if isinstance(node.op, While):
        return not node.role and not node.outputs[position].users
    return tensor is not None


def _aliases(argument: Node) -> list[Node]:
    """List an argument and the Identity nodes that forward it.

    Freezing leaves one for each read of a variable, as a control output of the function.
    """
    found = [argument]
    for node in found:
        found += [n for n in node.readers() if n.op.name == "Identity" and n.role in (0, Role.KEPT)]
    return found


def _is_read_narrow(node: Node, functions: list[Function], at: int, narrowing: Narrowing) -> bool:
    readers: list[Node] = []
    for function in functions:
        aliases = _aliases(function.arguments[at])
        found = {user: None for copy in aliases for user in copy.readers() if user not in aliases}
        if isinstance(node.op, While) and function.name == node.op.body.name:
            if function.results[at] not in found:
                return False
            del found[function.results[at]]
        readers += found
    return bool(readers) and all(
        narrowing.class_of(reader) is ALLOW and isinstance(narrowing.narrowed(reader), Op)
        for reader in readers
    )


def _rebuild(
    context: Context, node: Node, functions: list[Function], positions: list[int], dtype: DType
) -> None:
    workspace, op = context.workspace, node.op
    renamed = {f.name: _narrowed(workspace, f, op, positions, dtype).name for f in functions}
    attrs = {key: _redirected(value, renamed) for key, value in op.attrs.items()}
    key = "T" if isinstance(op, While) else "Tin"
    attrs[key] = tuple(dtype if i in positions else old for i, old in enumerate(op.attrs[key]))
    new = workspace.effects.annotate(workspace.ops.get(op.name, attrs))
    copying.update_call_sites(workspace, op, [new])
    retyping.retype(context, {node: new})
    context.record(PASS_WEIGHTS_IN_16_BITS, node)


def _redirected(value: object, renamed: dict[str, str]) -> object:
    if type(value) is tuple:
        return tuple(_redirected(item, renamed) for item in value)
    return FunctionRef(renamed[value.name], value.attrs) if type(value) is FunctionRef else value


def _narrowed(
    workspace: Workspace, function: Function, caller: Op, positions: list[int], dtype: DType
) -> Function:
    """Clone a function with 16-bit arguments. It casts them up, which this pass later undoes."""
    copy = copying.clone(workspace, function, str(dtype))
    nodes = [node for position in positions for node in _aliases(copy.arguments[position])]
    if isinstance(caller, While) and function.name == caller.body.name:
        nodes += [copy.results[position] for position in positions]
    changes = {n: workspace.ops.get(n.op.name, {**n.op.attrs, "T": dtype}) for n in nodes}
    retyping.retype(Context(workspace, copy.graph, copy), changes)
    copying.register(workspace, copy)
    return copy
