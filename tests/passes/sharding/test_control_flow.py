"""Loops, branches and lists are split by batch, forwards and backwards."""

import pytest
import tensorflow as tf

from tests.support.graphs import noise, v1
from tests.support.networks import built
from tests.support.replicas import RUNNERS, agrees, batch, lowered, skipped, steps, stock_session


def repeat(count, step, x, **options):
    return tf.while_loop(
        lambda i, _: i < count, lambda i, y: (i + 1, step(i, y)), (0, x), **options
    )[1]


def recurrent(x, w):
    return tf.scan(lambda h, row: tf.tanh(h @ w + row), tf.stack([x, x * 2, x * x]), x * 0)


def written_out_of_order(x, w):
    rows = tf.TensorArray(tf.float32, 4, element_shape=x.shape).scatter([2, 0], [x @ w, x])
    return rows.write(1, tf.sin(x)).write(3, x).gather([3, 0, 2])


def nested(x, w):
    return repeat(2, lambda _, y: repeat(3, lambda _, z: tf.tanh(z @ w), y) * y, x)


def branches(x, w):
    y = tf.cond(tf.reduce_sum(x) > 0, lambda: tf.sin(x @ w), lambda: tf.exp(x) * 2)
    y = tf.cond(tf.reduce_sum(x) > 0, lambda: tf.zeros_like(y), lambda: tf.tanh(y @ w)) + y
    return tf.switch_case(tf.shape(x)[0] % 3, [lambda: y + 1, lambda: tf.exp(y), lambda: y @ w])


def centered(x, w):
    return repeat(3, lambda _, y: tf.tanh(y @ w) - tf.reduce_mean(y, 0) / 2, x)


def until_small(x, w):
    return tf.while_loop(
        lambda y: tf.reduce_max(tf.abs(y)) > 0.3,
        lambda y: [tf.tanh(y @ w) / 4 + y / 4],
        [x * 4],
        maximum_iterations=9,
    )[0]


APART = [recurrent, written_out_of_order, nested, branches]
EXCHANGING = [centered, until_small]


def with_gradients(function, static=False, rows=8):
    x, w = batch("x", 4, static=static, rows=rows), tf.constant(noise(1, 4, 4))
    y = function(x, w)
    return [y, *tf.gradients(tf.reduce_sum(tf.sin(y)), [x, w])]


def in_functions(optimized, op):
    return [n for f in optimized.graph_def.library.function for n in f.node_def if n.op == op]


@pytest.mark.parametrize("function", [*APART, *EXCHANGING])
@pytest.mark.parametrize(("static", "rows"), [(False, 8), (True, 7)])
def test_it_stays_sharded(function, static, rows):
    network = built(with_gradients, function, static, rows)
    optimized = lowered(network, 4)
    agrees(network, optimized)
    assert (skipped(optimized), optimized.ops["CollectiveGatherV2"]) == ({}, 0)
    assert not in_functions(optimized, "CollectiveGatherV2")
    assert bool(in_functions(optimized, "CollectiveReduceV2")) == (function in EXCHANGING)
    assert max(optimized.report.replica_shares) < 0.3


@pytest.mark.parametrize("function", [recurrent, branches, centered])
@pytest.mark.parametrize("target", ["gpu", "tpu"])
def test_other_targets(function, target):
    network = built(with_gradients, function)
    sizes = (8,) if (function, target) == (centered, "tpu") else (8, 5)  # See docs/parallel.md.
    agrees(network, lowered(network, 2, target), RUNNERS[target], sizes)


def test_replicas_that_exchange_in_a_loop_share_it_and_so_its_predicate():
    def loops(function):
        optimized = lowered(built(lambda: function(batch("x", 4), tf.constant(noise(1, 4, 4)))), 4)
        nodes = (node for node in optimized.graph_def.node if node.op.endswith("While"))
        return [node.device for node in nodes], optimized.report.cost_after.collectives

    assert loops(recurrent) == ([f"/device:CPU:{i}" for i in range(4)], 0)
    assert loops(centered) == ([""], 3)


def test_a_replicas_loop_sends_nothing_to_another_device():
    network = built(with_gradients, recurrent)
    metadata, options = v1.RunMetadata(), v1.RunOptions(output_partition_graphs=True)
    with stock_session(lowered(network, 2).graph_def) as session:
        session.run(network.fetches, network.feeds, options, metadata)
    for graph in metadata.partition_graphs:
        frames = {node.attr["frame_name"].s for node in graph.node if node.op == "Enter"}
        assert len(frames) == 2  # Its own loop, and that one's gradient.


def test_replicas_draw_different_numbers_in_a_loop():
    def noisy(_, y):
        return y + tf.random.uniform(tf.shape(y), seed=3) + tf.random.uniform([], seed=4)

    network = built(lambda: repeat(2, noisy, batch("x", 4) * 0))
    (drawn,) = steps("stock", lowered(network, 4).graph_def, network, 1)
    assert len({row.tobytes() for row in drawn}) == 8


def test_a_list_whose_ops_have_no_rule_is_replicated():
    def build():
        x = tf.sin(batch("x", 4))
        return tf.TensorArray(tf.float32, 2).write(0, x).write(1, x * 2).concat()

    network = built(build)
    optimized = lowered(network, 2)
    agrees(network, optimized)
    assert any("needs all of axis 0" in reason for reason in skipped(optimized).values())


def test_the_elements_of_a_list_do_not_fix_the_batch():
    def build():
        x, rows = tf.sin(batch("x", 4)), tf.TensorArray(tf.float32, 2, infer_shape=False)
        rows = rows.write(0, noise(0, 3, 4)).write(1, x)
        return [rows.read(0), rows.read(1)]

    network = built(build)
    agrees(network, lowered(network))


def test_a_layer_with_constant_weights_keeps_its_products_in_the_loop():
    def build():
        w, x = tf.constant(noise(1, 4, 4)), tf.transpose(batch("x", 3, 4), [1, 0, 2])
        return tf.scan(lambda h, row: tf.tanh(h @ w + row @ w), x)

    network = built(build)
    optimized = lowered(network, 4)
    agrees(network, optimized)
    assert not skipped(optimized)


@pytest.mark.parametrize("resizes", [False, True])
def test_a_variable_that_a_branch_assigns_has_its_shape_unless_that_changes(resizes):
    def build():
        x, v = batch("x", 4), tf.Variable(noise(1, 1, 4))

        def assign():
            value = x if resizes else tf.reduce_max(x, 0, keepdims=True)
            with tf.control_dependencies(
                [tf.raw_ops.AssignVariableOp(resource=v.handle, value=value)]
            ):
                return tf.sin(x)

        with tf.control_dependencies([y := tf.cond(tf.size(x) > 0, assign, lambda: x)]):
            return y * v.read_value() + tf.cast(
                tf.raw_ops.VariableShape(input=v.handle)[0], "float"
            )

    network = built(build)
    optimized = lowered(network)
    agrees(network, optimized)
    assert bool(skipped(optimized)) == resizes
