"""Any batch gives the result of one device, and the report says how the work is spread."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import feed, noise, v1
from tests.support.networks import built
from tests.support.replicas import RUNNERS, agrees, batch, lowered, skipped, stock_session


def statistics(static):
    x, y = (batch(name, 3, 2, static=static, rows=7) for name in "xy")
    rows = tf.reshape(tf.exp(x) * y, [-1, 2])
    count = tf.cast(tf.size(x) + tf.shape(rows)[0], tf.float32)
    return [tf.reduce_mean(rows, 0) * count, tf.reduce_max(x, 0), tf.cumsum(rows) * rows]


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(
    ("target", "runner"), [*RUNNERS.items(), ("cpu", "xla")], ids=lambda each: each
)
def test_a_batch_that_does_not_divide(target, runner, static):
    network = built(statistics, static)
    optimized = lowered(network, 4, target)
    agrees(network, optimized, runner, sizes=(7, 1))
    assert list(skipped(optimized)) == ["Cumsum"]


def test_a_replica_without_rows_gives_minus_one_the_size_that_the_others_do():
    def build():
        x = feed("x", noise(0, 8, 3, 4), shape=(None, None, 4))
        rows, (count, length) = tf.exp(tf.reshape(x, [-1, 4])), (tf.shape(x)[i] for i in (0, 1))
        shapes = [count, -1, 4], [count * length, -1], [-1, length, 4]
        return [tf.reduce_sum(tf.reshape(rows, shape), 0) for shape in shapes]

    network = built(build)
    optimized = lowered(network, 4)
    agrees(network, optimized, sizes=(8, 1, 0))
    assert not skipped(optimized)


def test_a_replica_without_rows_adds_no_nan_to_a_maximum():
    network = built(lambda: tf.reduce_max(tf.sqrt(tf.reduce_sum(batch("x", 3) ** 2, 1))))
    config = {"disable_meta_optimizer": False, "min_graph_nodes": -1}
    with stock_session(lowered(network).graph_def, **config) as session:
        assert session.run("out0:0", {"x:0": [[0, 3, 4]]}) == 5


def test_kernels_on_images_never_get_an_empty_batch():
    """Those of oneDNN fail on one, and the tests run without it."""

    def build():
        x, filters = batch("x", 4, 4, 2), tf.constant(noise(0, 2, 2, 2, 3))
        y = tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, filters, 1, "VALID"), noise(1, 3)))
        return tf.gradients(tf.nn.l2_loss(tf.nn.max_pool2d(y, 2, 1, "SAME")), [x, filters])

    network = built(build)
    optimized = lowered(network)
    agrees(network, optimized)
    kernels = [n for n in optimized.graph_def.node if "Conv2D" in n.op or "Pool" in n.op]
    assert len(kernels) == 10
    with stock_session(optimized.graph_def) as session:
        images = [node.input[2 * node.op.endswith("Input")] for node in kernels]
        names = [name if ":" in name else f"{name}:0" for name in images]
        assert {len(x) for x in session.run(names, {"x:0": noise(0, 1, 4, 4, 2)})} == {1}


def test_a_batch_of_strings_is_split_once_it_is_numbers():
    def build():
        words = feed("words", np.array([*"abcabbxa"], object), object, (None,))
        entries = tf.lookup.KeyValueTensorInitializer([*"abc"], np.arange(3))
        with tf.control_dependencies(
            [entries.initialize(table := tf.lookup.StaticHashTable(entries, 3))]
        ):
            numbers = table[words], tf.strings.to_hash_bucket_fast(tf.strings.lower(words), 4)
        return sum(tf.gather(noise(0, 4, 9), x) for x in numbers) @ noise(1, 9, 9) * batch("x", 9)

    network = built(build)
    optimized = lowered(network, 4)
    agrees(network, optimized)
    assert max(optimized.report.replica_shares) < 0.3


def test_an_empty_batch():
    network = built(statistics, False)
    agrees(network, lowered(network, 2), sizes=(0,))


@pytest.mark.parametrize("runner", ["numpy", "xla"])
def test_uneven_rows_move_to_another_axis_and_back(runner):
    def build():
        x = tf.identity(tf.tanh(batch("x", 8)), "moved")
        return tf.nn.softmax(x * tf.constant(noise(0, 8), name="w"))

    network = built(build)
    optimized = lowered(network, 4, "gpu", shards={"moved": 1, "w": 0})
    assert optimized.ops["CollectiveAllToAllV2"] >= 8
    agrees(network, optimized, runner, sizes=(5,))


def two_towers():
    a, b = (tf.tanh(batch(name, 3)) for name in "ab")
    return [a, b, tf.reduce_sum(a * b), tf.reduce_sum(a) + tf.reduce_sum(batch("other", 3, rows=5))]


def test_feeds_need_one_size_only_where_their_rows_meet():
    network = built(two_towers)
    optimized = lowered(network)
    agrees(network, optimized)
    assert not skipped(optimized)
    with stock_session(optimized.graph_def) as session:
        for name, fetch in ("a:0", "out0:0"), ("b:0", "out1:0"):
            np.testing.assert_allclose(
                session.run(fetch, {name: np.ones((3, 3))}), np.tanh(1), 1e-6
            )
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"one batch size in . and ., but"):
            session.run("out2:0", {"a:0": np.ones((2, 3)), "b:0": np.ones((1, 3))})


def test_a_graph_may_fix_the_size_of_its_batch():
    network = built(lambda: tf.tanh(batch("x", 3) + noise(0, 8, 3)))
    optimized = lowered(network, 4)
    agrees(network, optimized, sizes=(8,))
    assert max(optimized.report.replica_shares) < 0.3
    with stock_session(optimized.graph_def) as session, pytest.raises(tf.errors.OpError):
        session.run(network.fetches, {"x:0": np.ones((1, 3))})


def test_work_that_stays_whole_is_a_warning_that_names_its_cause():
    def build():
        x = tf.raw_ops.RandomShuffle(value=tf.sin(batch("x", 64)), name="shuffle")
        return tf.linalg.matmul(tf.cumsum(x)[1:], tf.constant(noise(0, 64, 64)))

    report = lowered(built(build), 2).report
    (warning,) = report.warnings
    assert warning.startswith("99% of the work is not split")
    assert "The first op at fault is 'shuffle' (RandomShuffle): it runs once" in warning
    assert min(report.replica_shares) > 0.9
    assert not lowered(built(lambda: v1.sin(batch("x", 4))), 2).report.warnings
