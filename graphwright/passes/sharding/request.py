"""What the user asked to shard: the batch, the named tensors, and the optimizer's state."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from graphwright.formats.linking import split_port
from graphwright.ir import Dim, Effect, Graph, Node, Role, Symbolic, Value, dtypes
from graphwright.ir.sizes import elements
from graphwright.ops.resource_keys import resource_key
from graphwright.ops.state import OptimizerUpdate, Variable
from graphwright.passes.sharding.name_patterns import matching
from graphwright.passes.sharding.rules import strategies_of
from graphwright.passes.sharding.shardings import ANY_SHARDING, Sharded
from graphwright.support.errors import InputError


def is_shardable(value: Value) -> bool:
    """Whether collectives can carry a value or its variable, after a cast if need be."""
    dtype = (value.type.held or value.type).dtype.base
    return dtype.kind in ("float", "int", "uint", "bool") and dtype is not dtypes.UINT64


def dim_of(value: Value, axis: int) -> Dim:
    """Give one size of a value, or of a handle's variable."""
    shape = (value.type.held or value.type).shape
    return shape[axis] if shape and axis < len(shape) else None


def batch_feeds(fed: Iterable[Node], count: int) -> list[Value]:
    """Find the feeds whose first size is unknown, or else those like the largest."""
    values = [v for n in fed for v in n.outputs if v.users and v.type.shape and is_shardable(v)]
    # A default, such as an initial state or class weights, need not have the batch's size.
    values = [v for v in values if v.node.op.name != "PlaceholderWithDefault"] or values
    if unsized := [value for value in values if isinstance(dim_of(value, 0), Symbolic)]:
        return unsized
    if not values:
        raise InputError(
            "auto_parallel needs a numeric feed whose first axis is the batch, and whose rank is "
            "known. --shape states a feed's shape, and --feed cuts the graph at any tensor"
        )
    largest = max(values, key=lambda value: elements(value.type))
    _require_divisible(largest, 0, count, "split the batch of")
    return [value for value in values if dim_of(value, 0) == dim_of(largest, 0)]


def annotated(graph: Graph, shards: Mapping[str, int], count: int) -> dict[Value, Sharded]:
    """Resolve the `--shard` patterns to values, or raise `InputError`."""
    found = {}
    for pattern, axis in shards.items():
        port = split_port(pattern)[1]
        # Other nodes that the pattern matches by now were made by passes.
        for node in (node for node in matching(graph, pattern) if node.role & Role.PINNED):
            value = node.outputs[port] if port < len(node.outputs) else None
            rank = None if value is None else (value.type.held or value.type).rank
            if value is None or rank is None or not is_shardable(value):
                raise InputError(f"cannot shard {node.name!r}: it is no tensor of known rank")
            if not -rank <= axis < rank:
                raise InputError(f"cannot shard {node.name!r}: it has no axis {axis}")
            _require_divisible(value, axis % rank, count, "shard")
            found[value] = Sharded(axis % rank)
    return found


def _require_divisible(value: Value, axis: int, count: int, verb: str) -> None:
    size = dim_of(value, axis)
    if isinstance(size, int) and (size % count or not size):
        raise InputError(
            f"cannot {verb} {value.node.name!r}: axis {axis} has the size {size}, "
            f"which does not divide among {count} replicas"
        )


def with_slots(graph: Graph, shards: dict[Value, Sharded], hosted: Mapping[Node, str]) -> None:
    """Add to `shards` the optimizer's slots and the aliases of each sharded variable."""
    groups = _update_groups(graph)
    for value, sharding in list(shards.items()):
        if not isinstance(value.node.op, Variable):
            continue
        for variable in groups[value.node]:
            if variable in hosted:
                raise InputError(f"cannot shard {variable.name!r}: {hosted[variable]}")
            if user := _blocker(variable, sharding):
                raise InputError(
                    f"cannot shard {variable.name!r} on axis {sharding.axis}: "
                    f"{user.name!r} ({user.op.name}) needs all of that axis"
                )
            if shards.setdefault(variable.outputs[0], sharding) != sharding:
                raise InputError(
                    f"cannot shard {value.node.name!r} and {variable.name!r} on different axes: "
                    "they are updated together"
                )


def trained_variables(
    graph: Graph, batch: Iterable[Value], hosted: Mapping[Node, str], count: int
) -> dict[Value, Sharded]:
    """Shard each variable that the batch updates, on the first axis that allows it."""
    reached = {value.node for value in batch}
    for node in graph.ordered():
        if any(value.node in reached for value in node.inputs):
            reached.add(node)
    found: dict[Value, Sharded] = {}
    for variable, group in _update_groups(graph).items():
        value = variable.outputs[0]
        writers = (user for user in value.users if user.op.effect is Effect.WRITES)
        if variable in hosted or not is_shardable(value) or reached.isdisjoint(writers):
            continue
        for axis, size in enumerate((value.type.held or value.type).shape or ()):
            is_even = isinstance(size, int) and size and not size % count
            if is_even and not any(_blocker(each, Sharded(axis)) for each in group):
                found[value] = Sharded(axis)
                break
    return found


def _update_groups(graph: Graph) -> dict[Node, list[Node]]:
    """Group each variable with its aliases and its optimizer's slots."""
    variables = [node for node in graph.nodes.values() if isinstance(node.op, Variable)]
    groups = {node: [node] for node in variables}
    first: dict[object, Node] = {}
    pairs = [(first.setdefault(resource_key(node), node), node) for node in variables]
    for node in graph.nodes.values():
        if isinstance(node.op, OptimizerUpdate):
            taken = zip(node.inputs, node.op.input_dtypes, strict=False)
            written = [x.node for x, t in taken if t.is_handle]
            pairs += [(written[0], x) for x in written if x in groups and written[0] in groups]
    for a, b in pairs:
        if groups[a] is not groups[b]:
            joined = groups[a] + groups[b]
            groups.update(dict.fromkeys(joined, joined))
    return groups


def _blocker(variable: Node, sharding: Sharded) -> Node | None:
    """Find a user of the variable itself, not just of its value, that cannot work on a shard."""
    aliases = [variable.outputs[0]]
    for value in aliases:
        for user in value.users:
            position = user.inputs.index(value)
            if not (value.dtype is dtypes.RESOURCE or user.op.input_dtypes[position].is_ref):
                continue
            taken = {strategy.takes[position] for strategy in strategies_of(user)}
            if taken.isdisjoint((sharding, ANY_SHARDING)):
                return user
            if not position and any(dtype.is_ref for dtype in user.op.output_dtypes):
                aliases.append(user.outputs[0])
    return None
