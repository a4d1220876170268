import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import graphwright
from tests.support.graphs import feed, noise, switch_merge, v1
from tests.support.networks import Images, assert_near, built, relative_error
from tests.support.structure import not_inlined

HALF = {"auto_mixed_precision": "ON"}
BFLOAT = {"auto_mixed_precision_onednn_bfloat16": "ON"}
VARIANTS = [
    (HALF, tf.float16, 1e-2),
    (BFLOAT, tf.bfloat16, 8e-2),
    ({"auto_mixed_precision_mkl": "ON"}, tf.bfloat16, 8e-2),
]


def all_nodes(result):
    return [*result.nodes.values(), *(n for f in result.functions.values() for n in f.node_def)]


def types(result, op, attr="T"):
    return {tf.as_dtype(node.attr[attr].type) for node in all_nodes(result) if node.op == op}


def mixed(build, config=HALF, tolerance=1e-2, **options):
    network = built(build)
    result = network.optimized({"remapping": "OFF"} | config, **options)  # A CPU is the judge.
    assert_near(network.run(result), network.run(), tolerance)
    return result


def dense(x, seed, width=32):
    return x @ (noise(seed, x.shape[-1], width) / 4)


def vectors(name="x"):
    return feed(name, noise(ord(name[0]), 4, 32))


@pytest.mark.parametrize(("config", "dtype", "tolerance"), VARIANTS)
@pytest.mark.parametrize("target", ["portable", "cpu", "gpu"])
def test_a_network_computes_in_16_bits(config, dtype, tolerance, target):
    result = mixed(lambda: Images(False).residual_network(), config, tolerance, target=target)
    assert types(result, "Conv2D") == types(result, "MatMul") == {dtype}
    for node in result.nodes.values():
        if "T" in node.attr and node.op != "Identity":
            allowed = [
                [c.allowed_values.list.type for c in kernel.constraint if c.name == "T"]
                for kernel in kernels.get_registered_kernels_for_op(node.op).kernel
            ]
            assert any(not each or node.attr["T"].type in each[0] for each in allowed), node


@pytest.mark.fires("use_float16")
def test_a_chain_needs_two_casts_and_half_the_bytes():
    def build():
        x = vectors()
        for seed in range(4):
            x = tf.nn.relu(tf.reshape(dense(x, seed, 128), [4, 128]) + noise(seed, 128))
        return x

    result = mixed(build)
    assert result.ops["Cast"] == 2
    assert result.report.bytes_after < 0.52 * result.report.bytes_before


def test_a_custom_gradients_node_stays_and_needs_no_casts():
    result = mixed(lambda: dense(tf.nn.silu(dense(vectors(), 0)), 1))
    assert (result.ops["IdentityN"], result.ops["Cast"]) == (1, 2)


def test_one_cast_serves_all_readers():
    result = mixed(
        lambda: tf.concat([dense(vectors(), 0), *[dense(x, 1) for x in [vectors("y")]]], 1)
    )
    assert result.ops["Cast"] == 3

    def build():
        x = vectors()
        return tf.concat([dense(x, seed) for seed in range(5)], 1)

    assert mixed(build).ops["Cast"] == 2


def test_what_follows_a_denied_op_stays_in_float32():
    def build():
        large = tf.exp(dense(vectors(), 0) + 14.0)
        shares = tf.reshape(large, [4, 32]) / tf.reduce_sum(large, 1, keepdims=True)
        return dense(shares, 1)

    result = mixed(build, tolerance=3e-2)
    assert types(result, "RealDiv") == types(result, "Exp") == {tf.float32}


@pytest.mark.parametrize(
    "masking",
    [
        lambda x, mask: x + (1 - tf.cast(mask, tf.float32)) * -1e9,
        lambda x, mask: tf.where(mask, x, -1e9),
    ],
)
def test_a_mask_too_large_for_float16_gives_no_nan(masking):
    def build():
        mask = feed("mask", np.arange(4 * 32).reshape(4, 32) >= 40, bool)
        return dense(tf.nn.softmax(masking(dense(vectors(), 0), mask)), 1)

    result = mixed(build)
    assert (types(result, "Softmax"), types(result, "MatMul")) == ({tf.float32}, {tf.float16})


