"""Compares what a JAX function gives with what TensorFlow does."""

import jax
import numpy as np
import tensorflow as tf


def assert_close(found, wanted, tolerance=1e-5):
    assert jax.tree.structure(found) == jax.tree.structure(wanted)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(a, b, tolerance, tolerance, equal_nan=False)


def tape_gradient(function, x):
    x = tf.convert_to_tensor(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.reduce_sum(function(x))
    return tf.convert_to_tensor(tape.gradient(y, x))


def gradient(function):
    return jax.grad(lambda x: function(x).sum())
