import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright import InputError, RunError
from tests.support.executors import assert_agree
from tests.support.graphs import feed, noise, v1
from tests.support.networks import Images, built

L = keras.layers


def converted(build, *arguments, **options):
    network = built(build, *arguments)
    function = graphwright.to_jax(
        network.graph_def,
        list(network.feeds),
        network.fetches,
        initializers=network.init,
        **options,
    )
    return function, list(network.feeds.values()), network


def convolutional():
    x = inputs = keras.Input((8, 8, 3))
    x = L.MaxPool2D()(L.ReLU(6)(L.BatchNormalization()(L.Conv2D(4, 3, padding="same")(x))))
    x = L.GlobalAveragePooling2D()(x + L.DepthwiseConv2D(3, padding="same", activation="swish")(x))
    return keras.Model(inputs, L.Dense(3)(x)), noise(0, 2, 8, 8, 3)


def transformer():
    inputs = keras.Input((5,), dtype="int32")
    x = L.Embedding(9, 8)(inputs)
    x = L.LayerNormalization()(x + L.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True))
    x = L.LayerNormalization()(x + L.Dense(8)(L.Dense(16, activation="gelu")(x)))
    return keras.Model(inputs, x), np.int32([[1, 8, 0, 3, 3], [2, 5, 7, 1, 0]])


def recurrent():
    inputs = keras.Input((5, 3))
    return keras.Model(inputs, L.LSTM(4)(inputs)), noise(0, 2, 5, 3)


@pytest.mark.parametrize("make", [convolutional, transformer, recurrent])
def test_the_gradient_of_the_weights_equals_tensorflows(make, tmp_path):
    keras.utils.set_random_seed(0)
    model, x = make()
    for index, weight in enumerate(model.weights):  # So that its value tells which it is.
        weight.assign_add(np.abs(noise(index, *weight.shape)) / 4)
    model.export(tmp_path, verbose=False)
    feed_name = f"serve_{model.inputs[0].name}"
    function = graphwright.to_jax(tmp_path, [feed_name], ["StatefulPartitionedCall"])
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.sin(model(x)))
    expected = tape.gradient(loss, model.trainable_weights)
    found = jax.jit(jax.grad(lambda w, x: jnp.sin(function(x, weights=w)[0]).sum()))(
        function.weights, x
    )
    largest = max(np.abs(tf.convert_to_tensor(each)).max() for each in expected)
    for weight, gradient in zip(model.trainable_weights, expected, strict=True):
        names = [k for k, value in function.weights.items() if np.array_equal(value, weight)]
        total = sum(found[name] for name in names)
        np.testing.assert_allclose(total, tf.convert_to_tensor(gradient), 0, 1e-4 * largest)


def test_the_gradient_of_a_feed_equals_tensorflows_also_at_kinks():
    def build():
        x = feed("x", [-1, 0, 0, 6, 2])
        kinked = (
            tf.nn.relu(x) + tf.nn.relu6(x) + tf.abs(x) + tf.maximum(x, 0.0) + tf.minimum(2.0, x)
        )
        quantized = tf.quantization.fake_quant_with_min_max_args(x, -0.5, 3)
        y = tf.reduce_sum(kinked + quantized + x * tf.stop_gradient(x))
        return y, tf.gradients(y, x)

    network = built(build)
    function, x = graphwright.to_jax(network.graph_def, ["x"], ["out0"]), network.feeds["x:0"]
    value, gradient = jax.jit(jax.value_and_grad(lambda x: function(x)[0]))(x)
    assert_agree([np.array(value), np.array(gradient)], network.run()[:2])


def test_constants_are_weights_of_a_frozen_graph():
    function, (x,), network = converted(lambda: Images(False).residual_network())
    assert_agree(list(map(np.array, function(x))), network.run()[:1])
    last = next(name for name, w in function.weights.items() if w.shape == (4, 5))
    np.testing.assert_allclose(
        function(x, weights={last: 2 * function.weights[last]})[0], 2 * function(x)[0], 1e-5
    )
    with pytest.raises(InputError, match="no weight 'Konst'"):
        function(x, weights={"Konst": 0})


def test_an_integer_feed_gets_no_gradient():
    function, (x, i), _ = converted(lambda: tf.gather(feed("x", [1, 2, 3]), feed("i", 1, np.int32)))
    dx, di = jax.grad(lambda *feeds: function(*feeds)[0], (0, 1), allow_int=True)(x, i)
    assert (dx.tolist(), di.dtype) == ([0, 1, 0], jax.dtypes.float0)


