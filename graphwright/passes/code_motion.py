"""Moves work that only one branch of an If or Case needs into that branch."""

from __future__ import annotations

from collections import Counter

from graphwright.analysis.effects import reads_mutable
from graphwright.ir import Function, FunctionRef, Node, Op, Taint, Value
from graphwright.ops.control_flow import Conditional, If
from graphwright.ops.sources import Const
from graphwright.passes.functions import copying, resolution
from graphwright.passes.loops.hoisting import is_plain_identity, is_small_constant
from graphwright.rewrite import EXACT, Context, Workspace, declare

SINK_INTO_BRANCH = declare(
    "sink_into_branch", EXACT, "Work that only one branch of an If or Case needs moves into it."
)

Region = dict[Node, None]


def run(context: Context) -> None:
    """Sink each conditional's exclusive operands into copies of its branches."""
    for node in [n for n in context.graph.nodes.values() if isinstance(n.op, Conditional)]:
        context.check_time()
        branches = copying.copyable_callees(context, node, len(node.inputs) - 1)
        regions = [_needed_only_by(branch, branches, node) for branch in branches]
        is_wanted = any(regions) and context.allows(SINK_INTO_BRANCH)
        if is_wanted and copying.reserve_growth(context, *branches):
            _sink(context, node, branches, regions)


def _needed_only_by(branch: Function, branches: list[Function], conditional: Node) -> Region:
    """Find the nodes whose results reach only this branch, in reverse topological order."""
    others = [other.arguments for other in branches if other is not branch]
    pending = []
    for i, (value, own) in enumerate(zip(conditional.inputs[1:], branch.arguments, strict=True)):
        is_shared = any(each[i].has_readers or each[i].control_successors for each in others)
        if own.has_readers and not own.control_successors and not is_shared:
            pending.append(value)
    reads = Counter[Node]()
    region: Region = {}
    for value in pending:
        reads[node := value.node] += 1
        is_last_read = reads[node] == sum(sum(v.users.values()) for v in node.outputs)
        if is_last_read and _is_movable(node, conditional):
            region[node] = None
            pending += node.inputs
    is_trivial = all(isinstance(n.op, Const) or is_plain_identity(n) for n in region)
    return {} if is_trivial else region


def _is_movable(node: Node, conditional: Node) -> bool:
    op = node.op
    if op.effect or op.functions or node.role or node.controls or node.control_successors:
        return False
    if node.taints & Taint.MUTABLE or reads_mutable(node) or "_class" in op.attrs:
        return False
    touches_handle = any(value.dtype.is_container for value in (*node.inputs, *node.outputs))
    return node.device == conditional.device and not touches_handle


def _sink(context: Context, node: Node, branches: list[Function], regions: list[Region]) -> None:
    workspace, (selector, *old) = context.workspace, node.inputs
    moved = {each: None for region in regions for each in region}
    staying = [value for value in old if value.node not in moved]
    read = (value for each in moved for value in each.inputs if value.node not in moved)
    added = [v for v in dict.fromkeys(read) if v not in staying and not _is_copied(v)]
    copies = [
        _rebuilt(workspace, branch, region, old, moved, added)
        for branch, region in zip(branches, regions, strict=True)
    ]
    op = _with_branches(workspace, node.op, copies, [*staying, *added])
    resolution.retarget(context, node, op, [selector, *staying, *added], list(node.controls))
    context.record(SINK_INTO_BRANCH, *moved)


def _is_copied(value: Value) -> bool:
    """Whether to clone the value into the branch: a compiler needs axes and sizes as constants."""
    return is_small_constant(value) and not value.node.controls


def _rebuilt(
    workspace: Workspace,
    branch: Function,
    region: Region,
    old: list[Value],
    moved: Region,
    added: list[Value],
) -> Function:
    """Copy a branch with its region inside. It takes the operands that stay, then `added`."""
    copy = copying.clone(workspace, branch, "sunk")
    graph, passed = copy.graph, list(zip(old, copy.arguments, strict=True))
    inside = {value: argument.outputs[0] for value, argument in passed if value.node not in moved}
    copy.arguments = [argument for value, argument in passed if value.node not in moved]
    for value in added:
        inside[value] = copying.add_argument(workspace, copy, "operand", value.dtype)
    for node in reversed(region):
        for value in node.inputs:
            if value not in inside:
                inside[value] = graph.add(value.node.name, value.node.op).outputs[0]
        clone = graph.add(node.name, node.op, [inside[value] for value in node.inputs])
        inside.update(zip(node.outputs, clone.outputs, strict=True))
    for value, argument in passed:
        if value.node in region:
            graph.replace_uses(argument.outputs[0], inside[value])
        if value.node in moved:
            graph.remove(argument)
    copying.register(workspace, copy)
    return copy


def _with_branches(
    workspace: Workspace, op: Op, branches: list[Function], operands: list[Value]
) -> Op:
    references = tuple(FunctionRef(branch.name) for branch in branches)
    attrs: dict[str, object] = {"Tin": tuple(value.dtype for value in operands)}
    if isinstance(op, If):
        attrs["then_branch"], attrs["else_branch"] = references
    else:
        attrs["branches"] = references
    return workspace.op_like(op, _read_only_resource_inputs=None, **attrs)
