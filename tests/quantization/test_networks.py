"""What the pass makes of whole networks, in both spellings."""

import numpy as np
import onnx
import pytest
import tensorflow as tf

from tests.support.engines import on_openvino
from tests.support.graphs import switch_merge
from tests.support.quantized import TARGETS, Network, error, normal

ENGINES = pytest.mark.parametrize("engine", TARGETS)


def checked(network, engine, most=0.06, **options):
    quantized = network.quantized(engine, **options)
    assert error(quantized.run(network.unseen), network.want()) < most
    return quantized


def convolutional(n, x):
    x = tf.nn.max_pool2d(tf.pad(n.relu(x), [[0, 0], [1, 1], [1, 1], [0, 0]]), 3, 1, "VALID")
    x = tf.nn.relu(n.conv(n.relu(x)) + n.conv(x, size=1))
    x = tf.nn.relu(n.conv(n.relu(x, size=1)) + x)
    x = tf.concat([n.relu(x, 8), n.relu(tf.nn.avg_pool2d(x, 3, 1, "SAME"), 4, 1), x], 3)
    x = n.conv(tf.concat([n.conv(x, 8), n.conv(x, 8, 1)], -1))
    return n.conv(tf.nn.relu6(n.depthwise(tf.nn.relu6(n.conv(x, 32, 1)))), size=1) + x


@pytest.mark.fires("quantize_layer", "move_levels", settles=False)
@pytest.mark.declines("quantize_table")
def test_levels_pass_through_pools_concats_and_residual_sums():
    quantized = checked(Network(convolutional), "tensorflow", 0.08, max_error=1)
    assert quantized.conversions == (1, 1)
    assert quantized.accuracy.shares == {"int8": 1}


def test_onnx_runtime_converts_only_at_the_ends(tmp_path):
    kernels = checked(Network(convolutional), "onnx", 0.08, max_error=1).kernels(tmp_path)
    assert (kernels["QuantizeLinear"], kernels["DequantizeLinear"], kernels["Conv"]) == (1, 1, 0)


def test_openvino_runs_the_same_file(tmp_path):
    network = Network(convolutional)
    (path := tmp_path / "int8.onnx").write_bytes(network.quantized("onnx", max_error=1).data)
    assert error(on_openvino(path, network.unseen), network.want()) < 0.08


@pytest.mark.declines("move_levels")
def test_a_pool_between_floats_stays_in_floats():
    def build(n, x):
        y = n.conv(x)
        return tf.nn.max_pool2d(y, 2, 1, "SAME") * tf.tanh(y)

    ops = checked(Network(build), "tensorflow").ops
    assert (ops["MaxPool"], ops["QuantizeV2"], ops["Cast"]) == (1, 1, 1)


def shared_residual(n, x):
    x = n.relu(x)
    first, second = tf.nn.relu(n.conv(x) + x), tf.nn.relu(n.conv(x) + x)
    return tf.concat([first, second, x], 1)


def dense_block(n, x):
    for _ in range(2):
        gain = n.weights(x.shape[-1])  # Some are negative.
        x = tf.concat([x, n.conv(tf.nn.relu(x * gain + n.weights(x.shape[-1])), 8)], 3)
    return n.conv(x)


def clipped_sum(n, x):
    x = tf.nn.relu6(n.conv(x) * 4)
    return n.conv(tf.nn.relu6(n.conv(x) * np.float32(np.linspace(0.1, 3, 16)) + x))


def joined_residual(n, x):
    joined = tf.concat([n.relu(x, 8), n.relu(x, 8)], 3)
    return n.relu(n.conv(joined) + joined)


def shared_weights(n, x):
    filters = n.weights(3, 3, 4, 4)
    return tf.nn.conv2d(tf.nn.relu(tf.nn.conv2d(x, filters, 1, "SAME")) * 3, filters, 1, "SAME")


def checked_input(n, x):
    with tf.control_dependencies([tf.debugging.assert_less(x, 100.0)]):
        return n.conv(n.relu(x))


def dead_channels(n, x):
    filters, bias = n.weights(3, 3, 4, 16), n.weights(16)
    filters[..., :4], filters[..., 4:6], bias[:2], bias[4] = 0, 1e-12, -50, 3
    return n.conv(tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, filters, 1, "SAME"), bias)))


