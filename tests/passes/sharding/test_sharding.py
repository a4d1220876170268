"""Sharding by annotation."""

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from benchmarks import freezing, models
from tests.support.graphs import noise, v1
from tests.support.networks import assert_near, built
from tests.support.replicas import (
    RUNNERS,
    after_update,
    batch,
    ids,
    lowered,
    on_first,
    steps,
    stock_session,
    trained,
)


def named_weight(array):
    shape = {(16, 64): "expand", (64, 16): "project"}.get(array.shape, "weight")
    return tf.constant(array, name=shape)


def decoder():
    freezing.reseed()
    return models.decoder(ids("ids", 2000, 8), named_weight, 16, 2, 8)


def constant_elements(optimized, prefix, device):
    nodes = (n for n in optimized.graph_def.node if n.op == "Const" and n.name.startswith(prefix))
    return sum(
        tf.make_ndarray(n.attr["value"].tensor).size
        for n in nodes
        if n.device == device and n.attr["dtype"].type == 1
    )


@pytest.mark.parametrize("target", RUNNERS)
def test_feed_forward_weights(target):
    network = built(decoder)
    optimized = lowered(network, 4, target, split_batch=False, shards={"expand*": 1, "project*": 0})
    assert_near(steps(RUNNERS[target], optimized.graph_def, network, 1), network.run()[:1])
    if target == "cpu":
        for device in "/device:CPU:0", "/device:CPU:3":
            assert constant_elements(optimized, ("expand", "project"), device) == 4 * 16 * 64 / 4
        assert not constant_elements(optimized, ("expand", "project"), "")
        assert len(on_first(optimized, "CollectiveReduceV2")) == 2
        assert not optimized.ops["CollectiveGatherV2"]


def crossing():
    x = batch("x", 4, 8)
    return tf.identity(tf.tanh(x), "moved") * tf.constant(noise(0, 4, 8), name="w")


@pytest.mark.parametrize(
    ("target", "executor", "op"),
    [
        ("cpu", "stock", "CollectiveGatherV2"),
        ("gpu", "numpy", "CollectiveAllToAllV2"),
        ("gpu", "xla", "CollectiveAllToAllV2"),
        ("tpu", "xla", "AllToAll"),
    ],
)
@pytest.mark.parametrize("axis", [1, -1])
def test_an_activation_moves_to_another_axis(target, executor, op, axis):
    network = built(crossing)
    optimized = lowered(network, 4, target, shards={"moved": axis, "w": axis - (axis > 0)})
    assert_near(steps(executor, optimized.graph_def, network, 1), network.run()[:1])
    assert optimized.ops[op]


FIRST_AND_SLOTS = "first", "first/Adam", "replica_3/first/Adam_1"


def two_layers(optimizer):
    first, second = (
        tf.Variable(noise(0, 4, 8), name="first"),
        tf.Variable(noise(1, 8, 4), name="second"),
    )
    return after_update(tf.square(tf.tanh(batch("x", 4) @ first) @ second), optimizer)


@pytest.mark.parametrize("target", RUNNERS)
@pytest.mark.parametrize(
    "options",
    [
        {"shard_optimizer": True},
        {"shards": {"first": 1}},
        {"shards": {"first": 1, "second": 0}, "split_batch": False},
    ],
    ids=["optimizer", "one_weight", "model_parallel"],
)
def test_sharded_variables_train(options, target):
    network = built(lambda: two_layers(v1.train.AdamOptimizer(0.05)))
    optimized = lowered(network, 4, target, **options)
    want = trained("tensorflow", network.graph_def, network, 4)
    got = trained(
        {"cpu": "tensorflow"}.get(target, RUNNERS[target]), optimized.graph_def, network, 4
    )
    assert_near([*got[0], *map(got[1].get, want[1])], [*want[0], *want[1].values()], 1e-3)
    shapes = (optimized.nodes[name].attr["shape"].shape for name in FIRST_AND_SLOTS)
    sizes = [np.prod([dim.size for dim in shape.dim]) for shape in shapes]
    assert sizes == [32 if "shard_optimizer" in options else 8, 8, 8]
    if "shard_optimizer" in options:
        assert bool(optimized.ops["CollectiveReduceScatterV2"]) == (target == "gpu")
    if target == "gpu":
        nodes = on_first(optimized, "CollectiveReduceV2")
        assert {node.attr["communication_hint"].s for node in nodes} == {b"nccl"}


def test_each_optimizer_keeps_its_weight_mirrored_beside_sharded_slots():
    train = v1.train
    optimizers = [
        *(train.MomentumOptimizer(0.1, 0.9, use_nesterov=True), train.AdagradOptimizer(0.1)),
        *(train.RMSPropOptimizer(0.1, momentum=0.5, centered=True), train.AdadeltaOptimizer(0.1)),
        *(train.FtrlOptimizer(0.1, l1_regularization_strength=0.01), train.AdamOptimizer(0.1)),
        train.ProximalAdagradOptimizer(0.1, l1_regularization_strength=0.01),
    ]

    def build():
        x = batch("x", 4)
        products = [x @ tf.Variable(noise(i, 4, 2), name=f"w{i}") for i in range(len(optimizers))]
        return [
            after_update(tf.square(y), each) for y, each in zip(products, optimizers, strict=True)
        ]

    network = built(build)
    optimized = lowered(network, 2, shard_optimizer=True)
    want, got = (trained("tensorflow", g.graph_def, network, 3) for g in (network, optimized))
    assert_near([*got[0], *map(got[1].get, want[1])], [*want[0], *want[1].values()], 1e-4)
    sharded = {n.name for n in optimized.graph_def.node if "_graphwright_shard" in n.attr}
    assert {name for name in want[1] if name.startswith("w") and "/" in name} <= sharded
    assert not sharded & {f"w{i}" for i in range(len(optimizers))}


@pytest.mark.parametrize("axis", [0, 1])
def test_a_sharded_table_still_refuses_a_bad_index(axis):
    network = built(
        lambda: tf.tanh(tf.gather(tf.Variable(noise(0, 12, 4), name="table"), ids("i", 12, 3)))
    )
    optimized = lowered(network, 4, shards={"table": axis})
    assert_near(steps("stock", optimized.graph_def, network), network.run())
    for bad in 12, -1:
        with stock_session(optimized.graph_def) as session:
            session.run(network.init)
            with pytest.raises(tf.errors.OpError, match="is not in"):
                session.run(network.fetches, {"i:0": np.full((4, 3), bad)})


@pytest.mark.parametrize(
    ("shards", "message"),
    [
        ({"frist": 0}, "no node has such a name. Did you mean 'first'"),
        ({"first": 2}, "it has no axis 2"),
        ({"odd": 0}, "size 3, which does not divide among 2"),
        ({"table": 0}, "ResourceSparseApplyMomentum. needs all of that axis"),
        ({"first": 0, "first/Momentum": 1}, "updated together"),
        ({"first": "rows"}, "NAME=AXIS"),
    ],
)
def test_bad_annotations(shards, message):
    def build():
        rows = tf.gather(tf.Variable(noise(0, 4, 4), name="table"), ids("i", 4))
        odd = tf.Variable(noise(0, 3), name="odd")
        return after_update(rows @ tf.Variable(noise(1, 4, 4), name="first") * tf.reduce_sum(odd))

    with pytest.raises(graphwright.InputError, match=message):
        lowered(built(build), shards=shards)
