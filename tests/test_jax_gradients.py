"""`to_jax` uses the gradient that a model gives a node, or refuses to differentiate it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import function as old_functions
from tensorflow.python.saved_model.loader_impl import parse_saved_model

import graphwright
from graphwright import RunError
from tests.support.graphs import feed, switch_merge, v1
from tests.support.networks import built

X = np.float32([0.3, -1.7, 100])


@tf.custom_gradient
def straight_through(x):
    return tf.round(x), lambda dy: dy


@tf.custom_gradient
def reversed_gradient(x):
    return tf.identity(x), lambda dy: -dy


@tf.custom_gradient
def log1pexp(x):
    """Its ops would give NaN at 100."""
    e = tf.exp(x)
    return tf.minimum(tf.math.log(1 + e), 100), lambda dy: dy * (1 - 1 / (1 + e))


@tf.custom_gradient
def clipped(x):
    only_for_the_gradient = tf.cos(x) + 2
    return tf.raw_ops.PreventGradient(
        input=x
    ), lambda dy: tf.minimum(dy, 0.5) * only_for_the_gradient


class Model(tf.Module):
    def __init__(self):
        self.w = tf.Variable([1.0, 2.0, 3.0], name="w")
        self.rates = {"a.b": tf.Variable(0.25, name="rate")}

    def scaled_by_a_variable(self, x):
        return tf.custom_gradient(lambda x: (x * 1, lambda dy: -self.rates["a.b"] * dy))(x) * x

    def of_a_variable(self, x):
        @tf.custom_gradient
        def f(x):
            return x * self.w, lambda dy, variables: (dy * 5, [dy * x * 7])

        return f(x)

    def several(self, x):
        @tf.custom_gradient
        def f(a, i, b):
            return (a * b, tf.argmax(a), a + b), lambda p, _, s: (None, None, p * 2 + s * a)

        product, place, total = f(x * 2, tf.cast(x, tf.int32), tf.sin(x))
        return product + total * tf.cast(place, tf.float32)

    def sparse(self, x):
        @tf.custom_gradient
        def f(x):
            rows = tf.constant([2, 2, 0])
            return x * 1, lambda dy: tf.IndexedSlices(dy, rows, tf.shape(x))

        return f(x) * [1.0, 2.0, 4.0]

    def in_a_branch(self, x):
        outer = tf.sin(x)
        f = tf.custom_gradient(lambda x: (x * 2, lambda dy: dy * outer))
        return tf.cond(x[0] > 0, lambda: f(x) * x, lambda: reversed_gradient(x))

    def in_a_loop(self, x):
        return tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, log1pexp(y)), (0, x))[1]


CASES = {
    "straight_through": lambda _, x: straight_through(x) * x,
    "stable": lambda _, x: log1pexp(x),
    "not_linear": lambda _, x: clipped(x) * x,
    "nested_call": lambda _, x: tf.function(lambda x: reversed_gradient(tf.sin(x)))(x * 2),
    "swish": lambda _, x: tf.nn.silu(x),
    "wide": lambda _, x: tf.cast(log1pexp(tf.cast(x, tf.float64)), tf.float32),
    **{name: each for name, each in vars(Model).items() if name[0] != "_"},
}


def saved(folder, case, **options):
    model = Model()
    model.f = tf.function(lambda x: case(model, x), [tf.TensorSpec([3], name="x")], autograph=False)
    tf.saved_model.save(model, folder, model.f, tf.saved_model.SaveOptions(**options))
    (header,) = parse_saved_model(str(folder)).meta_graphs
    (output,) = header.signature_def["serving_default"].outputs.values()
    return model, graphwright.to_jax(folder, ["serving_default_x"], [output.name])


def total(function):
    return lambda x, weights=None: function(x, weights=weights)[0].sum()


def in_tensorflow(case, model, x):
    x = tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.reduce_sum(case(model, x))
    return map(tf.convert_to_tensor, tape.gradient(y, [x, model.w], unconnected_gradients="zero"))


@pytest.mark.parametrize("name", CASES)
def test_a_stored_gradient_is_used(name, tmp_path):
    model, function = saved(tmp_path, CASES[name])
    xs = np.stack([X, -X])
    wanted = [list(in_tensorflow(CASES[name], model, x)) for x in xs]
    dx, dw = jax.grad(jax.jit(total(function)), (0, 1))(X, function.weights)
    np.testing.assert_allclose(dx, wanted[0][0], 1e-5, 1e-6)
    np.testing.assert_allclose(dw.get("w", 0), wanted[0][1], 1e-5, 1e-6)
    batched = jax.jit(jax.vmap(jax.grad(total(function))))(xs)
    np.testing.assert_allclose(batched, [each[0] for each in wanted], 1e-5, 1e-6)


def test_a_stored_gradient_has_a_gradient_too(tmp_path):
    _, function = saved(tmp_path, lambda _, x: log1pexp(x) * straight_through(x))
    x = X / np.float32([1, 1, 50])
    first = jax.grad(total(function))
    s = jax.nn.sigmoid(x)
    found = jax.grad(lambda x: first(x).sum())(x)
    np.testing.assert_allclose(found, s * (1 - s) * np.round(x) + 2 * s, 1e-5)


def converted(build):
    network = built(lambda: (y := build(x := feed("x", X)), tf.gradients(y, x)))
    return graphwright.to_jax(network.graph_def, ["x"], ["out0"]), network.run()[:2]


def overridden(name):
    def build(x):
        with v1.get_default_graph().gradient_override_map({"Tanh": name}):
            return tf.tanh(x) * x

    return build


def with_library_gradient(x):
    @old_functions.Defun(tf.float32, tf.float32)
    def backward(x, dy):
        return dy * tf.cos(x) * 3

    @old_functions.Defun(tf.float32, grad_func=backward)
    def forward(x):
        return tf.floor(x)

    return tf.reshape(forward(x * 2), [3]) * x


def with_a_dead_branch(x):
    with switch_merge():
        return tf.cond(x[1] > 0, lambda: tf.sqrt(x), lambda: x * x)


@pytest.mark.parametrize(
    "build", [overridden("Identity"), with_library_gradient, with_a_dead_branch]
)
def test_a_gradient_of_a_plain_graph(build):
    function, (_, wanted) = converted(build)
    np.testing.assert_allclose(jax.grad(jax.jit(total(function)))(X), wanted, 1e-5)


LACKING = {
    "plain": reversed_gradient,
    "overridden": overridden("Neg"),
    "wide": lambda x: tf.cast(reversed_gradient(tf.cast(x, tf.float64)), tf.float32),
    "in_a_branch": lambda x: tf.cond(x[0] > 0, lambda: reversed_gradient(x), lambda: x),
    "in_a_loop": lambda x: tf.map_fn(reversed_gradient, x),
}


@pytest.mark.parametrize("name", LACKING)
def test_a_gradient_that_the_file_lacks_is_refused(name):
    function, (wanted, _) = converted(LACKING[name])
    np.testing.assert_allclose(jax.jit(function)(X)[0], wanted, 1e-6)
    for differentiate in jax.grad, jax.jacfwd, lambda f: jax.grad(jax.jit(f)):
        with pytest.raises(RunError, match="lacks its custom gradient"):
            differentiate(total(function))(X)


def test_a_saved_model_without_its_gradients_is_refused(tmp_path):
    _, function = saved(tmp_path, CASES["stable"], experimental_custom_gradients=False)
    with pytest.raises(RunError, match="lacks its custom gradient"):
        jax.vmap(jax.grad(total(function)))(X[None])


def test_a_missing_gradient_that_nothing_needs_is_not_refused():
    function, (_, wanted) = converted(lambda x: x * tf.stop_gradient(reversed_gradient(x)))
    np.testing.assert_allclose(jax.grad(total(function))(X), wanted)
    assert jnp.array_equal(jax.jvp(function, (X,), (np.ones_like(X),))[1][0], X)