@pytest.mark.parametrize(("scale", "why"), [(1e6, "overflow"), (1e-7, "lose their meaning")])
@pytest.mark.fires("use_bfloat16")
def test_weights_outside_the_range_stay_and_are_named(scale, why):
    def build():
        return tf.matmul(dense(vectors(), 0), noise(1, 32, 32) * np.float32(scale), name="odd")

    result = mixed(build)
    assert result.nodes["odd"].attr["T"].type == tf.float32
    assert any("odd" in note and why in note for note in result.report.notes)
    assert types(mixed(build, BFLOAT, 8e-2), "MatMul") == {tf.bfloat16}


@pytest.mark.parametrize("bound", [1e-7, 1 - 1e-7])
def test_an_epsilon_is_not_rounded_away(bound):
    def build():
        clip = tf.maximum if bound < 0.5 else tf.minimum
        p = clip(tf.nn.relu(dense(vectors(), 0) * 100), bound)
        return dense(p, 1), tf.cast(tf.equal(p, round(bound)), tf.float32) + 1

    mixed(build)


def test_a_fetched_product_is_float32_under_its_name():
    network = built(lambda: tf.matmul(vectors(), noise(0, 32, 8), name="logits"))
    network = network._replace(fetches=["logits:0"])
    result = network.optimized(HALF)
    assert types(result, "MatMul") == {tf.float16}
    assert_near(network.run(result), network.run(), 1e-2)


def test_weights_that_are_also_read_in_float32_are_stored_once():
    def build():
        weights = tf.constant(noise(0, 32, 64))
        return vectors() @ weights, tf.cos(vectors("y")[:1, :1] * weights)

    result = mixed(build)
    assert result.report.bytes_after < 1.2 * result.report.bytes_before


def test_classes_can_be_overridden():
    def build():
        return dense(tf.sin(tf.tanh(dense(vectors(), 0))), 1)

    assert types(mixed(build), "Sin") == {tf.float32}
    assert types(mixed(build, precision_classes={"Sin": "infer"}), "Sin") == {tf.float16}
    assert types(mixed(build, precision_classes={"MatMul": "deny"}), "MatMul") == {tf.float32}
    with pytest.raises(graphwright.InputError, match="Did you mean 'MatMul'"):
        mixed(build, precision_classes={"Matmul": "deny"})


@pytest.mark.parametrize(("config", "dtype", "tolerance"), VARIANTS[:2])
def test_the_third_batch_matmul_is_converted(config, dtype, tolerance):
    def build():
        x = feed("x", noise(0, 2, 4, 32))
        return tf.raw_ops.BatchMatMulV3(x=x, y=noise(1, 2, 8, 32) / 4, adj_y=True, Tout=tf.float32)

    result = mixed(build, config, tolerance)
    assert (types(result, "BatchMatMulV2"), result.ops["BatchMatMulV3"]) == ({dtype}, 0)


@pytest.mark.parametrize(
    ("config", "options", "why"),
    [
        (HALF, {"hardware": "p100"}, "compute capability 7.0"),
        (BFLOAT, {"hardware": "v100"}, "compute capability 8.0"),
        (HALF, {"target": "tpu"}, "a TPU computes in bfloat16"),
    ],
)
def test_a_device_without_the_type_gets_a_warning(config, options, why):
    result = mixed(lambda: dense(vectors(), 0), config, 1e-6, **options)
    assert why in result.report.warnings[0]


