"""The ops around collectives and TPU clusters, and those between the replicas of a cluster."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import lax

from graphwright.executors.xla.table import Site, lowers
from graphwright.executors.xla.values import REPLICAS, Composite, Operand, PerReplica, Traced
from graphwright.ir import Array


@lowers("CollectiveAssignGroupV2")
def assign_group(at: Site, *operands: Array) -> Operand:
    return at.op.run(*operands)


@lowers("CollectiveInitializeCommunicator")
def communicator(_: Site, *operands: Array) -> Composite:
    return Composite(operands)


@lowers("TPUReplicateMetadata", "ShutdownDistributedTPU")
def mark(_: Site) -> None:
    pass


@lowers("TPUCompilationResult", "ConfigureDistributedTPU")
def empty_message(_: Site) -> Array:
    """Report no error and no topology, as JAX looks after its devices."""
    return np.array(b"", object)


@lowers("TPUReplicatedInput")
def enter(at: Site, *each: Operand) -> Operand:
    return each[0] if at["is_packed"] else PerReplica(each)


@lowers("TPUReplicatedOutput")
def leave(at: Site, each: Operand) -> list[Operand]:
    return list(each.parts) if isinstance(each, PerReplica) else [each] * at["num_replicas"]


@lowers("XlaSetDynamicDimensionSize")
def drop_padding(_: Site, x: Traced, axis: int, size: int) -> Traced:
    return lax.slice_in_dim(x, 0, size, axis=axis)


@lowers("XlaReplicaId")
def number(at: Site) -> Operand:
    own = at.trace.replica
    return np.int32(0) if own is None else own


@lowers("CrossReplicaSum", "AllToAll", "CollectivePermute")
def exchange(at: Site, x: Traced, assignment: Array) -> Traced:
    if at.trace.replica is None:
        alone: Traced = at.op.exchange([x], assignment)[0]
        return alone
    if isinstance(at.trace.replica, np.generic):
        raise ValueError("within a function, it needs replicas whose inputs have one shape")
    count = lax.axis_size(REPLICAS)
    if assignment.tolist() == [list(range(count))] and at.op.name == "CrossReplicaSum":
        return lax.psum(x, REPLICAS)
    if assignment.tolist() == [list(range(count))] and at.op.name == "AllToAll":
        return lax.all_to_all(
            x, REPLICAS, at["split_dimension"], at["concat_dimension"], tiled=True
        )
    results = at.op.exchange(list(lax.all_gather(x, REPLICAS)), assignment)
    return jnp.stack(results)[at.trace.replica]
