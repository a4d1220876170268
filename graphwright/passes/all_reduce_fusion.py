"""Merges small all-reduces into larger ones, in the order in which their operands become ready.

Two all-reduces may share a bucket if the longest chain of collectives after each is equally long.
Then neither depends on the other, and merging many such sets at once makes no cycle.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from graphwright.analysis import collectives
from graphwright.analysis.collectives import Contracted, Instance
from graphwright.analysis.conditions import ALWAYS, conditions
from graphwright.analysis.reachability import needed_by
from graphwright.ir import Node, Op, Role, Taint, Value, shapes
from graphwright.ir.sizes import elements, nbytes
from graphwright.ops.collectives import CLUSTER, Communication, MergeableAllReduce
from graphwright.ops.registry import names_of
from graphwright.passes.sharding import ordering
from graphwright.rewrite import EXACT, ROUNDING, Builder, Context, constant, declare, edits

MERGE_ALL_REDUCES = declare(
    "merge_all_reduces",
    EXACT,
    "Small all-reduces become one, of their concatenation.",
    floats=ROUNDING,
)
_MERGEABLE = names_of(MergeableAllReduce)
_MAY_DIFFER = ("instance_key", "_has_manual_control_dependencies", "_gradient_op_type")


def run(context: Context) -> None:
    """Merge the all-reduces of the graph into buckets of up to `bucket_size` bytes."""
    graph, options = context.graph, context.workspace.options
    enabled = set(options.config.scoped_allocator_opts.enable_op or _MERGEABLE)
    for name in sorted(enabled - set(_MERGEABLE)):
        context.workspace.warn(
            f"scoped_allocator_opts has no effect on {name}: it merges {', '.join(_MERGEABLE)}"
        )
    enabled &= set(_MERGEABLE)
    nodes = [node for node in graph.nodes.values() if isinstance(node.op, Communication)]
    if not any(node.op.name in enabled for node in nodes) or not context.allows(MERGE_ALL_REDUCES):
        return
    was_chained = ordering.unchain(context, nodes)
    merged = []
    for similar in _similar_sets(context, enabled):
        for bucket in _buckets(similar, options.bucket_size):
            for members in zip(*(instance.members for instance in bucket), strict=True):
                _merge(context, members)
            merged += [instance.members[0] for instance in bucket]
    if was_chained:
        ordering.chain(context)
    if merged:
        context.record(MERGE_ALL_REDUCES, *merged)


def _similar_sets(context: Context, enabled: set[str]) -> list[list[Instance]]:
    order = context.graph.ordered()
    found = collectives.instances(order)
    for node in order:
        if node.op.name == "CrossReplicaSum" and (rows := constant(node.inputs[1])) is not None:
            found.append(Instance((node.op.attr(CLUSTER), rows), node.name, [node], {1}))
    contracted, fetches, when = Contracted(order, found), needed_by(order), conditions(order)
    heights: dict[Node, int] = {}
    for node in reversed(contracted.order):
        after = (heights.get(successor, 0) for successor in contracted.successors[node])
        heights[node] = max(after, default=0) + isinstance(node.op, Communication)
    uses = Counter((instance.group, instance.key) for instance in found)
    leaders = {instance.members[0]: instance for instance in found}
    sets: dict[Hashable, list[Instance]] = defaultdict(list)
    for instance in (leaders[node] for node in contracted.order if node in leaders):
        members, first = instance.members, instance.members[0]
        is_shared = uses[instance.group, instance.key] > 1
        if not instance.is_complete or instance.is_computed or is_shared:
            continue
        if first.op.name in enabled and all(when[n] == ALWAYS and _is_movable(n) for n in members):
            each = tuple((fetches[node], *_merge_key(node)) for node in members)
            sets[instance.group, heights[first], each].append(instance)
    return list(sets.values())


def _is_movable(node: Node) -> bool:
    x = node.inputs[0]
    if node.role & Role.FED or node.op.attr("wait_for") or x.node.taints & Taint.MUTABLE:
        return False
    return shapes.all_ints(x.type.shape) is not None


def _merge_key(node: Node) -> tuple[Hashable, ...]:
    attrs = frozenset(item for item in node.op.attrs.items() if item[0] not in _MAY_DIFFER)
    return node.op.name, attrs, node.device, tuple(node.inputs[4:])  # The last are ordering tokens.


def _buckets(similar: list[Instance], limit: int) -> list[list[Instance]]:
    buckets: list[list[Instance]] = [[]]
    size = 0
    for instance in similar:
        own = nbytes(instance.members[0].inputs[0].type)
        if own >= limit:
            continue
        if size + own > limit:
            buckets.append([])
            size = 0
        buckets[-1].append(instance)
        size += own
    return [bucket for bucket in buckets if len(bucket) > 1]


class _InheritingBuilder(Builder):
    """A builder that gives constants, too, the attributes which name a node's cluster."""

    def apply(self, op: Op, *inputs: Value) -> Value:
        attrs = {**edits.inherited_attrs(self.root.op), **op.attrs}
        return super().apply(self.context.workspace.ops.get(op.name, attrs), *inputs)


def _merge(context: Context, nodes: Sequence[Node]) -> None:
    """Replace one device's all-reduces by one, on their operands laid end to end."""
    first, b = nodes[0], _InheritingBuilder(context, nodes[0])
    sizes = [shapes.all_ints(node.inputs[0].type.shape) or () for node in nodes]
    lengths = b.indices([elements(node.inputs[0].type) for node in nodes])
    flat, axis = b.indices([-1]), b.indices(0)
    joined = b.ConcatV2([b.Reshape(node.inputs[0], flat) for node in nodes], axis)
    reduced = b.apply(first.op, joined, *first.inputs[1:])
    context.graph.add_controls(reduced.node, [c for node in nodes for c in node.controls])
    parts = b.SplitV(reduced, lengths, axis, num_split=len(nodes)).node.outputs
    for node, part, shape in zip(nodes, parts, sizes, strict=True):
        attrs = {**edits.inherited_attrs(node.op), "T": part.dtype}
        reshape = context.workspace.ops.get("Reshape", attrs)
        edits.replace_op(context, node, reshape, [part, b.indices(shape)], ())
