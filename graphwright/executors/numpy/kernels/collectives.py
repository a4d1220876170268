"""Collective ops. Each member leaves its tensor at a meeting, and waits for the last to come."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from graphwright.analysis.collectives import Seat, device_rank, seat_by_communicator
from graphwright.executors.numpy.kernels.table import kernel, sited
from graphwright.executors.numpy.state import Site, Suspendable
from graphwright.ir import Array, Op
from graphwright.ops.collectives import Collective
from graphwright.ops.registry import CLASSES


@dataclass(eq=False)
class _Meeting:
    size: int | None
    agreement: tuple[Any, ...]
    tensors: dict[tuple[Any, ...], Array | None] = field(default_factory=dict)
    results: dict[tuple[Any, ...], Array] = field(default_factory=dict)
    """Both by rank."""


@kernel("CollectiveInitializeCommunicator")
def communicator(_: Op, key: Array, rank: Array, size: Array) -> tuple[int, int, int]:
    return key.item(), rank.item(), size.item()


def _seat(site: Site, op: Collective, operands: list[Any]) -> Seat:
    if (handle := op.setting("communicator", operands)) is not None:
        key, rank, size = handle
        return seat_by_communicator(key, rank, size, operands[2])
    group, size, key = (
        int(op.setting(name, operands)) for name in ("group_key", "group_size", "instance_key")
    )
    return Seat(group, size, key, device_rank(site.node.device or f"cpu:{site.device}"))


@sited(*(name for name, cls in CLASSES.items() if issubclass(cls, Collective)))
def exchange(site: Site, operands: list[Any]) -> Suspendable:
    op = site.node.op
    assert isinstance(op, Collective)
    group, size, key, rank = _seat(site, op, operands)
    meetings = site.state.scratch.setdefault((group, key), [])
    meeting = next((each for each in meetings if rank not in each.tensors), None)
    if meeting is None:
        meetings.append(meeting := _Meeting(size, op.agreement))
    if (meeting.size, meeting.agreement) != (size, op.agreement):
        raise ValueError(f"the members of group {group} disagree about instance {key}")
    meeting.tensors[rank] = operands[0] if op.sends else None
    if len(meeting.tensors) == size:
        meetings.remove(meeting)
        ranks = sorted(meeting.tensors)
        results = op.exchange([meeting.tensors[each] for each in ranks])
        meeting.results = dict(zip(ranks, results, strict=True))
    while not meeting.results:
        yield (
            f"node {site.node.name!r} has {len(meeting.tensors)} of the {size} members "
            f"of group {group}, instance {key}"
        )
    return [meeting.results[rank]]
