"""Collective ops. Each member leaves its tensor at a rendezvous, and suspends until all have."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from graphwright.analysis.collectives import Membership, communicator_membership
from graphwright.analysis.devices import device_rank
from graphwright.executors.numpy.kernels.table import kernel, stateful_kernel
from graphwright.executors.numpy.state import KernelContext, Suspendable
from graphwright.ir import Array, Op
from graphwright.ops import names_of
from graphwright.ops.collectives import Collective


@dataclass(eq=False)
class _Rendezvous:
    size: int | None
    agreement: tuple[Any, ...]
    tensors: dict[tuple[Any, ...], Array | None] = field(default_factory=dict)
    results: dict[tuple[Any, ...], Array] = field(default_factory=dict)
    """Both by rank."""


@kernel("CollectiveInitializeCommunicator")
def _communicator(_: Op, key: Array, rank: Array, size: Array) -> tuple[int, int, int]:
    return key.item(), rank.item(), size.item()


def _membership(context: KernelContext, op: Collective, operands: list[Any]) -> Membership:
    if (handle := op.setting("communicator", operands)) is not None:
        key, rank, size = handle
        return communicator_membership(key, rank, size, operands[2])
    names = "group_key", "group_size", "instance_key"
    group, size, key = (int(op.setting(name, operands)) for name in names)
    return Membership(group, size, key, device_rank(context.node.device or f"cpu:{context.device}"))


@stateful_kernel(*names_of(Collective))
def _exchange(context: KernelContext, operands: list[Any]) -> Suspendable:
    op = context.node.op
    assert isinstance(op, Collective)
    group, size, key, rank = _membership(context, op, operands)
    pending = context.state.scratch.setdefault((group, key), [])
    rendezvous = next((each for each in pending if rank not in each.tensors), None)
    if rendezvous is None:
        pending.append(rendezvous := _Rendezvous(size, op.agreement))
    if (rendezvous.size, rendezvous.agreement) != (size, op.agreement):
        raise ValueError(f"the members of group {group} disagree about instance {key}")
    rendezvous.tensors[rank] = operands[0] if op.sends else None
    if len(rendezvous.tensors) == size:
        pending.remove(rendezvous)
        ranks = sorted(rendezvous.tensors)
        results = op.exchange([rendezvous.tensors[each] for each in ranks])
        rendezvous.results = dict(zip(ranks, results, strict=True))
    while not rendezvous.results:
        yield (
            f"node {context.node.name!r} has {len(rendezvous.tensors)} of the {size} members "
            f"of group {group}, instance {key}"
        )
    return [rendezvous.results[rank]]
