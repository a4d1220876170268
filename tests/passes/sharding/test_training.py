"""Lowered training steps give the losses and variables of one device."""

import functools

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright.analysis.cost import CostModel
from graphwright.config.options import Options
from graphwright.formats import graph_def
from graphwright.ir import TensorType
from graphwright.ops import OpTable
from tests.support import shell
from tests.support.graphs import Optimized, noise, upstream, v1
from tests.support.networks import assert_near, built
from tests.support.replicas import (
    RUNNERS,
    after_update,
    batch,
    convolutional_step,
    decoder_step,
    ids,
    lowered,
    on_first,
    steps,
    stock_session,
    trained,
)

MODELS = {
    "decoder": decoder_step,
    "fused_norm": convolutional_step,
    "plain_norm": functools.partial(convolutional_step, fused=False, static=True),
}


@functools.cache
def reference(model):
    network = built(MODELS[model])
    return network, *trained("tensorflow", network.graph_def, network, 5)


def assert_same_variables(got, want):
    assert got.keys() == want.keys()
    scale = max(np.abs(x).max() for x in want.values())
    for name, value in want.items():
        np.testing.assert_allclose(got[name], value, 1e-3, 1e-5 * scale, err_msg=name)


@pytest.mark.parametrize(
    ("count", "target", "executor"),
    [
        (2, "cpu", "tensorflow"),
        (4, "cpu", "tensorflow"),
        (2, "cpu", "xla"),
        (4, "gpu", "numpy"),
        (8, "tpu", "xla"),
    ],
)
@pytest.mark.parametrize("model", MODELS)
def test_five_steps(model, count, target, executor):
    network, losses, variables = reference(model)
    optimized = lowered(network, count, target, buckets=True)
    got = trained(executor, optimized.graph_def, network, 5)
    assert_near(got[0], losses, 1e-3)
    assert_same_variables(got[1], variables)
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.fires("lower_to_replicas")
def test_mirrors_stay_equal_in_a_plain_session(model):
    network, losses, variables = reference(model)
    optimized = lowered(network, 4)
    with stock_session(optimized.graph_def) as session, session.graph.as_default():
        session.run(network.init)
        assert_near([session.run(network.fetches[0], network.feeds) for _ in losses], losses, 1e-3)
        for name in variables:
            handles = (session.graph.get_tensor_by_name(f"{p}{name}:0") for p in ("", "replica_3/"))
            first, last = session.run(
                [tf.raw_ops.ReadVariableOp(resource=h, dtype=tf.float32) for h in handles]
            )
            np.testing.assert_array_equal(first, last)
    assert len(on_first(optimized, "CollectiveBcastSendV2")) == len(variables)


def flops_by_device(optimized, network):
    module = graph_def.read(memoryview(optimized.graph_def.SerializeToString()), OpTable())
    nodes = module.main.nodes
    inputs = {
        (node := nodes[name[:-2]]): [TensorType(node.outputs[0].dtype, x.shape)]
        for name, x in network.feeds.items()
    }
    estimate = CostModel(module, Options().device).estimate(module.main, [nodes["out0"]], inputs)
    found = {}
    for node, work in estimate.work.items():
        found[node.device] = found.get(node.device, 0) + work.flops
    return found


@pytest.mark.parametrize("model", MODELS)
def test_each_replica_does_its_share_and_gathers_no_activation(model):
    network = reference(model)[0]
    optimized = lowered(network, 4, buckets=True)
    whole = flops_by_device(network.optimized(), network)[""]
    assert 0.24 < flops_by_device(optimized, network)["/device:CPU:3"] / whole < 0.32
    gathered = {node.attr["T"].type for node in on_first(optimized, "CollectiveGatherV2")}
    assert gathered <= {tf.int32.as_datatype_enum}
    nodes, reduces = optimized.graph_def.node, on_first(optimized, "CollectiveReduceV2")
    updates = on_first(optimized, "ResourceApplyMomentum")
    before_others = set().union(*(upstream(nodes, n.input[0].partition(":")[0]) for n in reduces))
    last = [node for node in reduces if node.name not in before_others]
    assert len(updates) > 6 >= len(last)