def test_an_op_without_a_kernel_stays():
    def build():
        x = tf.transpose(tf.reshape(vectors(), [2, 2, 32]), [1, 0, 2])
        weights, zeros = noise(0, 36, 16), np.zeros((2, 4), np.float32)
        return tf.raw_ops.BlockLSTMV2(
            seq_len_max=2,
            x=x,
            cs_prev=zeros,
            h_prev=zeros,
            w=weights,
            wci=zeros[0],
            wcf=zeros[0],
            wco=zeros[0],
            b=weights[0],
        ).h

    result = mixed(build, BFLOAT, 1e-6)
    assert any("BlockLSTMV2" in note and "bf16" in note for note in result.report.notes)


def _training_step(resource):
    m = Images(False, weight=lambda value: v1.Variable(value, use_resource=resource))
    loss = tf.reduce_mean(m.residual_network(training=True) ** 2)
    with tf.control_dependencies([v1.train.GradientDescentOptimizer(0.01).minimize(loss)]):
        return tf.identity(loss)


@pytest.mark.parametrize("resource", [True, False])
def test_training_keeps_its_variables_and_hears_of_loss_scaling(resource):
    result = mixed(lambda: _training_step(resource), tolerance=3e-2)
    assert types(result, "Conv2DBackpropFilter") == {tf.float16}
    assert types(result, "FusedBatchNormV3") == types(result, "FusedBatchNormGradV3")
    assert types(result, "VarHandleOp" if resource else "VariableV2", "dtype") == {tf.float32}
    assert "loss scaling" in result.report.warnings[0]


def test_bfloat16_and_inference_need_no_loss_scaling():
    assert not built(_training_step, True).optimized(BFLOAT).report.warnings
    assert not mixed(lambda: dense(tf.stop_gradient(vectors()), 0)).report.warnings


def test_a_reference_variable_is_cast_after_the_update_that_its_reader_depends_on():
    def build():
        x, v = vectors(), v1.Variable(noise(0, 32, 32), use_resource=False)
        first = tf.matmul(x, v)
        with tf.control_dependencies([first]):
            update = v1.assign(v, noise(1, 32, 32))
        with tf.control_dependencies([update]):
            return first, tf.matmul(x, v)

    assert types(mixed(build), "MatMul") == {tf.float16}


def _recurrence():
    weights = tf.constant(noise(0, 32, 32) / 4)
    return v1.while_loop(
        lambda i, _: i < 3, lambda i, h: (i + 1, tf.tanh(h @ weights)), (0, vectors())
    )[1]


def test_a_switch_merge_loop_has_no_cast_inside():
    with switch_merge():
        result = mixed(lambda: dense(_recurrence(), 1))
    assert (result.ops["Cast"], types(result, "Tanh")) == (2, {tf.float16})


@pytest.mark.parametrize(
    "around",
    [
        lambda f, x: v1.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, f(h)), (0, x))[1],
        lambda f, x: tf.cond(feed("p", True, bool), lambda: f(x), lambda: x),
        lambda f, x: not_inlined(f)(x),
    ],
)
@pytest.mark.fires("pass_weights_in_16_bits")
def test_functions_get_their_weights_in_16_bits(around):
    def build():
        weights = tf.constant(noise(0, 128, 128) / 8)
        return around(lambda h: tf.tanh(h @ weights), feed("x", noise(1, 4, 128)))

    result = mixed(build)
    assert types(result, "MatMul") == {tf.float16}
    assert result.report.bytes_after < 0.55 * result.report.bytes_before
    assert result.function_ops["Cast"] == 2


def test_a_frozen_loop_gets_its_weights_in_16_bits():
    weights = tf.Variable(noise(0, 128, 128) / 8)

    @tf.function(input_signature=[tf.TensorSpec([4, 128], name="x")], autograph=False)
    def recur(x):
        return tf.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, tf.tanh(h @ weights)), (0, x))

    frozen = convert_variables_to_constants_v2(recur.get_concrete_function(), False)
    source, fetch, x = frozen.graph.as_graph_def(), frozen.outputs[1].name, noise(1, 4, 128)
    result = graphwright.optimize(source, HALF, fetches=[fetch])
    assert result.report.bytes_after < 0.55 * result.report.bytes_before
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(v1.GraphDef.FromString(result.serialize()), name="")
        got = session.run(fetch, {"x:0": x})
    np.testing.assert_allclose(got, recur(x)[1], atol=5e-3)


