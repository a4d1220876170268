"""Runs a case in TensorFlow."""

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
_BATCHES = {"recommender": 16, "training_4_layers": 4, "training_40_layers": 4}
_SMALLEST_VOCABULARY = 1000


def inputs(case):
    graph, draw = v1.GraphDef.FromString(case.path.read_bytes()), np.random.default_rng(0)
    feeds = {}
    for node in graph.node:
        if f"{node.name}:0" in case.feeds:
            _, *shape = (dim.size for dim in node.attr["shape"].shape.dim)
            shape = _BATCHES.get(case.path.stem, 1), *shape
            is_ids = node.attr["dtype"].type == tf.int32
            ids, numbers = draw.integers(0, _SMALLEST_VOCABULARY, shape), draw.normal(size=shape)
            feeds[f"{node.name}:0"] = np.int32(ids) if is_ids else np.float32(numbers)
    return feeds


def session(data, grappler=True, threads=0):
    config = v1.ConfigProto(
        allow_soft_placement=True,
        intra_op_parallelism_threads=threads,
        inter_op_parallelism_threads=threads,
    )
    config.graph_options.rewrite_options.disable_meta_optimizer = not grappler
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(v1.GraphDef.FromString(data), name="")
    return v1.Session(graph=graph, config=config)


def relative_error(got, want):
    pairs = zip(got, want, strict=True)
    return max(float(np.abs(a - b).max() / np.abs(b).max()) for a, b in pairs)
