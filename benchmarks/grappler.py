"""Grappler doing the same job. As a program, it is the peer of `graphwright optimize`:

python -m benchmarks.grappler INPUT OUTPUT FETCH...
"""

import contextlib
import sys
from pathlib import Path

import tensorflow as tf
from tensorflow.python.grappler import _pywrap_tf_optimizer, cluster

v1 = tf.compat.v1


def prepare(data, fetches, aggressive=False):
    """A function that optimizes the serialized graph and returns it serialized."""
    meta = v1.MetaGraphDef()
    meta.graph_def.ParseFromString(data)
    meta.collection_def["train_op"].node_list.value.extend(fetches)
    config = v1.ConfigProto()
    options = config.graph_options.rewrite_options
    if aggressive:
        options.constant_folding = options.arithmetic_optimization = options.AGGRESSIVE
        options.shape_optimization = options.dependency_optimization = options.AGGRESSIVE
    request = config.SerializeToString(), meta.SerializeToString()

    def optimize(machine):
        call = _pywrap_tf_optimizer.TF_OptimizeGraphSerialized
        return call(machine.tf_cluster, *request, False, "graph", False)

    return optimize


@contextlib.contextmanager
def machine():
    local = cluster.Cluster()
    try:
        yield local
    finally:
        local.Shutdown()


if __name__ == "__main__":
    source, output, *names = sys.argv[1:]
    with machine() as local:
        Path(output).write_bytes(prepare(Path(source).read_bytes(), names)(local))
