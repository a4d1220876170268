"""The `tf.tpu` API, for graphs. Each function gives a new graph: see docs/tpu.md."""

from graphwright.tpu.computation import XlaOptions
from graphwright.tpu.marking import (
    bfloat16_scope,
    core,
    cross_replica_sum,
    cross_shard_optimizer,
    initialize_system,
    outside_compilation,
    shutdown_system,
)
from graphwright.tpu.replication import Replicated, batch_parallel, replicate, rewrite, shard

__all__ = [
    "Replicated",
    "XlaOptions",
    "batch_parallel",
    "bfloat16_scope",
    "core",
    "cross_replica_sum",
    "cross_shard_optimizer",
    "initialize_system",
    "outside_compilation",
    "replicate",
    "rewrite",
    "shard",
    "shutdown_system",
]
