"""Graphs that hold collectives: bucketing, the verifier, and what other passes leave alone."""

import pytest
import tensorflow as tf

import graphwright
from tests.support.collectives import all_reduce, first_all_reduce, keys, on_each, raw
from tests.support.graphs import feed, noise, upstream
from tests.support.networks import assert_near, built
from tests.support.replicas import decoder_step, lowered, on_first, steps

BUCKETS = {"scoped_allocator_optimization": "ON"}


def reduces(optimized):
    return len(on_first(optimized, "CollectiveReduceV2") + on_first(optimized, "CollectiveReduce"))


def after_bucketing(replica, config=None, **options):
    def build():
        x = feed("x", noise(0, 4))
        return [tf.add_n(column) for column in zip(*on_each(lambda i: replica(x + i)), strict=True)]

    network = built(
        lambda: tf.concat([tf.reshape(tf.cast(y, tf.float32), [-1]) for y in build()], 0)
    )
    optimized = network.optimized(BUCKETS | (config or {}), **options)
    assert_near(
        steps("stock", optimized.graph_def, network), steps("stock", network.graph_def, network)
    )
    return optimized


@pytest.mark.parametrize("reduce", [all_reduce, first_all_reduce])
@pytest.mark.fires("merge_all_reduces", settles=False)  # No CSE comes after it.
def test_all_reduces_merge_up_to_the_bucket_size(reduce):
    def replica(x):
        return [reduce(x * i, i) for i in range(1, 7)]

    counts = [reduces(after_bucketing(replica, bucket_size=size)) for size in ("1MB", 48, 32, 16)]
    assert counts == [1, 2, 3, 6]


@pytest.mark.parametrize(
    "second",
    [
        lambda x, first: all_reduce(first * x, 2),
        lambda x, _: all_reduce(x, 2, merge="Max"),
        lambda x, _: all_reduce(x, 2, final="Div"),
        lambda x, _: all_reduce(x, 2, group=2),
        lambda x, _: all_reduce(tf.cast(x, tf.float64), 2),
        lambda x, _: all_reduce(tf.boolean_mask(x, x > -5), 2),
    ],
    ids=["dependent", "merge", "final", "group", "dtype", "unsized"],
)
@pytest.mark.declines("merge_all_reduces")
def test_unlike_all_reduces_stay_apart(second):
    assert reduces(after_bucketing(lambda x: [first := all_reduce(x), second(x, first)])) == 2


def test_enable_op_chooses_the_ops():
    config = {"scoped_allocator_opts": {"enable_op": ["CollectiveReduce", "Abs"]}}
    optimized = after_bucketing(lambda x: [all_reduce(x), all_reduce(-x, 2)], config)
    assert reduces(optimized) == 2
    assert any("no effect on Abs" in warning for warning in optimized.report.warnings)


def test_buckets_fill_in_the_order_of_readiness_and_all_replicas_keep_one_order():
    optimized = lowered(built(decoder_step, 2), 2, buckets=True, bucket_size=9000)
    nodes = optimized.graph_def.node
    orders = []
    for device in "/device:CPU:0", "/device:CPU:1":
        own = {
            n.name: n
            for n in nodes
            if n.op in ("CollectiveReduceV2", "CollectiveGatherV2") and n.device == device
        }
        before = {name: len(upstream(nodes, name) & own.keys()) for name in own}
        assert sorted(before.values()) == list(range(len(own)))
        orders.append([name.partition("/")[2] for name in sorted(own, key=before.get)])
    assert orders[0] == orders[1]
    first, *_, last = (name for name in orders[0] if name.count("CollectiveReduceV2") == 2)
    work = [len(upstream(nodes, f"replica_0/{name}")) for name in (first, last)]
    assert work[0] < work[1]


def test_no_other_pass_touches_a_collective():
    def replica(i):
        with tf.control_dependencies([all_reduce(tf.constant([1.0]), 1)]):
            twin = all_reduce(tf.constant([1.0]), 1, name=f"twin{i}")
        all_reduce(tf.constant([2.0]), 2)
        return twin * 0 + tf.cast(tf.size(all_reduce(tf.ones([3]), 3)), tf.float32)

    network = built(lambda: on_each(replica))
    level = dict.fromkeys(
        ("constant_folding", "arithmetic_optimization", "dependency_optimization"), "AGGRESSIVE"
    )
    optimized = network.optimized(level | {"auto_mixed_precision_onednn_bfloat16": "ON"})
    assert optimized.ops["CollectiveReduceV2"] == 8
    assert "CollectiveReduceV2" in upstream(optimized.graph_def.node, "twin0")
    assert_near(
        steps("stock", optimized.graph_def, network), steps("stock", network.graph_def, network)
    )


def crossed(i):
    first = all_reduce(tf.ones([2]), 1 + i)
    return all_reduce(first, 2 - i)


DEADLOCKS = {
    "has no member on": lambda i: all_reduce(tf.ones([2]), 1 + i),
    "has 1 of its 2 members": lambda i: all_reduce(tf.ones([2]), group=1 + i),
    "has 2 of its 3 members": lambda i: all_reduce(tf.ones([2]), size=3),
    "size is given as": lambda i: all_reduce(tf.ones([2]), size=2 + i),
    "2 devices use that group": lambda i: all_reduce(tf.ones([2]), size=1),
    "shapes differ": lambda i: all_reduce(tf.ones([2 + i])),
    "merge op": lambda i: all_reduce(tf.ones([2]), merge=("Add", "Max")[i]),
    "has 2 senders": lambda i: raw.CollectiveBcastSendV2(input=tf.ones([2]), **keys()),
    "has 0 senders": lambda i: raw.CollectiveBcastRecvV2(T=tf.float32, shape=[2], **keys()),
    "different orders": crossed,
}


@pytest.mark.parametrize("message", DEADLOCKS)
def test_the_verifier_rejects_deadlocks(message):
    network = built(lambda: on_each(DEADLOCKS[message]))
    with pytest.raises(graphwright.OptimizationError, match=message):
        network.optimized()
    (warning,) = graphwright.optimize(network.graph_def, fetches=network.fetches).report.warnings
    assert message in warning
    for executor in "numpy", "xla", "tensorflow":
        with graphwright.Runtime(executor).load(network.graph_def) as session:
            if (message, executor) != ("2 devices use that group", "numpy"):
                with pytest.raises(graphwright.GraphwrightError):
                    session.run({}, network.fetches)


def test_a_deadlock_is_blamed_on_the_collectives_in_its_cycle():
    network = built(lambda: on_each(lambda i: all_reduce(crossed(i), 3)))
    (warning,) = graphwright.optimize(network.graph_def, fetches=network.fetches).report.warnings
    assert "instance 1" in warning and "instance 2" in warning and "instance 3" not in warning


def test_one_worker_s_share_of_a_group_is_no_fault():
    def build():
        with tf.device("/job:worker/task:1/device:CPU:0"):
            return [all_reduce(feed("x", [1.0]), i, size=4) for i in (1, 2)]

    assert built(build).optimized(BUCKETS).ops["CollectiveReduceV2"] == 2
