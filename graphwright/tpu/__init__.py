"""The `tf.tpu` API, for graphs. Each function gives a new graph: see docs/parallel.md."""

from graphwright.tpu.groups import cross_replica_sum, cross_shard_optimizer
from graphwright.tpu.infeed import InfeedQueue
from graphwright.tpu.marking import bfloat16_scope, core, outside_compilation
from graphwright.tpu.options import PaddingSpec, XLAOptions
from graphwright.tpu.replication import Replicated, batch_parallel, replicate, rewrite, shard
from graphwright.tpu.system import initialize_system, shutdown_system

CrossShardOptimizer = cross_shard_optimizer
XlaOptions = XLAOptions

__all__ = [
    "CrossShardOptimizer",
    "InfeedQueue",
    "PaddingSpec",
    "Replicated",
    "XLAOptions",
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
