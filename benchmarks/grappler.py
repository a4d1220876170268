"""Grappler doing the same job. As a program, it is the peer of `graphwright optimize`:

python -m benchmarks.grappler INPUT OUTPUT FETCH...
"""

import contextlib
import sys
from pathlib import Path

import tensorflow as tf
from tensorflow.core.protobuf.device_properties_pb2 import NamedDevice
from tensorflow.python.grappler import _pywrap_tf_optimizer, cluster

v1 = tf.compat.v1
_AMPERE = {"architecture": "8", "cuda": "12000", "cudnn": "9000"}


def prepare(data, fetches, aggressive=False, **settings):
    """A function that optimizes the serialized graph and returns it serialized."""
    meta = v1.MetaGraphDef()
    meta.graph_def.ParseFromString(data)
    meta.collection_def["train_op"].node_list.value.extend(fetches)
    config = v1.ConfigProto()
    options = config.graph_options.rewrite_options
    options.MergeFrom(type(options)(**settings))
    if aggressive:
        options.constant_folding = options.arithmetic_optimization = options.AGGRESSIVE
        options.shape_optimization = options.dependency_optimization = options.AGGRESSIVE
    request = config.SerializeToString(), meta.SerializeToString()

    def optimize(machine):
        call = _pywrap_tf_optimizer.TF_OptimizeGraphSerialized
        return call(machine.tf_cluster, *request, False, "graph", False)

    return optimize


@contextlib.contextmanager
def machine(with_gpu=False):
    """Grappler needs only a description of a GPU."""
    devices = [
        NamedDevice(name="/CPU:0", properties={"type": "CPU"}),
        NamedDevice(name="/GPU:0", properties={"type": "GPU", "environment": _AMPERE}),
    ]
    local = cluster.Cluster(devices=devices if with_gpu else None)
    try:
        yield local
    finally:
        local.Shutdown()


if __name__ == "__main__":
    source, output, *names = sys.argv[1:]
    with machine() as local:
        Path(output).write_bytes(prepare(Path(source).read_bytes(), names)(local))
