"""Ops through which devices exchange tensors. None is ever folded, merged or moved.

A collective op is one node on each device of a group. A cross-replica op is one node of a TPU
cluster, which stands for all replicas. Both give `exchange` every member's tensor, in rank order.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from graphwright.ir import Array, Computed, Effect, Inferred, Op, ShapeError, TensorType, dtypes
from graphwright.ir.shapes import product, quotient
from graphwright.ir.traits import SUM
from graphwright.ops import indices
from graphwright.ops.families import KeepsShape
from graphwright.ops.numeric import namespace
from graphwright.ops.registry import register

CLUSTER = "_tpu_replicate"
"""The attribute that names the TPU cluster which a node is in."""

_MERGES = {"Add": "add", "Mul": "multiply", "Min": "minimum", "Max": "maximum"}
_SCALAR = TensorType(dtypes.INT32, ())


class Exchange(enum.Enum):
    """The pattern in which an op exchanges tensors."""

    ALL_REDUCE = "all-reduce"
    ALL_GATHER = "all-gather"
    REDUCE_SCATTER = "reduce-scatter"
    ALL_TO_ALL = "all-to-all"
    BROADCAST = "broadcast"
    PERMUTE = "permutation"

    @property
    def op_name(self) -> str:
        """The collective op of this kind whose keys are operands; for a broadcast, the sender."""
        irregular = {"ALL_REDUCE": "Reduce", "ALL_GATHER": "Gather", "BROADCAST": "BcastSend"}
        return f"Collective{irregular.get(self.name) or self.name.title().replace('_', '')}V2"


def _merged(tensors: Sequence[Array], merge: str) -> Any:
    return functools.reduce(getattr(namespace(*tensors), _MERGES[merge]), tensors)


def _shuffled(tensors: Sequence[Array], split_axis: int = 0, concat_axis: int = 0) -> list[Array]:
    xp = namespace(*tensors)
    parts = [_parts(x, len(tensors), split_axis) for x in tensors]
    return [xp.concatenate(column, concat_axis) for column in zip(*parts, strict=True)]


def _parts(x: Array, count: int, axis: int = 0) -> list[Array]:
    if not x.ndim or x.shape[axis] % count:
        raise ShapeError(f"axis {axis} of the shape {list(x.shape)} does not divide by {count}")
    return list(namespace(x).split(x, count, axis))


def _require_alike(tensors: Sequence[Array]) -> None:
    if len(kinds := dict.fromkeys(f"{x.dtype}{list(x.shape)}" for x in tensors)) > 1:
        raise ShapeError(f"the members of the group give {' and '.join(list(kinds)[:2])}")


class Distributed(Op):
    """An op that involves other devices of the session."""

    declared_effect, declared_harmless = Effect.WRITES, True


class Communication(Distributed, KeepsShape):
    """An op that exchanges tensors with other devices."""

    blocks = True
    kind: ClassVar[Exchange]

    @property
    def sends(self) -> bool:
        """Whether the first operand is a tensor for the others."""
        return True


class Collective(Communication):
    """One device's node of a collective that several devices run together."""

    conditioning = SUM  # Also where a communicator is among the operands.

    def setting(self, name: str, operands: Sequence[Any]) -> Any:
        """Read what is an attribute in an op's first version, and an operand in later ones."""
        assert self.signature is not None
        names = [argument.name for argument in self.signature.inputs]
        return operands[names.index(name)] if name in names else self.attr(name)

    @property
    def agreement(self) -> tuple[Any, ...]:
        """What all members of an instance must have in common."""
        return self.kind, self.attr("T")

    def exchange(self, tensors: Sequence[Array | None]) -> list[Array]:
        """Compute each member's result from what all send. None is a member that sends nothing."""
        sent = [x for x in tensors if x is not None]
        _require_alike(sent)
        return self._results(sent, len(tensors))

    def _results(self, sent: list[Array], size: int) -> list[Array]:
        raise NotImplementedError

    @property
    def takes_communicator(self) -> bool:
        """Whether a handle names its group, as in the third version of each op."""
        return dtypes.RESOURCE in self.input_dtypes[1:2]

    def _size(self, operands: Sequence[TensorType]) -> int | None:
        size = self.setting("group_size", operands)
        return indices.only_int(size) if isinstance(size, TensorType) else size


