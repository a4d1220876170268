"""Runs a TPU cluster for all its replicas.

The body is traced once: over a mesh if there is a device for each replica, else batched on one.
Replicas whose inputs differ in shape are traced side by side instead.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from graphwright.executors.xla import staging
from graphwright.executors.xla.arrays import is_known, known
from graphwright.executors.xla.schedule import TpuCluster, TraceSchedule
from graphwright.executors.xla.values import (
    FAILURE,
    REPLICAS,
    Handle,
    NeedsValueError,
    Operand,
    PerReplica,
    Traced,
)
from graphwright.ops.collectives import CrossReplica
from graphwright.ops.random import Sample

if TYPE_CHECKING:
    from graphwright.executors.xla.tracing import Trace

_Replica = tuple[list[Operand], dict[str, Operand]]
"""One replica's arguments and state, or its results and the entries of the state that it wrote."""
_APART = np.array([0, 1 << 20], np.uint32)
"""The offset between two replicas' positions in a stream of random numbers."""


def run(trace: Trace, cluster: TpuCluster, operands: Sequence[Operand]) -> list[Operand]:
    """Trace a cluster for all replicas, and return a `PerReplica` for each of its outputs."""
    count, context = cluster.replicas, trace.context
    if not count:
        raise ValueError("its cluster has no TPUReplicateMetadata with a number of replicas")
    each = [x.parts if isinstance(x, PerReplica) else (x,) * count for x in operands]
    if any(len(parts) != count for parts in each):
        raise ValueError(f"an input of its cluster does not have {count} values")
    schedule = TraceSchedule.of_cluster(cluster)
    called = context.schedules.reachable(schedule)
    counters = [context.schedules.names[node] for node in called if isinstance(node.op, Sample)]
    # Inside, the variables of the first replica stand for each replica's own.
    handles = {x[0].name: [h.name for h in x] for x in each if isinstance(x[0], Handle)}
    starts = []
    for i in range(count):
        state = {name: trace.state.get(names[i]) for name, names in handles.items()}
        state |= {name: trace.state[name] + _APART * np.uint32(i) for name in counters}
        arguments = (parts[0 if isinstance(parts[0], Handle) else i] for parts in each)
        starts.append((list(arguments), state))
    arrays = [x for x in staging.leaves(starts[0]) if isinstance(x, jax.Array)]
    is_op_by_op = bool(arrays) and all(map(is_known, arrays))
    is_one = _are_alike(starts) and not is_op_by_op
    try:
        ends = (_vectorized if is_one else _unrolled)(trace, schedule, starts)
    except NeedsValueError:  # Each replica's own values may be known.
        ends = _unrolled(trace, schedule, starts)
    for i, (_, changes) in reversed(list(enumerate(ends))):  # A shared variable gets the first's.
        for name, value in changes.items():
            if name == FAILURE:
                trace.state[name] = jnp.where(trace.state[name] == 0, value, trace.state[name])
            elif name in handles or not i:
                trace.write(handles[name][i] if name in handles else name, value)
    return [PerReplica(parts) for parts in zip(*(results for results, _ in ends), strict=True)]


def _are_alike(starts: Sequence[_Replica]) -> bool:
    columns = zip(*map(staging.leaves, starts), strict=True)
    return all(len({getattr(x, "shape", None) for x in column}) == 1 for column in columns)


def _forked(trace: Trace, state: dict[str, Operand], number: Operand) -> Trace:
    inner = trace.fork(trace.state | state)
    inner.replica = number
    return inner


def _changes(inner: Trace, before: dict[str, Operand]) -> dict[str, Operand]:
    return {name: x for name, x in inner.state.items() if x is not before.get(name)}


def _vectorized(
    trace: Trace, schedule: TraceSchedule, starts: Sequence[_Replica]
) -> list[_Replica]:
    template = functools.reduce(staging.joined, starts)
    columns = zip(*(staging.carried(template, start) for start in starts), strict=True)
    end_template = None

    def body(number: Traced, *arrays: Traced) -> list[Traced]:
        nonlocal end_template
        arguments, state = staging.filled(template, arrays)
        inner = _forked(trace, state, number)
        before = dict(inner.state)
        end = inner.run(schedule, arguments), _changes(inner, before)
        return staging.carried(end_template := staging.template_of(end), end)

    numbers = jnp.arange(len(starts), dtype=np.int32)
    stacked = _over_replicas(trace, len(starts), body)(numbers, *map(jnp.stack, columns))
    return [staging.filled(end_template, (x[i] for x in stacked)) for i in range(len(starts))]


def _over_replicas(trace: Trace, count: int, body: Callable[..., Any]) -> Any:
    """Map `body` over the first axis of its arguments and results."""
    mesh = trace.context.options.mesh
    if mesh is None or mesh.size != count:
        return jax.vmap(body, axis_name=REPLICAS)

    def on_device(*blocks: Traced) -> list[Traced]:
        return [x[None] for x in body(*(block[0] for block in blocks))]

    def on_mesh(*arrays: Traced) -> list[Traced]:
        rows, everywhere = PartitionSpec(REPLICAS), NamedSharding(mesh, PartitionSpec())
        mapped = jax.shard_map(on_device, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
        return [jax.lax.with_sharding_constraint(x, everywhere) for x in mapped(*arrays)]

    return on_mesh


def _unrolled(trace: Trace, schedule: TraceSchedule, starts: Sequence[_Replica]) -> list[_Replica]:
    inners = [_forked(trace, state, np.int32(i)) for i, (_, state) in enumerate(starts)]
    befores = [dict(inner.state) for inner in inners]
    values = [dict(zip(schedule.parameters, arguments, strict=True)) for arguments, _ in starts]
    for node in schedule.order:
        operands = [[own[value] for value in node.inputs] for own in values]
        if isinstance(node.op, CrossReplica) and is_known(operands[0][1]):
            sent = [jnp.asarray(x) for x, _ in operands]
            results = [[x] for x in node.op.exchange(sent, known(operands[0][1]))]
        else:
            alone = TraceSchedule(tuple(node.inputs), tuple(node.outputs), [node])
            results = [inner.run(alone, own) for inner, own in zip(inners, operands, strict=True)]
        for own, outputs in zip(values, results, strict=True):
            own.update(zip(node.outputs, outputs, strict=True))
    return [
        ([own[value] for value in schedule.results], _changes(inner, before))
        for own, inner, before in zip(values, inners, befores, strict=True)
    ]
