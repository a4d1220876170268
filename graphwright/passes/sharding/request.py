"""What the user asked to shard: the batch, and the named tensors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from graphwright.formats.linking import split_port
from graphwright.ir import Graph, Node, Role, Symbolic, Value, dtypes
from graphwright.ir.sizes import elements
from graphwright.passes.sharding.batches import dim_of
from graphwright.passes.sharding.name_patterns import matching
from graphwright.passes.sharding.shardings import Sharded
from graphwright.support.errors import InputError


def is_shardable(value: Value) -> bool:
    """Whether collectives can carry a value or its variable, after a cast if need be."""
    dtype = (value.type.held or value.type).dtype.base
    return dtype.kind in ("float", "int", "uint", "bool") and dtype is not dtypes.UINT64


def batch_feeds(fed: Iterable[Node]) -> list[Value]:
    """Find the feeds that have a batch. Of strings, it is split once they have become numbers."""
    values = [value for node in fed for value in node.outputs if value.users and value.type.shape]
    strings = [x for x in values if x.dtype is dtypes.STRING and isinstance(dim_of(x, 0), Symbolic)]
    return _numeric_batch(list(filter(is_shardable, values))) + strings


def _numeric_batch(values: list[Value]) -> list[Value]:
    """Pick those whose first size is unknown, or else those like the largest."""
    # A default, such as an initial state or class weights, need not have the batch's size.
    values = [v for v in values if v.node.op.name != "PlaceholderWithDefault"] or values
    if unsized := [value for value in values if isinstance(dim_of(value, 0), Symbolic)]:
        return unsized
    size = dim_of(max(values, key=lambda value: elements(value.type)), 0) if values else 0
    return [value for value in values if dim_of(value, 0) == size and size not in (0, 1)]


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
            size = dim_of(value, axis % rank)
            is_even = isinstance(size, int) and size and not size % count
            if not is_even and (isinstance(size, int) or value.is_handle):
                raise InputError(
                    f"cannot shard {node.name!r}: axis {axis % rank} has "
                    + (f"the size {size}" if isinstance(size, int) else "an unknown size")
                    + f", which does not divide among {count} replicas"
                )
            found[value] = Sharded(axis % rank)
    return found
