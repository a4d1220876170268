"""Relates the mirrored and sharded variables of a lowered graph to those of the original."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from graphwright.ir import Array, Graph, Node
from graphwright.ops.state import Variable

ORIGINAL = "_graphwright_variable"
SHARD = "_graphwright_shard"
"""The axis, the number of this shard, and how many there are. A mirror does not have it."""
BLOCKS = "_graphwright_blocks"
"""On the Split node that divides a tensor among the replicas."""


class Copy(NamedTuple):
    """Which shard of which variable a node holds. A mirror is the only shard."""

    original: str
    axis: int = 0
    number: int = 0
    shards: int = 1


def copy_of(node: Node) -> Copy | None:
    """Read a variable's annotation, if it has one."""
    original, shard = node.op.attrs.get(ORIGINAL), node.op.attrs.get(SHARD, ())
    if not isinstance(node.op, Variable) or type(original) is not str:
        return None
    return Copy(original, *shard) if type(shard) is tuple and len(shard) in (0, 3) else None


def copies(graph: Graph) -> dict[str, Copy]:
    """Find the annotated variables of a graph, by name."""
    return {name: copy for name, node in graph.nodes.items() if (copy := copy_of(node))}


def whole_dims(node: Node) -> tuple[int | None, ...] | None:
    """Return the declared shape of a variable, or of the variable that it is a shard of."""
    dims, copy = node.op.attr("shape").dims, copy_of(node)
    if dims is None or copy is None:
        return dims  # type: ignore[no-any-return]
    return tuple(
        size and size * copy.shards if i == copy.axis else size for i, size in enumerate(dims)
    )


class ShardedValues(Mapping[str, Array]):
    """The values of all mirrors and shards, cut on demand from those of the originals."""

    def __init__(self, whole: Mapping[str, Array], copies: Mapping[str, Copy]) -> None:
        self._whole = whole
        self._copies = {name: Copy(name) for name in whole}
        self._copies |= {name: copy for name, copy in copies.items() if copy.original in whole}

    def __iter__(self) -> Iterator[str]:
        return iter(self._copies)

    def __len__(self) -> int:
        return len(self._copies)

    def __contains__(self, name: object) -> bool:
        return name in self._copies

    def __getitem__(self, name: str) -> Array:
        copy = self._copies[name]
        value = self._whole[copy.original]
        return value if copy.shards == 1 else np.split(value, copy.shards, copy.axis)[copy.number]


def joined(values: Mapping[str, Array], copies: Mapping[str, Copy]) -> dict[str, Array]:
    """Undo `ShardedValues`. A variable of which some shard is not at hand is left out."""
    shards: dict[Copy, dict[int, Array]] = defaultdict(dict)
    for name, value in values.items():
        copy = copies.get(name, Copy(name))
        shards[copy._replace(number=0)].setdefault(copy.number, value)
    return {
        copy.original: np.concatenate([each[i] for i in sorted(each)], copy.axis)
        if len(each) > 1
        else each[0]
        for copy, each in shards.items()
        if len(each) == copy.shards
    }