SHAPES = {
    "a residual that others read": shared_residual,
    "a dense block": dense_block,
    "a clipped sum": clipped_sum,
    "a concat as a residual": joined_residual,
    "parts of both signs": lambda n, x: n.conv(tf.concat([n.relu(x), n.conv(x), x], 3)),
    "shared weights": shared_weights,
    "a gate": lambda n, x: n.conv(
        (y := tf.nn.swish(n.conv(x))) * n.conv(tf.reduce_mean(y, [1, 2], True), size=1)
    ),
    "a sum that broadcasts": lambda n, x: (
        n.conv(x) + n.conv(tf.reduce_max(x, [1, 2], True), size=1)
    ),
    "a layer added to itself": lambda n, x: n.conv((y := n.conv(x)) + y),
    "a stack of matrices": lambda n, x: n.dense(tf.nn.relu(n.dense(n.relu(x)))),
    "dead channels": dead_channels,
    "an assertion": checked_input,
}


@ENGINES
@pytest.mark.parametrize("name", SHAPES)
def test_each_shape_of_network_is_right(name, engine):
    quantized = checked(Network(SHAPES[name]), engine, max_error=1)
    assert quantized.accuracy.shares == {"int8": 1}
    if name == "an assertion":
        with pytest.raises(Exception, match=r"Condition|Assert|assert"):
            quantized.run(np.full((1, 8, 8, 4), 200, "f"))


@ENGINES
def test_other_sizes_of_image_work(engine):
    network = Network(
        lambda n, x: tf.nn.relu(n.conv(y := n.conv(x)) + y), declared=(None, None, None, 4)
    )
    x = normal(2, 2, (5, 11, 4))
    assert error(network.quantized(engine).run(x), network.want(x)) < 0.06


@ENGINES
def test_no_declared_shape_has_to_be_believed(engine):
    def build(n, x):
        x = n.conv(n.conv(x, stride=2), stride=3, size=4)
        return tf.nn.relu(n.conv(n.relu(x)) + x)

    network = Network(build, (20, 20, 4), declared=(None, None, None, 4))
    quantized = network.quantized(engine, trust_shapes=False)
    assert quantized.accuracy.shares == {"int8": 1}
    assert engine == "onnx" or quantized.conversions == (1, 1)
    for size in (20, 20), (13, 15), (1, 2):
        x = normal(2, 6, (*size, 4))
        assert error(quantized.run(x), network.want(x)) < 0.06


def with_outliers(seed, count, shape):
    x = normal(seed, count, shape)
    x[..., 3], x[..., 7] = x[..., 3] * 300, x[..., 7] + 200
    return x


@ENGINES
def test_outlying_channels_move_into_the_weights(engine):
    def build(n, x):
        weights = n.weights(32, 24)
        weights[[3, 7]] /= 100
        return tf.reshape(x, [-1, 32]) @ weights

    checked(Network(build, (8, 32), with_outliers), engine, 0.03)


@ENGINES
def test_a_rare_outlier_is_clipped(engine):
    network = Network(lambda n, x: n.conv(x, 4, 1), (128, 128, 4))
    network.samples[0, 0, 0] = 40
    checked(network, engine, 0.045)  # The input's levels alone would make 0.05 up to its extreme.


@ENGINES
def test_columns_of_very_different_scales_all_keep_their_digits(engine):
    scales = np.float32(10.0 ** np.linspace(-4, 4, 24))
    network = Network(lambda n, x: x @ (n.weights(32, 24) * scales), (16, 32))
    got = network.quantized(engine).run(network.unseen)
    assert error(got / scales, network.want() / scales) < 0.03


def test_the_bias_makes_up_for_the_rounding_of_weights():
    """The inputs lie far from zero, so any error of the weights shifts the result."""
    network = Network(lambda n, x: n.depthwise(x)[:, 1:-1, 1:-1], draw=lambda *a: normal(*a) + 6)
    quantized = network.quantized("onnx")
    x = normal(5, 200, (8, 8, 4)) + 6
    assert np.abs((quantized.run(x) - network.want(x)).mean((0, 1, 2))).max() < 4e-3


@ENGINES
def test_a_head_with_few_rows_takes_its_range_at_run_time(engine):
    network = Network(lambda n, x: x @ n.weights(32, 24), (32,))
    x = network.unseen * np.float32([[1e-2], [0], [1], [10], [1e3], [1e6]])
    got, want = network.quantized(engine).run(x), network.want(x)
    assert max(error(got[i], want[i]) for i in range(2, 6)) < 0.03
    assert np.abs(got - want)[:2].max() < 0.01


def ids(seed, count, shape):
    return np.random.default_rng(seed).integers(0, 600, (count, *shape), np.int32)