def test_the_report_counts_a_step_without_the_initializer():
    network = built(lambda: after_update(batch("x", 10) @ tf.Variable(noise(0, 10, 6))))
    cost = lowered(network, 4).report.cost_after
    assert (cost.collectives, cost.bytes_communicated) == (2, 4 * 4 * (10 * 6 + 1))
    assert lowered(network, 4, "tpu", buckets=True).report.cost_after.bytes_communicated == 976


def embedding_step(optimizer, resource):
    table = v1.Variable(noise(0, 12, 4), use_resource=resource)
    weights = v1.Variable(noise(1, 4, 4), use_resource=resource)
    return after_update(tf.square(tf.gather(table, ids("i", 12, 3)) @ weights), optimizer())


OPTIMIZERS = {
    "descent": lambda: v1.train.GradientDescentOptimizer(0.1),
    "adam": lambda: v1.train.AdamOptimizer(0.1),
    "adagrad": lambda: v1.train.AdagradOptimizer(0.1),
}


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("resource", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_with_sparse_gradients(name, resource, sharded):
    network = built(embedding_step, OPTIMIZERS[name], resource)
    optimized = lowered(network, 2, shard_optimizer=sharded)
    want, got = (trained("tensorflow", g.graph_def, network, 3) for g in (network, optimized))
    assert_near(got[0], want[0])
    assert_same_variables(got[1], want[1])


def test_the_batch_may_change_between_steps():
    network = built(embedding_step, OPTIMIZERS["adagrad"], True)
    optimized, draw = lowered(network), np.random.default_rng(0)
    with stock_session(optimized.graph_def) as ours, stock_session(network.graph_def) as theirs:
        for session in ours, theirs:
            session.run(network.init)
        for rows in 2, 8, 3, 1, 2:
            feeds = {"i:0": draw.integers(0, 12, (rows, 3))}
            assert_near(*(session.run(network.fetches, feeds) for session in (ours, theirs)))


def test_mirrors_start_from_one_random_draw():
    def build():
        weights = tf.Variable(tf.random.normal([3, 3]))
        return batch("x", 3) * 0 + tf.reduce_sum(weights)

    network = built(build)
    (rows, _) = steps("stock", lowered(network, 4).graph_def, network)
    assert np.unique(rows).size == 1


@pytest.mark.parametrize("target", RUNNERS)
def test_fetching_the_loss_alone_trains_nothing_and_needs_no_more_feeds(target):
    with tf.Graph().as_default() as graph:
        x, y = batch("x", 3), batch("y", 3)
        guess = tf.identity(x @ tf.Variable(noise(0, 3, 3)), "guess")
        loss = tf.reduce_mean(tf.square(guess - y), name="loss")
        v1.train.GradientDescentOptimizer(0.5).minimize(loss, name="train")
        v1.global_variables_initializer()
    feeds, source = dict(graph.get_collection("test_feeds")), graph.as_graph_def()
    config = {
        "auto_parallel": {"enable": True, "num_replicas": 2},
        "scoped_allocator_optimization": "ON",
    }
    result = graphwright.optimize(
        source, config, fetches=["guess", "loss", "train", "init"], target=target
    )
    found = []
    for executor, model in (
        ("tensorflow", source),
        ({"cpu": "tensorflow"}.get(target, RUNNERS[target]), result.serialize()),
    ):
        with graphwright.Runtime(executor, absent_device="silent").load(
            model, initializers=["init"]
        ) as session:
            values = session.run({"x:0": feeds["x:0"]}, ["guess"])
            for fetches in ["loss"], ["loss"], ["loss", "train"], ["loss"]:
                values.append(session.run(feeds, fetches)[0])
            found.append(list(map(np.asarray, values)))
    assert_near(found[1], found[0])


@pytest.mark.parametrize("options", [{}, {"shard_optimizer": True}], ids=["mirrored", "sharded"])
def test_checkpoints_are_those_of_one_device(tmp_path, options):
    with tf.Graph().as_default() as graph, v1.Session() as session:
        x = batch("x", 4)
        loss = tf.reduce_mean(tf.square(x @ tf.Variable(noise(0, 4, 4), name="w")), name="loss")
        v1.train.MomentumOptimizer(0.1, 0.9).minimize(loss, name="train")
        feeds = dict(graph.get_collection("test_feeds"))
        graph.clear_collection("test_feeds")
        session.run(v1.global_variables_initializer())
        session.run("train", feeds)
        saved = v1.train.Saver().save(session, str(tmp_path / "model"))
        session.run("train", feeds)
        want = session.run(v1.global_variables())
    config = {
        "auto_parallel": {"enable": True, "num_replicas": 2},
        "fail_on_optimizer_errors": True,
    }
    result = graphwright.optimize(
        f"{saved}.meta", config, fetches=["loss", "train"], verify=True, **options
    )
    assert result.verdict.passed
    result.save(tmp_path / "two.meta")
    with (
        tf.Graph().as_default(),
        v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as session,
    ):
        saver = v1.train.import_meta_graph(str(tmp_path / "two.meta"))
        saver.restore(session, saved)
        session.run("train", feeds)
        again = tf.train.load_checkpoint(saver.save(session, str(tmp_path / "after")))
    assert_near([again.get_tensor("w"), again.get_tensor("w/Momentum")], want)
    with graphwright.Runtime("numpy").load(tmp_path / "two.meta", checkpoint=saved) as session:
        session.run(feeds, ["train"])
        assert_near([session.variables()["w"]], want[:1])


def test_the_command_lowers_verifies_and_runs(tmp_path):
    network = reference("fused_norm")[0]
    (tmp_path / "in.pb").write_bytes(network.graph_def.SerializeToString())
    np.savez(tmp_path / "feeds.npz", **network.feeds)
    settings = "--set", "auto_parallel.enable=true", "--set", "auto_parallel.num_replicas=4"
    names = "--fetch", "out0", "--fetch", "init"
    outputs = [tmp_path / "a.pb", tmp_path / "b.pb"]
    for path in outputs:
        done = shell.graphwright(
            "optimize", tmp_path / "in.pb", "-o", path, *settings, *names, "--verify"
        )
        assert (done.status, done.err) == (0, "")
    assert "bytes communicated" in done.out
    assert outputs[0].read_bytes() == outputs[1].read_bytes()
    run = "run", path, "--inputs", tmp_path / "feeds.npz", "--init", "init", "--fetch", "out0"
    done = shell.graphwright(*run, "--steps", "5", "--executor", "tensorflow")
    losses = [np.float32(line.split()[-1]) for line in done.out.splitlines()]
    assert_near(losses, reference("fused_norm")[1], 1e-3)


@pytest.mark.parametrize(
    ("build", "settings", "options", "message"),
    [
        (
            lambda: batch("x", 2, rows=1, static=True) * 2,
            {"num_replicas": 4},
            {},
            "a batch of several",
        ),
        (
            lambda: tf.cumsum(batch("x", 2), name="running"),
            {"num_replicas": 2},
            {},
            r"no work was split. The first op at fault is 'running' \(Cumsum\)",
        ),
        (lambda: v1.placeholder(tf.float32) * 2, {"num_replicas": 2}, {}, "--shape states"),
        (lambda: batch("x", 2) * 2, {}, {}, "set auto_parallel.num_replicas"),
        (lambda: batch("x", 2) * 2, {"num_replicas": 2}, {"exact": True}, "--exact cannot hold"),
        (
            lambda: v1.tpu.cross_replica_sum(batch("x", 2), [[0]]),
            {"num_replicas": 2},
            {},
            "for many devices already",
        ),
    ],
)
def test_what_cannot_be_lowered_is_refused(build, settings, options, message):
    config = {"auto_parallel": {"enable": True, **settings}}
    with pytest.raises(graphwright.InputError, match=message):
        Optimized(graphwright.optimize(built(build).graph_def, config, fetches=["out0"], **options))
