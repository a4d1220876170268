"""The ops around collectives and TPU clusters, and those between the replicas of a cluster."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import lax

from graphwright.executors.xla.arrays import known
from graphwright.executors.xla.table import Site, lowers, rows
from graphwright.executors.xla.values import REPLICAS, Composite, PerReplica, Traced
from graphwright.ir import Array

rows(
    known,
    CollectiveAssignGroupV2=lambda at, *operands: at.op.run(*operands),
    CollectiveInitializeCommunicator=lambda _, *operands: Composite(operands),
)
rows(
    TPUReplicateMetadata=lambda _: None,
    ShutdownDistributedTPU=lambda _: None,
    TPUReplicatedInput=lambda at, *each: each[0] if at["is_packed"] else PerReplica(each),
    TPUReplicatedOutput=lambda at, x: (
        x.parts if type(x) is PerReplica else [x] * at["num_replicas"]
    ),
    XlaReplicaId=lambda at: np.int32(0) if at.trace.replica is None else at.trace.replica,
)


@lowers("TPUCompilationResult", "ConfigureDistributedTPU")
def empty_message(_: Site) -> Array:
    """Report no error and no topology, as JAX looks after its devices."""
    return np.array(b"", object)


@lowers("XlaSetDynamicDimensionSize")
def _drop_padding(_: Site, x: Traced, axis: int, size: int) -> Traced:
    return lax.slice_in_dim(x, 0, size, axis=axis)


@lowers("CrossReplicaSum", "AllToAll", "CollectivePermute")
def _exchange(at: Site, x: Traced, assignment: Array) -> Traced:
    if at.trace.replica is None:
        return at.op.exchange([x], assignment)[0]
    if isinstance(at.trace.replica, np.generic):
        raise ValueError("within a function, it needs replicas whose inputs have one shape")
    is_one_group = assignment.tolist() == [list(range(lax.axis_size(REPLICAS)))]
    if is_one_group and at.op.name == "CrossReplicaSum":
        return lax.psum(x, REPLICAS)
    if is_one_group and at.op.name == "AllToAll":
        axes = at["split_dimension"], at["concat_dimension"]
        return lax.all_to_all(x, REPLICAS, *axes, tiled=True)
    results = at.op.exchange(list(lax.all_gather(x, REPLICAS)), assignment)
    return jnp.stack(results)[at.trace.replica]
