"""Lowers a network to replicas, and has it run beside the original."""

import numpy as np
import tensorflow as tf

import graphwright
from tests.support.executors import assert_agree
from tests.support.graphs import feed, noise, v1

RUNNERS = {"cpu": "stock", "gpu": "numpy", "tpu": "xla"}


def batch(name, *shape, rows=8, static=False):
    value = noise(sum(map(ord, name)), rows, *shape)
    return feed(name, value, shape="static" if static else (None, *shape))


def ids(name, below, *shape, rows=8):
    value = np.random.default_rng(below).integers(0, below, (rows, *shape))
    return feed(name, value, np.int32, shape=(None, *shape))


def lowered(
    network, count=2, target="cpu", buckets=False, split_batch=True, config=None, **options
):
    settings = {
        "auto_parallel": {"enable": split_batch, "num_replicas": count},
        "scoped_allocator_optimization": "ON" if buckets else "OFF",
    }
    return network.optimized(
        settings | (config or {}), target=target, trust_shapes=False, **options
    )


def stock_session(graph_def, devices=4, ring_order=(), **rewrites):
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
    config = v1.ConfigProto(device_count={"CPU": devices}, operation_timeout_in_ms=60_000)
    for name, value in ({"disable_meta_optimizer": True} | rewrites).items():
        setattr(config.graph_options.rewrite_options, name, value)
    config.gpu_options.experimental.collective_ring_order = ",".join(map(str, ring_order))
    return v1.Session(graph=graph, config=config)


def steps(runner, graph_def, network, count=2):
    return answers(runner, graph_def, network, [network.feeds] * count)


def agrees(network, optimized, runner="stock", sizes=(8, 5, 1)):
    """On the first rows of the feeds, for batches that divide, do not, and leave replicas idle."""
    shapes = {f"{n.name}:0": n.attr["shape"].shape for n in network.graph_def.node if not n.input}
    are_open = {name: shapes[name].dim[0].size < 0 for name in network.feeds}
    batches = [
        {name: x[:rows] if are_open[name] else x for name, x in network.feeds.items()}
        for rows in (sizes if any(are_open.values()) else sizes[:1])
    ]
    assert_agree(
        answers(runner, optimized.graph_def, network, batches),
        answers("stock", network.graph_def, network, batches),
    )


def answers(runner, graph_def, network, batches):
    """The fetched values of each step. `runner` is an executor, or "stock" for plain TensorFlow."""
    if runner == "stock":
        with stock_session(graph_def) as session:
            session.run(network.init)
            return [np.array(x) for feeds in batches for x in session.run(network.fetches, feeds)]
    runtime = graphwright.Runtime(runner, absent_device="silent")
    with runtime.load(graph_def, initializers=network.init) as session:
        return [np.array(x) for feeds in batches for x in session.run(feeds, network.fetches)]


def trained(executor, graph_def, network, count):
    """Also gives the variables afterwards."""
    runtime = graphwright.Runtime(executor, absent_device="silent")
    with runtime.load(graph_def, initializers=network.init) as session:
        runs = [session.run(network.feeds, network.fetches) for _ in range(count)]
        return [np.array(x) for run in runs for x in run], session.variables()


def on_first(optimized, op):
    """The first replica's nodes of this op."""
    return [n for n in optimized.graph_def.node if n.op == op and n.device.endswith(":0")]


def skipped(optimized):
    return next(entry for entry in optimized.report.passes if entry.name == "autoparallel").skipped


def decoder_step(layers=1, optimizer=None):
    """A transformer with an embedding, whose gradient is sparse."""
    from benchmarks import freezing, models

    freezing.reseed()
    tokens = ids("ids", 2000, 8)
    logits = models.decoder(tokens, tf.Variable, 16, layers, 8)
    return after_update(tf.nn.sparse_softmax_cross_entropy_with_logits(tokens, logits), optimizer)


def after_update(losses, optimizer=None, updates=()):
    loss = tf.reduce_mean(losses)
    step = (optimizer or v1.train.MomentumOptimizer(0.05, 0.9)).minimize(loss)
    with tf.control_dependencies([step, *updates]):
        return tf.identity(loss)


def convolutional_step(fused=True, static=False):
    x, updates = batch("images", 6, 6, 3, static=static), []
    labels = batch("labels", 4, static=static)
    for layer in range(2):
        x = tf.nn.conv2d(x, tf.Variable(noise(layer, 3, 3, x.shape[-1], 4)), 1, "SAME")
        gain, offset = (tf.Variable(noise(seed + layer, 4) / 4 + seed % 2) for seed in (11, 20))
        moving = [tf.Variable(np.ones(4, np.float32), trainable=False) for _ in range(2)]
        if fused:
            x, *new = v1.nn.fused_batch_norm(x, gain, offset, *moving, exponential_avg_factor=0.25)
        else:
            new = tf.nn.moments(x, [0, 1, 2])
            x = tf.nn.batch_normalization(x, *new, offset, gain, 1e-3)
        updates += [v.assign(n) for v, n in zip(moving, new, strict=True)]
        x = (tf.nn.max_pool2d if layer else tf.nn.avg_pool2d)(tf.nn.relu(x), 2, 2, "SAME")
    logits = tf.nn.bias_add(
        tf.reshape(x, [-1, 16]) @ tf.Variable(noise(5, 16, 4)), tf.Variable(noise(6, 4))
    )
    return after_update(tf.square(logits - labels), updates=updates)