def _branching():
    x = feed("x", [0.5, 2.0])
    y = tf.cond(x[0] > 0, lambda: tf.sin(x), lambda: x * x)
    return tf.while_loop(lambda y: y[1] < 9, lambda y: [y * 2], [y])[0]


def test_vmap_takes_branches_and_loops():
    function, _, network = converted(_branching)
    xs = np.float32([[0.5, 2], [-1, 4], [-3, 0.1]])
    expected = [network._replace(feeds={"x:0": x}).run()[0] for x in xs]
    assert_agree(list(np.array(jax.jit(jax.vmap(function))(xs)[0])), expected)


def test_shard_map_without_tensorflow(tmp_path):
    def grown(row):
        return tf.while_loop(lambda y: tf.norm(y) < 3, lambda y: [y + tf.sin(y / 2)], [row])[0]

    def build():
        x = feed("x", noise(0, 8, 3), shape=(None, 3))
        y = tf.cast(tf.map_fn(grown, tf.cast(x @ noise(1, 3, 3), tf.float64)), tf.float32)
        return y, tf.gradients(y, x)

    network = built(build)
    (tmp_path / "model.pb").write_bytes(network.graph_def.SerializeToString())
    np.save(tmp_path / "x.npy", network.feeds["x:0"])
    script = """if True:
        import sys, jax, numpy as np, graphwright
        sys.modules["tensorflow"] = None
        function = graphwright.to_jax("model.pb", ["x"], ["out0"])
        mesh, rows = jax.sharding.Mesh(jax.devices(), "i"), jax.sharding.PartitionSpec("i")
        sharded = jax.shard_map(function, mesh=mesh, in_specs=rows, out_specs=rows)
        (y,) = jax.jit(sharded)(np.load("x.npy"))
        assert len(y.devices()) == 4
        np.save("y.npy", [y, jax.jit(jax.grad(lambda x: sharded(x)[0].sum()))(np.load("x.npy"))])"""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    assert_agree(list(np.load(tmp_path / "y.npy")), network.run()[:2])


def _noisy():
    x = feed("x", [1.0, 2.0])
    with tf.control_dependencies([tf.print("first", x)]):
        second = tf.print("second", x * 2)
    with tf.control_dependencies([second, tf.debugging.Assert(x[0] > 0, ["not positive"])]):
        return x + 1


def test_prints_keep_their_order_on_request(capfd):
    function, (x,), _ = converted(_noisy, ordered=True)
    jax.jit(function)(x)
    jax.effects_barrier()
    assert capfd.readouterr().err.splitlines()[-2:] == ["first [1 2]", "second [2 4]"]


def test_an_assertion_fails_also_under_jit():
    function, (x,), _ = converted(_noisy)
    with pytest.raises(RunError, match="not positive"):
        function(-x)
    with pytest.raises(Exception, match="not positive"):
        jax.block_until_ready(jax.jit(function)(-x))


def _root():
    return tf.linalg.sqrtm(feed("x", [[2, 1], [0, 4]])) + 1


def test_an_op_without_a_lowering_runs_on_the_host():
    function, (x,), network = converted(_root, host="tensorflow")
    assert_agree([np.array(jax.jit(function)(x)[0])], network.run()[:1])
    assert jax.vmap(function)(np.stack([x, 2 * x]))[0].shape == (2, 2, 2)
    with pytest.raises(RunError, match="runs on the host, so it has no gradient"):
        jax.grad(lambda x: function(x)[0].sum())(x)
    with pytest.raises(InputError, match="lacks these ops: MatrixSquareRoot"):
        converted(_root)


def test_the_result_of_a_host_op_is_declared_and_checked():
    def build():
        return tf.raw_ops.Where(condition=feed("x", [1, 0, 3]) > 0, name="places")

    function, (x,), _ = converted(build)
    with pytest.raises(RunError, match="host_results"):
        jax.jit(function)(x)
    function, *_ = converted(build, host_results={"places": jax.ShapeDtypeStruct((2, 1), np.int64)})
    assert jax.jit(function)(x)[0].tolist() == [[0], [2]]
    with pytest.raises(Exception, match=r"int64\[3, 1\], but int64\[2, 1\] was declared"):
        jax.block_until_ready(jax.jit(function)(x + 1))