class MergeableAllReduce(Communication):
    """An all-reduce whose group is known from the graph, so that several can become one."""


@register("CollectiveReduceV3")
class AllReduce(Collective):
    """Gives each member the combination of all members' tensors."""

    kind = Exchange.ALL_REDUCE

    @property
    def merge(self) -> str:
        """How the tensors are combined: Add, Mul, Min or Max."""
        return str(self.attr("merge_op") or self.attr("reduction"))

    @property
    def averages(self) -> bool:
        """Whether the result is divided by the size of the group."""
        return bool(self.attr("final_op") == "Div")

    @property
    def agreement(self) -> tuple[Any, ...]:
        return *super().agreement, self.merge, self.averages

    def finished(self, total: Array, size: int) -> Any:
        """Apply the final op to the combined tensor."""
        if not self.averages:
            return total
        divisor = np.asarray(size, total.dtype)
        if self.output_dtypes[0].is_integer:  # TensorFlow's Div rounds towards zero.
            return namespace(total).sign(total) * (abs(total) // divisor)
        return total / divisor

    def _results(self, sent: list[Array], size: int) -> list[Array]:
        return [self.finished(_merged(sent, self.merge), size)] * size


@register("CollectiveReduce", "CollectiveReduceV2")
class _KeyedAllReduce(AllReduce, MergeableAllReduce):
    pass


@register("CollectiveReduceScatterV2")
class ReduceScatter(AllReduce):
    """An all-reduce of which each member gets one block of rows."""

    kind = Exchange.REDUCE_SCATTER

    def infer(self, x: TensorType, *keys: TensorType) -> Inferred:
        size = self._size((x, *keys))
        return x.with_shape(x.shape and (quotient(x.shape[0], size), *x.shape[1:]))

    def _results(self, sent: list[Array], size: int) -> list[Array]:
        return _parts(super()._results(sent, size)[0], size)


@register("CollectiveGather", "CollectiveGatherV2")
class AllGather(Collective):
    """Gives each member the concatenation of all members' tensors."""

    kind = Exchange.ALL_GATHER

    def infer(self, x: TensorType, *keys: TensorType) -> Inferred:
        size = self._size((x, *keys))
        return x.with_shape(x.shape and (product((x.shape[0], size)), *x.shape[1:]))

    def _results(self, sent: list[Array], size: int) -> list[Array]:
        return [namespace(*sent).concatenate(sent)] * size


@register("CollectiveAllToAllV2", "CollectiveAllToAllV3")
class AllToAll(Collective):
    kind = Exchange.ALL_TO_ALL

    def _results(self, sent: list[Array], size: int) -> list[Array]:
        return _shuffled(sent)


@register(*(f"CollectiveBcast{end}{v}" for end in ("Send", "Recv") for v in ("", "V2")))
class Broadcast(Collective):
    """Gives each member the tensor of the one that sends."""

    kind = Exchange.BROADCAST

    @property
    def sends(self) -> bool:
        return "Send" in self.name

    def infer(self, *operands: TensorType) -> Inferred:
        if self.sends:
            return super().infer(*operands)
        shape = indices.as_shape(operands[-1]) if operands else self.attr("shape").dims
        return TensorType(self.attr("T"), shape)

    def _results(self, sent: list[Array], size: int) -> list[Array]:
        if len(sent) != 1:
            raise ValueError(f"a broadcast needs one sender, not {len(sent)}")
        return sent * size

    def forwarded_operands(self, output: int = 0) -> Sequence[int]:
        return (0,) if self.sends else ()


def group_of(assignment: Array, rank: int) -> tuple[int, list[int]]:
    """Find the row of a group assignment that lists this rank, and return its number and itself."""
    for number, row in enumerate(assignment.tolist() if assignment.ndim == 2 else ()):
        if rank in row:
            return number, row
    raise ValueError(f"the group assignment {assignment.tolist()} does not list {rank}")


@register("CollectiveAssignGroupV2")
class AssignGroup(Distributed):
    """Looks up a device's group size and key in a group assignment."""

    blocks = True

    def infer(self, *_: TensorType) -> Inferred:
        return [_SCALAR, _SCALAR]

    def run(self, assignment: Array, index: Array, base_key: Array) -> Computed:
        number, row = group_of(assignment, int(index))
        return [np.array(len(row), np.int32), np.array(base_key + number, np.int32)]


@register("CollectiveInitializeCommunicator")
class Communicator(Distributed):
    """Makes a handle that stands for its operands: a group's key, a rank, and its size."""

    blocks = True


class CrossReplica(Communication):
    """One node of a TPU cluster that exchanges tensors among the replicas."""

    def exchange(self, tensors: Sequence[Array], assignment: Array) -> list[Array]:
        """Compute each replica's result within the groups of this assignment."""
        _require_alike(tensors)
        if assignment.ndim != 2 or sorted(assignment.flat) != list(range(len(tensors))):
            raise ValueError(f"{assignment.tolist()} must list each of {len(tensors)} replicas")
        results: dict[int, Array] = {}
        for row in assignment.tolist():
            results.update(zip(row, self._results([tensors[rank] for rank in row]), strict=True))
        return [results[rank] for rank in range(len(tensors))]

    def _results(self, sent: list[Array]) -> list[Array]:
        raise NotImplementedError


@register()
class CrossReplicaSum(CrossReplica, MergeableAllReduce):
    kind = Exchange.ALL_REDUCE

    def _results(self, sent: list[Array]) -> list[Array]:
        return [_merged(sent, "Add")] * len(sent)


@register("AllToAll")
class CrossReplicaAllToAll(CrossReplica):
    """Splits each replica's tensor, and joins the parts that all send to one replica."""

    kind = Exchange.ALL_TO_ALL
    concat_dimension: int
    split_dimension: int
    split_count: int

    def infer(self, x: TensorType, *_: TensorType) -> Inferred:
        if x.shape is None:
            return None
        shape = list(x.shape)
        shape[self.concat_dimension] = product((shape[self.concat_dimension], self.split_count))
        shape[self.split_dimension] = quotient(shape[self.split_dimension], self.split_count)
        return x.with_shape(tuple(shape))

    def _results(self, sent: list[Array]) -> list[Array]:
        return _shuffled(sent, self.split_dimension, self.concat_dimension)


@register("CollectivePermute")
class Permute(CrossReplica):
    """Sends each replica's tensor to one other."""

    kind = Exchange.PERMUTE

    def exchange(self, tensors: Sequence[Array], assignment: Array) -> list[Array]:
        """Send by pairs of source and target. A replica that is no target gets zeros."""
        sources = {target: tensors[source] for source, target in assignment.tolist()}
        return [sources.get(i, namespace(x).zeros_like(x)) for i, x in enumerate(tensors)]


class ClusterBoundary(Distributed):
    """An op that passes values into the replicas of a TPU cluster, or out of them."""


@register("TPUReplicatedInput")
class ReplicatedInput(ClusterBoundary):
    """Passes one value for each replica into a cluster."""

    def infer(self, *each: TensorType) -> Inferred:
        return functools.reduce(TensorType.join, each)


@register("TPUReplicatedOutput")
class ReplicatedOutput(ClusterBoundary):
    """Passes each replica's value out of a cluster."""

    def infer(self, x: TensorType) -> Inferred:
        return [x.with_shape(x.shape)] * len(self.output_dtypes)


@register()
class XlaSetDynamicDimensionSize(Op):
    """Tells XLA how much of an axis is real. The rest is padding."""

    is_view = True

    def infer(self, x: TensorType, axis: TensorType, size: TensorType) -> Inferred:
        if x.shape is None or (number := indices.only_int(axis)) is None:
            return None
        return x.with_shape(indices.resized(x.shape, number, indices.only_int(size)))


@register("XlaReplicaId")
class ReplicaId(Distributed):
    """Gives the number of the replica that runs it."""

    def infer(self) -> Inferred:
        return _SCALAR