@ENGINES
@pytest.mark.fires("quantize_table", settles=False)
def test_tied_embeddings_are_stored_once_in_8_bits(engine):
    def build(n, x):
        table = tf.constant(n.weights(600, 128, scale=24) + n.weights(128))
        states = tf.tanh(n.dense(tf.reshape(tf.gather(table, x), [-1, 128]), 128))
        return tf.matmul(states, table, transpose_b=True)

    network = Network(build, (6,), ids)
    quantized = checked(network, engine)
    assert len(quantized.data) < 0.35 * network.graph_def.ByteSize()
    with pytest.raises(Exception, match="600"):
        quantized.run(np.full((1, 6), 600, np.int32))
    most = quantized.accuracy.error * 0.95
    assert network.quantized(engine, max_error=most).accuracy.stayed


def trained(n, x):
    def fake(x, low, high, **attrs):
        return tf.quantization.fake_quant_with_min_max_vars(x, low, high, **attrs)

    def conv(x):
        filters = fake(n.weights(3, 3, x.shape[-1], 8), -1.0, 1.0, narrow_range=True)
        ones = np.ones(8, "f")
        return tf.raw_ops.FusedBatchNormV3(
            x=tf.nn.conv2d(x, filters, 1, "SAME"),
            scale=n.weights(8) + 2,
            offset=n.weights(8),
            mean=n.weights(8),
            variance=ones,
            is_training=False,
        )[0]

    x = fake(tf.nn.relu6(conv(fake(x, -1.0, 3.0))), 0.0, 6.0)
    return fake(conv(x), -8.0, 5.0, num_bits=7)


@ENGINES
def test_a_model_trained_with_fake_quant_keeps_its_levels(engine):
    network = Network(trained)
    quantized = network.quantized(engine)
    steps = np.abs(quantized.run(network.unseen) - network.want()) / (13 / 127)
    assert steps.max() < 1.01
    assert np.mean(steps > 0.01) < 0.02
    assert quantized.accuracy.shares == {"int8": 1}
    if engine == "onnx":
        constants = {
            x.name: onnx.numpy_helper.to_array(x) for x in quantized.model.graph.initializer
        }
        nodes = (node for node in quantized.model.graph.node if node.op_type == "QuantizeLinear")
        found = [(float(constants[n.input[1]]), int(constants[n.input[2]])) for n in nodes]
        assert np.allclose(found, [(4 / 255, 64), (6 / 255, 0), (13 / 127, 78)])


def in_loop(n, x):
    weights = tf.constant(n.weights(24, 24))
    body = lambda i, h: (i + 1, tf.tanh(h @ weights))  # noqa: E731
    return tf.while_loop(lambda i, _: i < tf.shape(x)[0] + 1, body, (0, n.dense(x)))[1]


def in_frame(n, x):
    with switch_merge():
        return in_loop(n, x)


STAYING = {
    "loop": (in_loop, (32,)),
    "in a loop": (in_frame, (32,)),
    "groups": (lambda n, x: tf.nn.conv2d(n.conv(x), n.weights(3, 3, 4, 8), 1, "SAME"), (8, 8, 4)),
    "constant weights": (lambda n, x: (y := n.dense(x)) @ tf.transpose(y), (32,)),
    "not finite": (
        lambda n, x: n.dense(x) + tf.where(x[:, :1] > 0, n.dense(tf.sqrt(x[:, :1]), 24), 0),
        (32,),
    ),
}


@ENGINES
@pytest.mark.parametrize("reason", STAYING)
def test_the_report_says_why_a_layer_stayed(reason, engine):
    network = Network(*STAYING[reason])
    quantized = checked(network, engine, max_error=1)
    (stated,) = quantized.accuracy.stayed.values()
    assert reason in stated
    assert quantized.accuracy.shares.keys() == {"int8", "float32"}


def test_tensorflow_keeps_a_small_layer_between_floats():
    network = Network(lambda n, x: n.dense(tf.tanh(n.dense(x, 128)), 2), (128,))
    (reason,) = checked(network, "tensorflow").accuracy.stayed.values()
    assert reason == "it is too small to repay its conversions"


@pytest.mark.declines("quantize_layer")
def test_a_model_of_lookups_alone_gets_small():
    network = Network(lambda n, x: tf.gather(n.weights(600, 64), x), (6,), ids)
    assert len(checked(network, "tensorflow", 0.01).data) < 0.3 * network.graph_def.ByteSize()
