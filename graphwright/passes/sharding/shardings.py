"""How a value is distributed over the replicas, and the strategies by which an op runs there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphwright.ir import Value
from graphwright.ops.families import ADD, Combiner


class Sharding:
    """How a value is distributed over the replicas."""


@dataclass(frozen=True)
class Replicated(Sharding):
    """Each replica has all of it."""


@dataclass(frozen=True)
class Sharded(Sharding):
    """Replica i has the i-th block. A handle or a list has the sharding of what it holds."""

    axis: int


@dataclass(frozen=True)
class Partial(Sharding):
    """Each replica has a partial result, and an all-reduce gives the value."""

    merge: Combiner = ADD


@dataclass(frozen=True)
class ShardShape(Sharding):
    """The shape of a value that is sharded on this axis: each replica has that of its shard."""

    axis: int


@dataclass(frozen=True)
class ReserveSpace(Sharding):
    """What each replica's batch normalization hands to its own gradient, and to nothing else."""

    is_by_channel: bool = False


@dataclass(frozen=True)
class OnHost(Sharding):
    """It exists once, outside the replicas."""


@dataclass(frozen=True)
class AnySharding(Sharding):
    """Stands for an operand of which any sharding will do."""


REPLICATED, PARTIAL_SUM, HOST = Replicated(), Partial(), OnHost()
RESERVE, CHANNEL_RESERVE, ANY_SHARDING = ReserveSpace(), ReserveSpace(True), AnySharding()


class Strategy(NamedTuple):
    """One way to run an op: the shardings that it takes, and those that it then gives."""

    takes: Sequence[Sharding]
    gives: Sequence[Sharding]
    build: Callable[..., Value | Sequence[Value]] | None = None
    """Builds the results from a `ReplicaBuilder` and the operands. By default the op is copied."""
    needs_equal_blocks: bool = False
    needs_rows: bool = False
    """The op's kernels cannot be trusted with an empty batch."""
