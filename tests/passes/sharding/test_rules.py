"""Each sharding rule gives TensorFlow's single-device result, forwards and backwards."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support.executors import assert_agree
from tests.support.graphs import feed, noise, switch_merge, v1
from tests.support.networks import built
from tests.support.replicas import RUNNERS, agrees, batch, ids, lowered, skipped, steps

raw = tf.raw_ops


def w(*shape):
    return tf.constant(noise(len(shape), *shape))


def image():
    return batch("x", 4, 4, 4)


def filter_gradients(x):
    weights = [w(2, 2, 4, 1), w(3, 3, 4, 2), w(2)]
    y = tf.nn.conv2d(tf.nn.depthwise_conv2d(x, weights[0], [1] * 4, "SAME"), weights[1], 1, "SAME")
    return tf.gradients(tf.nn.l2_loss(tf.nn.bias_add(y, weights[2])), weights)


def layer_norm(x):
    """As Keras 2 has it."""
    ones = tf.ones([rows := tf.shape(x)[0] * 16])
    y = v1.nn.fused_batch_norm(tf.reshape(x, [1, rows, 4, 1]), ones, ones, data_format="NCHW")[0]
    return tf.reshape(y, tf.shape(x)) * w(4)


def warped(x):
    options = {"output_shape": [3, 3], "fill_value": 0.0, "interpolation": "BILINEAR"}
    transforms = tf.constant([1, 0, 0.5, 0, 1, 0, 0, 0]) + x[:, 0, 0, :1] / 9
    return raw.ImageProjectiveTransformV3(images=x, transforms=transforms, **options)


SHARDED = {
    "broadcasts": lambda x: tf.maximum(x * w(4, 1, 4), x[:, :1]) - w(4),
    "select": lambda x: v1.where(x[:, 0, 0, 0] > 0, x, tf.where(x > 0.5, 1.0, -x)),
    "sum": lambda x: tf.reduce_sum(x, [0, 2], keepdims=True),
    "mean": lambda x: x - tf.reduce_mean(x, 0),
    "variance": lambda x: tf.math.reduce_variance(x),
    "extremes": lambda x: tf.reduce_max(x, 0) - tf.reduce_min(x, [0, 1]),
    "l2": lambda x: tf.nn.l2_loss(x) + tf.reduce_sum(x),
    "count": lambda x: x / tf.cast(tf.size(x) + tf.shape(x)[0] + tf.rank(x), tf.float32),
    "reshape": lambda x: tf.reshape(tf.tanh(tf.reshape(x, [-1, 16])), tf.shape(x)),
    "batch_last": lambda x: tf.reshape(tf.transpose(x, [1, 2, 0, 3]), [16, -1]) * 2,
    "ones": lambda x: tf.squeeze(tf.exp(tf.expand_dims(x, 0)), [0]),
    "tile": lambda x: tf.tile(x, [1, 2, 1, 1]),
    "fill": lambda x: (
        x + tf.fill(tf.shape(x), x.shape[1] * 1.0) * tf.broadcast_to(w(4), tf.shape(x))
    ),
    "concat": lambda x: tf.concat(tf.split(x, 2, 1)[::-1] + tf.split(x, [1, 3], 1), 1),
    "old_concat": lambda x: raw.Concat(concat_dim=2, values=[tf.sin(x), tf.exp(x)]),
    "stack": lambda x: tf.stack(tf.unstack(x, axis=2)[::-1]),
    "pad": lambda x: tf.pad(x, [[0, 0], [1, 2], [0, 0], [0, 1]]),
    "mirror": lambda x: tf.pad(x, [[0, 0], [1, 2], [0, 0], [0, 1]], "REFLECT"),
    "slice": lambda x: tf.slice(x, [0, 1, 0, 0], [-1, 2, 4, 1])[None, ..., 1:, 0],
    "scan": lambda x: tf.cumsum(tf.reverse(tf.roll(x, 1, 3), [2]), 1),
    "matmul": lambda x: tf.matmul(x[:, 0, 0], tf.matmul(x, w(4, 4))[:, 1, 1], transpose_a=True),
    "einsum": lambda x: tf.einsum("...ij,jk->...ki", x, w(4, 3)) + tf.einsum("bhij,bhik->j", x, x),
    "gather": lambda x: tf.gather(x + 1, [3, 0], axis=2),
    "convolution": lambda x: tf.nn.conv2d(
        tf.nn.depthwise_conv2d(x, w(2, 2, 4, 1), [1] * 4, "SAME"), w(3, 3, 4, 2), 2, "SAME"
    ),
    "pooling": lambda x: tf.nn.max_pool2d(tf.nn.avg_pool2d(x, 2, 1, "SAME"), 2, 2, "VALID"),
    "softmax": lambda x: tf.nn.log_softmax(tf.nn.bias_add(x, w(4))) * tf.nn.softmax(x),
    "stateless_noise": lambda x: x * tf.random.stateless_uniform(tf.shape(x), [1, 2]),
    "odd_noise": lambda x: x[:, 0, 0, :3] * tf.random.stateless_normal([tf.shape(x)[0], 3], [3, 4]),
    "sequences": lambda x: tf.reverse_sequence(x, ids("i", 4), 2),
    "matrices": lambda x: tf.linalg.inv(tf.linalg.band_part(x, -1, 0) + 3 * np.eye(4, dtype="f")),
    "ensured": lambda x: tf.ensure_shape(tf.sin(x), [None, 4, 4, 4]),
    "training_norm": lambda x: v1.nn.fused_batch_norm(x, w(4), w(4))[0],
    "layer_norm": layer_norm,
    "warp": warped,
    "coordinates": lambda x: tf.linalg.diag_part(x) * tf.gather_nd(w(3, 3, 4), ids("i", 3, 4, 2)),
    "histograms": lambda x: raw.DenseBincount(input=ids("i", 3, 4), size=3, weights=x[:, 0, 0]),
    "filter_gradients": filter_gradients,
    "frozen_norm": lambda x: raw.FusedBatchNormV3(
        x=x, scale=w(4), offset=w(4), mean=w(4), variance=w(4) + 2, is_training=False
    )[0],
}
# That of the first transposes the batch away, into segments.
NO_GRADIENT = {"gather", "filter_gradients", "warp", "coordinates", "histograms"}

WITHOUT_FLOATS = {
    "product": lambda x: tf.reduce_prod(x[:, 0, 0] + 1, 0),
    "truth": lambda x: [tf.reduce_any(x > 0.95, 0), tf.reduce_all(x > -0.95, 0)],
    "counting": lambda x: tf.reduce_sum(tf.one_hot(tf.argmax(x, 3), 4, dtype=tf.int64), 0),
    "scatter": lambda x: tf.scatter_nd(ids("i", 3, 1), x, [3, 4, 4, 4]),
    "bits": lambda x: tf.bitcast(tf.bitcast(x * 2, tf.int32), tf.int16),
    "top_k": lambda x: list(tf.math.top_k(x, 2)),
    "conv": lambda x: raw.Conv(input=x, filter=w(3, 3, 4, 2), strides=[1] * 4, padding="SAME"),
    "segments": lambda x: tf.math.unsorted_segment_sum(x, ids("i", 3), 3),
}

REPLICATED = {
    "scan_of_batch": lambda x: tf.cumsum(x, 0),
    "rows": lambda x: x[1:3],
    "repeated": lambda x: tf.tile(x, [2, 1, 1, 1]),
    "interleaved": lambda x: tf.reshape(tf.transpose(x, [1, 0, 2, 3]), [-1, 16]),
    "padded_batch": lambda x: tf.pad(x, [[1, 1], [0, 0], [0, 0], [0, 0]]),
    "best_row": lambda x: tf.argmax(x, 0),
    "integer_mean": lambda x: tf.reduce_mean(tf.cast(x * 9, tf.int32), 0),
    "mask": lambda x: tf.where(x > 0),
    "diagonal": lambda x: tf.einsum("bb->b", tf.matmul(x[:, 0, 0], x[:, 1, 1], transpose_b=True)),
    "growing": lambda x: tf.while_loop(
        lambda y: tf.shape(y)[0] < 20, lambda y: [tf.concat([y, y], 0)], [x], [x.shape]
    ),
    "empty": lambda x: tf.cumsum(x[:, :0], 0),
    "bytes": lambda x: tf.reverse(tf.cast(x * 9, tf.int8), [0]),
    "strings": lambda x: tf.strings.to_number(tf.strings.as_string(x)) * x,
}


def with_gradient(function, differentiates=True):
    x = image()
    y = function(x)
    return [y, *tf.gradients(tf.reduce_sum(tf.sin(y)), x)] if differentiates else y


@pytest.mark.parametrize("name", SHARDED)
def test_it_stays_sharded(name):
    network = built(with_gradient, SHARDED[name], name not in NO_GRADIENT)
    optimized = lowered(network, 4)
    agrees(network, optimized)
    assert (skipped(optimized), optimized.ops["CollectiveGatherV2"]) == ({}, 0)


@pytest.mark.parametrize("target", RUNNERS)
@pytest.mark.parametrize("name", WITHOUT_FLOATS)
def test_other_merges_and_types(name, target):
    network = built(lambda: WITHOUT_FLOATS[name](image()))
    optimized = lowered(network, 2, target)
    agrees(network, optimized, RUNNERS[target])
    assert not skipped(optimized)


def test_the_first_top_k_stays_sharded():
    """TensorFlow can no longer run that version, so TopKV2 runs in its place."""
    network = built(lambda: list(tf.math.top_k(image(), 2)))
    old = built(lambda: list(tf.math.top_k(image(), 2)))
    (node,) = (node for node in old.graph_def.node if node.op == "TopKV2")
    node.op, node.attr["k"].i = "TopK", 2
    del node.input[1], node.attr["Tk"], node.attr["index_type"]
    optimized = lowered(old, 2)
    assert optimized.ops["TopK"] == 2 and node.name not in skipped(optimized)
    graph_def = optimized.graph_def
    graph_def.node.extend(node for node in network.graph_def.node if node.name == "TopKV2/k")
    for node in (node for node in graph_def.node if node.op == "TopK"):
        node.op = "TopKV2"
        node.input.insert(1, "TopKV2/k")
        del node.attr["k"]
    assert_agree(*(steps("stock", each, network, 1) for each in (graph_def, network.graph_def)))


@pytest.mark.parametrize("name", REPLICATED)
def test_it_runs_replicated_and_the_report_says_so(name):
    network = built(lambda: REPLICATED[name](tf.sin(image())))
    optimized = lowered(network, 4)
    agrees(network, optimized)
    assert any(
        "runs replicated" in why or "on the host" in why for why in skipped(optimized).values()
    )
    assert any("autoparallel skipped" in note for note in optimized.report.notes)


def test_switch_and_merge_run_on_the_host_and_the_batch_is_sharded_again():
    def build():
        x = image()
        with switch_merge():
            y = tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, y * x), (0, x))[1]
            y = tf.cond(tf.reduce_sum(x) > 0, lambda: y + 1, lambda: y - 1)
        return tf.tanh(y * x[:, :1])

    network = built(build)
    optimized = lowered(network)
    agrees(network, optimized)
    assert (optimized.ops["Tanh"], optimized.ops["LoopCond"]) == (2, 1)


def test_a_batch_norm_runs_whole_if_its_gradient_must():
    def turned(x):
        y = v1.nn.fused_batch_norm(x, w(4), w(4))[0]
        return tf.concat(tf.split(y, [1, -1])[::-1], 0) * x

    network = built(with_gradient, turned)
    agrees(network, lowered(network, 4))


def test_an_axis_of_which_each_replica_has_one_element_is_not_squeezed():
    network = built(lambda: tf.exp(tf.squeeze(batch("x", 1, 3, rows=4, static=True))))
    agrees(network, lowered(network, 4))


def test_sizes_of_two_feeds_are_known_not_to_broadcast():
    def build():
        x, y = batch("x", 3), batch("y", 3)
        return tf.gradients(tf.reduce_sum(tf.square(x * y - y)), [x, y])

    network = built(build)
    optimized = lowered(network)
    agrees(network, optimized)
    assert not optimized.ops["CollectiveGatherV2"]


@pytest.mark.parametrize("length", [1, 3])
def test_lengths_of_two_feeds_may_broadcast(length):
    def build():
        x = feed("x", noise(0, 8, 3, 2), shape=(None, None, 2))
        y = feed("y", noise(1, 8, length, 1), shape=(None, None, 1))
        return tf.gradients(tf.reduce_sum(tf.sin(x * y - y)), [x, y])

    network = built(build)
    optimized = lowered(network, 4)
    agrees(network, optimized)
    assert not skipped(optimized)


def test_the_shapes_of_a_language_model():
    def build():
        tokens, mask = (
            feed(name, np.arange(24).reshape(8, 3) % 5, np.int32, (None, None)) for name in "tm"
        )
        flat = tf.reshape(tokens, [-1, tf.shape(tokens)[1]])
        x = tf.gather(table := w(5, 5), flat) * tf.cast(mask != 0, tf.float32)[..., None]
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tokens[:, 1:], x[:, :-1])
        loss = tf.reduce_sum(losses * tf.cast(tokens[:, 1:] != 3, tf.float32))
        return [loss, tf.convert_to_tensor(tf.gradients(loss, table)[0])]

    network = built(build)
    optimized = lowered(network, 4)
    agrees(network, optimized)
    assert not skipped(optimized)


def test_tokens_and_labels_each_have_a_length():
    def build():
        x = feed("x", noise(0, 8, 3, 5), shape=(None, None, 5))
        labels = feed("y", np.arange(24).reshape(8, 3) % 5, np.int32, (None, None))
        rows = tf.reshape(labels, [-1]), tf.reshape(tf.sin(x), [-1, 5])
        return tf.gradients(
            tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(*rows)), x
        )

    network = built(build)
    optimized = lowered(network, 4)
    agrees(network, optimized)
    assert not skipped(optimized)


@pytest.mark.parametrize("seed", [None, 7])
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("target", RUNNERS)
def test_replicas_draw_different_numbers(target, static, seed):
    network = built(lambda: tf.nn.dropout(batch("x", 64, static=static) + 2, 0.5, seed=seed))
    optimized = lowered(network, 4, target)
    first, second = (x > 0 for x in steps(RUNNERS[target], optimized.graph_def, network))
    assert len({block.tobytes() for block in np.split(np.concatenate([first, second]), 8)}) == 8
    assert 0.3 < first.mean() < 0.7
    assert optimized.ops["RandomUniform"] == (1 if target == "tpu" else 4)
