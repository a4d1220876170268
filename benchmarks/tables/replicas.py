"""A training step on two replicas beside one; and lowering to many."""

import statistics
import time

import numpy as np
import tensorflow as tf

import graphwright
from benchmarks import models
from benchmarks.contest import timed
from benchmarks.display import heading, row
from benchmarks.freezing import normal, tokens

v1 = tf.compat.v1
BATCH, ROUNDS = 64, 21


def lowered(source, count, fetches):
    config = {
        "auto_parallel": {"enable": True, "num_replicas": count},
        "scoped_allocator_optimization": "ON",
    }
    return graphwright.optimize(source, config, fetches=fetches, target="cpu", trust_shapes=True)


def convolutional_training():
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [None, 32, 32, 3], "images")
        for _ in range(4):
            x = tf.nn.conv2d(x, tf.Variable(normal(3, 3, x.shape[-1], 64, scale=0.05)), 1, "SAME")
            gain, offset = tf.Variable(tf.ones(64)), tf.Variable(tf.zeros(64))
            x = tf.nn.relu(v1.nn.fused_batch_norm(x, gain, offset)[0])
        loss = tf.reduce_mean(tf.square(tf.reduce_mean(x, [1, 2]) - 1))
        with tf.control_dependencies([v1.train.MomentumOptimizer(0.01, 0.9).minimize(loss)]):
            tf.identity(loss, "loss")
        v1.global_variables_initializer()
    return graph.as_graph_def(), {"images:0": normal(BATCH, 32, 32, 3)}


def session(data, count):
    """Each kernel has one thread, and as many kernels run at once as there are replicas."""
    config = v1.ConfigProto(device_count={"CPU": count}, intra_op_parallelism_threads=1)
    config.session_inter_op_thread_pool.add(num_threads=count)
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(v1.GraphDef.FromString(data), name="")
    opened = v1.Session(graph=graph, config=config)
    opened.run("init")
    return opened


def step_times(source, feeds):
    sessions = [session(lowered(source, n, ["loss", "init"]).serialize(), n) for n in (1, 2)]
    losses = [[each.run("loss:0", feeds) for _ in range(5)] for each in sessions]
    rounds = []
    for _ in range(ROUNDS):
        marks = [time.perf_counter()]
        for each in sessions:
            each.run("loss:0", feeds)
            marks.append(time.perf_counter())
        rounds.append(np.diff(marks))
    error = np.abs(np.divide(*losses) - 1).max()
    return *np.median(rounds, 0), statistics.median(a / b for a, b in rounds), error


def run(_names):
    decoder = models.case("training_4_layers")
    heading("Training step", "One replica", "Two", "Ratio", "Error in five losses")
    for name, (source, feeds) in {
        "training_4_layers": (decoder.path, {"ids:0": tokens(BATCH, 32, below=2000)}),
        "4 convolutions with batch norm": convolutional_training(),
    }.items():
        one, two, ratio, error = step_times(source, feeds)
        row(name, f"{one * 1e3:.0f} ms", f"{two * 1e3:.0f} ms", f"{ratio:.2f}x", f"{error:.0e}")

    heading("Replicas", "Nodes", "File", "Time", "Time for 1,000 nodes")
    for count in 8, 64, 256:
        results = []
        seconds = timed(
            lambda n=count, to=results: to.append(lowered(decoder.path, n, decoder.fetches))
        )
        nodes, size = results[0].report.nodes_after, results[0].report.bytes_after
        row(
            count,
            f"{nodes:,}",
            f"{size / 1e6:.1f} MB",
            f"{seconds:.1f} s",
            f"{seconds / nodes * 1e6:.0f} ms",
        )
