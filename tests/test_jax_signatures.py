"""A SavedModel's signatures in JAX: by their keys, with state, exported, and made by jax2tf."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import tensorflow as tf
from jax.experimental import jax2tf

from graphwright import InputError, RunError, Runtime, to_jax
from tests.support.graphs import noise
from tests.support.pytrees import assert_close

L = keras.layers


def exported(function, *arguments):
    """The arguments are arrays, or pairs of a symbolic shape and a type."""
    specs = [
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(x[0]), x[1]) if type(x) is tuple else x
        for x in arguments
    ]
    return jax.export.deserialize(jax.export.export(jax.jit(function))(*specs).serialize()).call


def test_a_training_step_carries_its_state_through_a_scan(tmp_path):
    model = keras.Sequential(
        [keras.Input((3,)), L.Dense(4), L.BatchNormalization(), L.Dropout(0.5)]
    )
    optimizer = keras.optimizers.Adam(0.1, epsilon=0.01)
    optimizer.build(model.trainable_weights)
    spec = tf.TensorSpec([None, 3], name="x")

    def train(x, weights):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - 1) ** 2 * weights)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return {"loss": loss}

    train = tf.function(train, [spec, tf.TensorSpec([], name="weights")], autograph=False)
    predict = tf.function(lambda x: {"y": model(x)}, [spec], autograph=False)
    root = tf.Module()
    root.held = [variable.value for variable in (*model.variables, *optimizer.variables)]
    tf.saved_model.save(root, tmp_path, {"train": train, "serving_default": predict})

    step, serve, xs = to_jax(tmp_path, signature="train"), to_jax(tmp_path), noise(0, 3, 5, 3)
    state, found = jax.lax.scan(step.stateful, step.state, {"x": xs, "weights": np.ones(3)})
    assert_close(list(found["loss"]), [train(x, 1.0)["loss"] for x in xs])
    assert np.asarray(state["adam/iteration"]) == 3
    assert_close(serve.stateful(state, x=xs[0])[1], predict(xs[0]))
    assert_close(
        exported(serve.stateful, state, ("b, 3", np.float32))(state, xs[1])[1], predict(xs[1])
    )
    with pytest.raises(InputError, match="Call its `stateful"):
        step(x=xs[0], weights=1.0)
    with pytest.raises(InputError, match=r"no variable 'adam/iterations'\. Did you mean"):
        step.stateful({"adam/iterations": 0}, x=xs[0], weights=1.0)
    with pytest.raises(TypeError, match="need a value: weights"):
        step(x=xs[0])
    with pytest.raises(InputError, match=r"x must have the shape \[\?,3\], not \(3,\)"):
        serve(xs[0, 0])
    with pytest.raises(TypeError, match="no input 'z'"):
        serve({"z": xs[0]})


def test_sizes_may_be_symbolic():
    x = inputs = keras.Input((None,), dtype="int32")
    x = L.Embedding(9, 4, mask_zero=True)(x)
    x = L.LayerNormalization()(x + L.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True))
    x = L.Conv1D(4, 2, padding="causal")(L.Reshape((-1, 4))(x))
    x = L.Conv2D(2, 2, dilation_rate=2)(L.Reshape((3, 3, 1))(L.LSTM(9)(x)))
    model = keras.Model(inputs, L.Flatten()(x))

    def f(tokens):
        y, count = model(tokens), tf.shape(tokens)[0]
        rows = tf.gather(tf.tile(y, [2, 1]), tf.range(1, 2 * count))
        return rows[:count] / tf.cast(tf.size(tokens), tf.float32)

    call = exported(to_jax(f), ("b, t", np.int32))
    for tokens in np.int32([[1, 8, 0]]), np.int32([[2, 5], [7, 1], [3, 0]]):
        assert_close(call(tokens), f(tokens))
    assert np.isnan(call(tokens + 2)).all()  # An index is out of range.


def test_a_model_from_jax2tf_runs_and_has_its_gradient(tmp_path):
    def f(w, x):
        return {"y": jnp.tanh(x @ w).ravel(), "i": x.argmax(1)}

    w, root = noise(0, 3, 4), tf.Module()
    root.w = tf.Variable(w, name="w")
    converted = jax2tf.convert(
        f, polymorphic_shapes=[None, "b, _"], native_serialization_platforms=["tpu", "cpu"]
    )
    spec = tf.TensorSpec([None, 3], name="x")

    def serve(x):
        root.count.assign(root.count + tf.shape(x)[0] // 9)
        return converted(root.w, x)

    root.count, root.f = tf.Variable(0, name="count"), tf.function(serve, [spec], autograph=False)
    tf.saved_model.save(root, tmp_path, root.f)

    function, x = to_jax(tmp_path), noise(1, 5, 3)
    with Runtime("xla").load(tmp_path) as session:
        assert_close(session.run({"x": x[:2]}, ["y"]), [f(w, x[:2])["y"]])
    assert_close(exported(function, ("n, 3", np.float32))(x), f(w, x))
    with pytest.raises(RunError, match="would write the variable 'count'"):
        function(noise(2, 9, 3))
    found = jax.jit(jax.grad(lambda w: function(x, weights={"w": w})["y"].sum()))(w)
    assert_close(found, jax.grad(lambda w: f(w, x)["y"].sum())(w))
