"""Moves arrays between devices, which may belong to other processes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from graphwright.executors.xla.values import REPLICAS, Traced
from graphwright.ops.collectives import AllReduce, Collective, Exchange

Location: TypeAlias = Any
"""A JAX device, or None for a value that each process holds on its own first device."""


def is_local(location: Location) -> bool:
    """Whether this process holds what is at this location."""
    return location is None or location.process_index == jax.process_index()


def moved(x: Traced, like: Any, source: Location, target: Location, local_device: Any) -> Traced:
    """Transfer an array. Every process calls this; one that lacks it gives or gets None."""
    is_within = source is None or (target and target.process_index == source.process_index)
    if jax.process_count() > 1 and not is_within:
        own = np.asarray(x) if is_local(source) else np.zeros(like.shape, like.dtype)
        x = multihost_utils.process_allgather(own)[source.process_index]
    return jax.device_put(x, target or local_device) if is_local(target) else None


def exchanger(
    op: Collective, devices: Sequence[Any], sender: int, like: Any
) -> Callable[..., list[Traced]]:
    """Compile a collective. It maps one array for each device, None if that is remote."""
    rows, *row = like.shape or (1,)
    sharding, program = _program(op.equivalent, tuple(devices), sender)
    local = [i for i, device in enumerate(devices) if is_local(device)]

    def exchange(*arrays: Traced) -> list[Traced]:
        own = [arrays[i] if like.shape else arrays[i][None] for i in local]
        whole = jax.make_array_from_single_device_arrays((len(devices) * rows, *row), sharding, own)
        blocks = {shard.device: shard.data for shard in program(whole).addressable_shards}
        return [x if x is None or like.shape else x[0] for x in map(blocks.get, devices)]

    return exchange if local else lambda *_: [None] * len(devices)


@functools.lru_cache(maxsize=256)
def _program(op: Collective, devices: tuple[Any, ...], sender: int) -> tuple[Any, Any]:
    def on_device(x: Traced) -> Traced:
        if op.kind is Exchange.ALL_GATHER:
            return lax.all_gather(x, REPLICAS, tiled=True)
        if op.kind is Exchange.ALL_TO_ALL:
            return lax.all_to_all(x, REPLICAS, 0, 0, tiled=True)
        if op.kind is Exchange.BROADCAST:
            return lax.all_gather(x, REPLICAS)[sender]
        assert isinstance(op, AllReduce)
        if op.merge != "Add":  # XLA has no product, and its extremes may drop a NaN.
            results = op.exchange(list(lax.all_gather(x, REPLICAS)))
            return jnp.stack(results)[lax.axis_index(REPLICAS)]
        is_whole = op.kind is Exchange.ALL_REDUCE
        total = lax.psum(x, REPLICAS) if is_whole else lax.psum_scatter(x, REPLICAS, tiled=True)
        return op.finished(total, len(devices))

    mesh, rows = Mesh(np.array(devices), (REPLICAS,)), PartitionSpec(REPLICAS)
    mapped = jax.shard_map(on_device, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    return NamedSharding(mesh, rows), jax.jit(mapped)