@pytest.mark.fires("emulate_float16", settles=False)  # Asked again, it rounds again.
def test_emulation_rounds_around_float32_ops():
    network = built(lambda: dense(tf.tanh(dense(vectors(), 0)), 1))
    result = network.optimized({"auto_mixed_precision_cpu": "ON"})
    assert types(result, "MatMul") == types(result, "Tanh") == {tf.float32}

    def half(x):
        return x.astype(np.float16).astype(np.float32)

    h = half(np.tanh(half(half(network.feeds["x:0"]) @ half(noise(0, 32, 32) / 4))))
    expected = half(h @ half(noise(1, 32, 32) / 4))
    got = network.run(result)[0]
    assert np.mean(got == expected) > 0.9
    assert np.array_equal(got, half(got))


def test_a_saved_model_can_still_be_trained(tmp_path):
    model = tf.Module()
    model.w = tf.Variable(noise(0, 8, 8))
    spec = [tf.TensorSpec([None, 8])]
    model.call = tf.function(lambda x: tf.tanh(x @ model.w) @ model.w, spec, autograph=False)
    tf.saved_model.save(model, str(tmp_path / "before"))
    graphwright.optimize(tmp_path / "before", HALF).save(tmp_path / "after")

    def gradient(name):
        loaded = tf.saved_model.load(str(tmp_path / name))
        with tf.GradientTape() as tape:
            y = loaded.call(noise(1, 4, 8))
        return [y.numpy(), tape.gradient(y, loaded.w).numpy()]

    assert 0 < relative_error(gradient("after"), gradient("before")) < 1e-2


def halves_left(result):
    return {
        n.op
        for n in all_nodes(result)
        for a in n.attr.values()
        if {a.type, *a.list.type} & {14, 19}
    }


@pytest.mark.parametrize("config", [HALF, BFLOAT])
@pytest.mark.parametrize("build", [lambda: Images(False).residual_network(), _recurrence])
@pytest.mark.fires("use_float32")
def test_to_float32_leaves_no_16_bit_node(config, build):
    network = built(build)
    narrow = network.optimized(config)
    wide = network.optimized(source=narrow.graph_def, to_float32=True)
    assert halves_left(narrow) and not halves_left(wide)
    assert not wide.ops["Cast"] + wide.function_ops["Cast"]
    assert_near(network.run(wide), network.run(), 2e-2)


def test_to_float32_keeps_the_types_of_feeds_fetches_variables_and_bits():
    def build():
        x, v = feed("x", noise(0, 4, 8), np.float16), v1.Variable(np.float16(noise(1, 8, 8)))
        y = tf.tanh(x @ v)
        return y, tf.bitcast(tf.abs(x), tf.int16)

    network = built(build)
    result = network.optimized(to_float32=True)
    assert types(result, "MatMul") == types(result, "Tanh") == {tf.float32}
    assert_near(network.run(result), network.run(), 2e-3)


def test_to_float32_reaches_into_a_keras_lstm():
    inputs = keras.Input((5, 4))
    hidden = keras.layers.LSTM(8, return_sequences=True, dtype="mixed_float16")(inputs)
    model = keras.Model(inputs, keras.layers.Dense(2)(hidden))
    concrete = tf.function(model, autograph=False).get_concrete_function(
        tf.TensorSpec([2, 5, 4], name="x")
    )
    frozen = convert_variables_to_constants_v2(concrete, lower_control_flow=False)

    def build():
        x = feed("x", noise(0, 2, 5, 4))
        return tf.import_graph_def(frozen.graph.as_graph_def(), {"x": x}, [frozen.outputs[0].name])

    network = built(build)
    result = network.optimized(to_float32=True)
    assert not halves_left(result)
    assert_near(network.run(result), network.run(), 1e-2)
