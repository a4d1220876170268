"""A lowered graph is right whichever ranks the runtime gives to its replicas."""

import re

import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import noise, v1
from tests.support.networks import assert_near, built
from tests.support.replicas import after_update, batch, ids, lowered, steps, stock_session

ORDERS = [(1, 2, 3, 0), (2, 0, 3, 1), (0, 3, 2, 1)]
"""Only the last is its own inverse."""


def gathered(static):
    x = batch("x", 4, static=static)
    return [tf.cumsum(tf.tanh(x)), tf.reverse(x > 0, [0]), tf.concat([tf.cumsum(x[:, :0]), x], 1)]


def crossing(static):
    x = tf.identity(tf.tanh(batch("x", 4, 8, static=static)), "moved")
    return x * tf.constant(noise(0, 4, 8), name="w")


def training(static):
    first, second = tf.Variable(noise(0, 4, 8)), tf.Variable(noise(1, 8, 4))
    losses = tf.square(tf.tanh(batch("x", 4, static=static) @ first) @ second)
    return after_update(losses, v1.train.AdamOptimizer(0.05))


def sparse_training(_):
    rows = tf.gather(tf.Variable(noise(0, 120, 4)), ids("ids", 12))
    return after_update(tf.square(rows - batch("x", 4)), v1.train.GradientDescentOptimizer(0.1))


CASES = {
    "gather": (gathered, {}, "CollectiveGatherV2"),
    "all_to_all": (crossing, {"shards": {"moved": 2, "w": 1}}, "CollectiveAllToAllV2"),
    "sharded_optimizer": (training, {"shard_optimizer": True}, "CollectiveReduceScatterV2"),
    "broadcast_and_buckets": (training, {"buckets": True}, "CollectiveBcastSendV2"),
    "sparse_gradient": (sparse_training, {}, "CollectiveGatherV2"),
}


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_tensorflow_under_another_ring_order(case, static):
    build, options, _ = CASES[case]
    network = built(build, static)
    want = steps("stock", network.graph_def, network, 3)
    graph_def = lowered(network, 4, **options).graph_def
    for order in ORDERS[static:][:2]:
        with stock_session(graph_def, ring_order=order) as session:
            session.run(network.init)
            runs = [session.run(network.fetches, network.feeds) for _ in range(3)]
        assert_near([np.array(x) for run in runs for x in run], want)


@pytest.mark.parametrize(("executor", "static"), [("numpy", False), ("xla", True)])
@pytest.mark.parametrize("case", CASES)
def test_the_ops_of_gpus_with_replicas_on_other_ranks(case, executor, static):
    """These executors rank by device number, so the replicas are moved to other devices."""
    build, options, op = CASES[case]
    network = built(build, static)
    optimized = lowered(network, 4, "gpu", **options)
    assert optimized.ops[op]
    graph_def = optimized.graph_def
    for node in graph_def.node:
        node.device = re.sub(r"(?<=GPU:)\d", lambda m: str(ORDERS[1][int(m[0])]), node.device)
    assert_near(
        steps(executor, graph_def, network, 3), steps("stock", network.graph_def, network, 3)
    )
