"""Derivatives of loops whose number of iterations depends on data."""

import jax
import numpy as np
import pytest
import tensorflow as tf

from graphwright import RunError, to_jax
from tests.support.graphs import feed
from tests.support.networks import built
from tests.support.pytrees import assert_close, gradient, tape_gradient

X = np.float32([0.3, -1.7, 2.0])


def grown(x, rate=1.3, **options):
    def body(y):
        return [y * rate + 0.1 * tf.sin(x * y)]

    return tf.while_loop(lambda y: tf.reduce_sum(y * y) < 50, body, [x], **options)[0]


def test_nested_loops_with_lists_and_weights_have_tensorflows_gradient():
    """The outer loop runs 0, 11 and 70 times, which is more than there are checkpoints."""
    w = tf.Variable([1.0, 1.1, 0.9])

    def f(x):
        def body(i, y, outputs):
            y = tf.cond(y[0] > 1, lambda: y * 0.9, lambda: y + 0.01 * grown(w + 4 * tf.cos(y) ** 2))
            return i + 1, y, outputs.write(i, tf.sin(y))

        start = 0, x, tf.TensorArray(tf.float32, 70, element_shape=[3])
        _, y, outputs = tf.while_loop(
            lambda i, *_: tf.cast(i, tf.float32) < x[2] * 5.2, body, start, maximum_iterations=70
        )
        return tf.reduce_sum(outputs.stack()) + tf.reduce_sum(y)

    function, xs = to_jax(f).traced(X), np.stack([-X, X, 9 * X])
    pull = jax.grad(lambda weights, x: function(x, weights=weights), (0, 1))
    weights, dxs = jax.jit(jax.vmap(pull, (None, 0)))(function.weights, xs)
    for x, dw, dx in zip(map(tf.constant, xs), weights["Variable"], dxs, strict=True):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = f(x)
        assert_close([dw, dx], tape.gradient(y, [w, x], unconnected_gradients="zero"), 1e-4)


def test_forward_mode_and_second_derivatives_work_too():
    function = to_jax(grown)
    second = tape_gradient(lambda x: tape_gradient(grown, x), X)
    found = jax.jit(lambda x: jax.jvp(gradient(function), [x], [np.ones_like(X)]))(X)
    assert_close(found, (tape_gradient(grown, X), second), 1e-4)


def test_the_backward_pass_does_not_print_again(capfd):
    def body(y):
        tf.print("at", y)
        return [y * 3]

    function = to_jax(lambda x: tf.while_loop(lambda y: y < 5, body, [x])[0], ordered=True)
    assert jax.jit(jax.grad(function))(1.0) == 9
    jax.effects_barrier()
    assert [line for line in capfd.readouterr().err.splitlines() if line[:2] == "at"] == [
        "at 1",
        "at 3",
    ]


def test_a_tape_that_would_take_too_much_memory_is_refused():
    function = to_jax(lambda x: tape_gradient(lambda x: grown(x, maximum_iterations=10_000), x))
    with pytest.raises(RunError, match="or a huge one"):
        jax.eval_shape(function, jax.ShapeDtypeStruct([10**6], np.float32))


def test_tensorflows_own_tape_compiles_if_it_is_bounded_or_not_read():
    def build(bound):
        def body(i, y):
            return i + 1, grown(tf.sin(y) + 3, maximum_iterations=bound)

        x = feed("x", X, shape=[None])
        y = tf.while_loop(lambda i, _: i < 2, body, (0, x))[1]
        return y, tf.gradients(y, x)

    bounded, free = built(build, 9), built(build, None)
    y, dx = bounded.run()[:2]
    assert_close(jax.jit(to_jax(bounded.graph_def, ["x"], ["out1"]))(X), (dx,), 1e-4)
    assert_close(jax.jit(to_jax(free.graph_def, ["x"], ["out0"]))(X), (y,))
    with pytest.raises(RunError, match="set maximum_iterations"):
        jax.jit(to_jax(free.graph_def, ["x"], ["out1"]))(X)
