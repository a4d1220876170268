"""Recurrent layers of both Kerases, frozen, and loops that only look like them."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from tests.support.executors import assert_agree, on
from tests.support.graphs import check, noise
from tests.support.networks import Built, assert_near
from tests.support.rules import batch

RULES = {"lstm_as_block", "cell_as_block", "hoist_projection"}


def frozen(layer, steps=5, masked=False):
    x = noise(0, 3, 5, 4)
    x[0, 3:] *= not masked

    def call(x):
        mask = {"mask": tf.reduce_any(x != 0, -1)} if masked else {}
        return layer(x, **mask)

    call(tf.constant(x))
    layer.set_weights([noise(i, *w.shape) for i, w in enumerate(layer.get_weights())])
    concrete = tf.function(call, autograph=False).get_concrete_function(
        tf.TensorSpec([None, steps, 4])
    )
    function = convert_variables_to_constants_v2(concrete, lower_control_flow=False)
    return Built(
        function.graph.as_graph_def(),
        [y.name for y in function.outputs],
        {function.inputs[0].name: x},
        [],
    )


L, OLD = keras.layers, tf_keras.layers
CASES = {
    "lstm": (lambda: frozen(L.LSTM(6)), "lstm_as_block"),
    "all_states": (
        lambda: frozen(L.LSTM(6, return_sequences=True, return_state=True)),
        "lstm_as_block",
    ),
    "both_ways": (lambda: frozen(L.Bidirectional(L.LSTM(6, use_bias=False))), "lstm_as_block"),
    "old_lstm": (lambda: frozen(OLD.RNN(OLD.LSTMCell(6), return_sequences=True)), "lstm_as_block"),
    "gate_by_gate": (lambda: frozen(OLD.RNN(OLD.LSTMCell(6, implementation=1))), "lstm_as_block"),
    "any_length": (lambda: frozen(L.LSTM(6), steps=None), "cell_as_block"),
    "masked": (lambda: frozen(L.LSTM(6), masked=True), "cell_as_block"),
    "gru": (lambda: frozen(L.GRU(6, reset_after=False, return_sequences=True)), "cell_as_block"),
    "reset_after": (lambda: frozen(L.GRU(6)), "hoist_projection"),
    "relu_lstm": (lambda: frozen(L.LSTM(6, activation="relu")), "hoist_projection"),
    "simple": (lambda: frozen(L.SimpleRNN(6), steps=None), "hoist_projection"),
}


@pytest.mark.parametrize("name", CASES)
def test_for_a_cpu(name):
    build, rule = CASES[name]
    network = build()
    optimized = network.optimized(target="cpu")
    assert RULES & set(optimized.rules) == {rule}
    assert_near(network.run(optimized), network.run())
    empty = network._replace(feeds={name: x[:0] for name, x in network.feeds.items()})
    assert [x.shape for x in empty.run(optimized)] == [x.shape for x in empty.run()]
    assert bool(optimized.functions) == (rule != "lstm_as_block")
    assert optimized.report.bytes_after < optimized.report.bytes_before
    for executor in "numpy", "xla":
        assert_agree(on(executor, network._replace(graph_def=optimized.graph_def)), network.run())


@pytest.mark.parametrize("name", ["lstm", "any_length", "gru"])
@pytest.mark.declines("lstm_as_block", "cell_as_block")
def test_portable_output_only_hoists(name):
    network = CASES[name][0]()
    optimized = network.optimized()
    assert RULES & set(optimized.rules) == {"hoist_projection"}
    assert_near(network.run(optimized), network.run())
    assert not RULES & set(network.optimized(exact=True, target="cpu").rules)


@pytest.mark.parametrize("target", ["portable", "cpu"])
@pytest.mark.declines("hoist_projection")
def test_a_state_that_reaches_a_step_keeps_its_loop(target):
    def fired(last):
        layers = keras.Sequential([L.LSTM(6, return_sequences=True), L.Lambda(last)])
        return RULES & set(frozen(layers).optimized(target=target).rules)

    assert fired(lambda y: y > 0)
    assert not fired(tf.floor)


def by_hand(
    steps=5,
    start=0,
    index=lambda t: t,
    state=lambda x: x[0, :, :3] * 0.5,
    dtype=np.float32,
    swap=False,
    examples=None,
):
    """TensorFlow 1's cell: one matrix, the gates in another order, and a forget bias."""
    examples = batch("x", 2, 5, 4) if examples is None else examples
    x = tf.cast(tf.transpose(examples, [1, 0, 2]), dtype)
    sequence = tf.TensorArray(dtype, 5, element_shape=[None, 4]).unstack(x)

    def step(t, h, c):
        gates = tf.concat([sequence.read(index(t)), h], 1) @ noise(0, 7, 12).astype(dtype) + noise(
            1, 12
        ).astype(dtype)
        i, j, f, o = tf.split(gates, 4, 1)
        c = c * tf.sigmoid(f + 1.0) + tf.sigmoid(i) * tf.tanh(j)
        h = tf.tanh(c) * tf.sigmoid(o)
        return (t + 1, c, h) if swap else (t + 1, h, c)

    shapes = tf.TensorShape([]), *[tf.TensorShape([None, 3])] * 2
    return tf.while_loop(lambda t, *_: t < steps, step, (start, x[0, :, 1:], state(x)), shapes)


@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({}, "lstm_as_block"),
        ({"steps": 4}, "cell_as_block"),
        ({"start": 1}, "cell_as_block"),
        ({"index": lambda t: 4 - t}, "cell_as_block"),
        ({"swap": True}, "cell_as_block"),
        ({"state": lambda _: tf.ones([1, 3])}, None),
        ({"dtype": np.float64}, None),
    ],
)
def test_loops_written_by_hand(options, rule):
    after = check(lambda: by_hand(**options), bits=False, target="cpu")
    assert RULES & set(after.rules) == {rule} - {None}