def test_random_numbers_need_a_key_and_variables_stay_unwritten():
    function, *_ = converted(lambda: tf.random.normal([3]))
    draws = [function(key=jax.random.key(seed))[0].tolist() for seed in (0, 0, 1)]
    assert draws[0] == draws[1] != draws[2]
    with pytest.raises(InputError, match="pass a `key`"):
        function()
    function, *_ = converted(lambda: v1.Variable(1.0, name="v").assign_add(1.0))
    with pytest.raises(InputError, match="write the variable 'v'"):
        function()


def _wide():
    x = tf.cast(feed("x", [0.1, 0.7, 0.3]), tf.float64)
    offset = v1.Variable(np.float64([1e9 + 0.25] * 3), name="offset")
    y = (x + offset) - np.float64([1e9, 1e9, 1e9 + 0.125])
    places = (tf.cast(x * 1000, tf.int64) * 10**10 + tf.range(3, dtype=tf.int64)) // 7 % 3
    y = tf.gather(tf.sin(y), places) * tf.cumsum(y)[tf.argmax(y)]
    y = tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, tf.sin(y) * 2), (0, y))[1]
    return tf.cast(tf.reduce_sum(y), tf.float32)


def test_64_bit_types_keep_their_width_inside():
    function, (x,), network = converted(
        lambda: (y := _wide(), tf.gradients(y, y.graph.get_tensor_by_name("x:0")))
    )
    value, gradient = network.run()[:2]

    def f(x):
        return function(x)[0]

    values = f(x), jax.jit(f)(x), jax.vmap(jax.jit(f))(x[None])[0]
    assert_agree(list(map(np.array, values)), [value] * 3)
    in_a_scan = jax.grad(lambda x: jax.lax.map(f, x[None])[0])
    gradients = jax.grad(f), jax.grad(jax.jit(f)), jax.jit(jax.jacfwd(f)), in_a_scan
    assert_agree([np.array(each(x)) for each in gradients], [gradient] * 4)


def test_64_bit_types_are_narrowed_at_the_boundary():
    function, (x,), _ = converted(lambda: tf.sin(feed("x", [1.0, 2.0], np.float64)))
    assert function(x)[0].dtype == jax.jit(function)(x)[0].dtype == np.float32
    second = jax.grad(lambda x: jax.grad(lambda x: function(x)[0].sum())(x).sum())(x)
    np.testing.assert_allclose(second, -np.sin(x), 1e-6)
    with jax.enable_x64(True):
        np.testing.assert_allclose(function(x)[0], np.sin(x), 1e-14)


def test_a_shape_may_depend_on_a_feed_that_is_not_differentiated():
    def build():
        return tf.boolean_mask(feed("x", noise(0, 2000)), feed("m", noise(1, 2000)) > 0)

    function, (x, mask), _ = converted(build)
    np.testing.assert_array_equal(jax.grad(lambda x: function(x, mask)[0].sum())(x), mask > 0)


def test_an_index_out_of_range_fails():
    function, (x, i), _ = converted(lambda: tf.gather(feed("x", [1, 2]), feed("i", 2, np.int64)))
    with pytest.raises(RunError, match=r"not in \[0, 2\)"):
        function(x, i)
    with pytest.raises(Exception, match=r"not in \[0, 2\)"):
        jax.block_until_ready(jax.jit(function)(x, i))


def test_a_function_without_checks_to_make_can_be_exported():
    def build():
        return tf.gather(feed("x", [1, 2]), feed("i", [2, 1], np.int64) // 1)

    unchecked, (x, i), _ = converted(build, check_indices=False)
    assert jax.export.export(jax.jit(unchecked))(x, i).call(x, i)[0].tolist() == [0, 2]
    constant, *_ = converted(lambda: tf.gather(feed("x", [1, 2]), [1]))
    assert jax.export.export(jax.jit(constant))(x).call(x)[0].tolist() == [2]


def test_a_traced_index_gathers_from_a_variable_of_strings():
    def build():
        return tf.strings.length(tf.gather(v1.Variable(["a", "bc"]), feed("i", [1, 0], np.int32)))

    function, (i,), _ = converted(build)
    assert jax.jit(function)(i)[0].tolist() == [2, 1]
