"""`to_jax` of TensorFlow's own objects: functions, Python callables and Keras models."""

import dataclasses

import jax
import keras
import numpy as np
import pytest
import tensorflow as tf

from graphwright import InputError, RunError, to_jax
from tests.support.graphs import noise
from tests.support.pytrees import assert_close, gradient, tape_gradient

X = np.float32([0.3, -1.7, 2.0])


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Pair:
    first: object
    second: object


def test_pytrees_go_in_and_out_and_each_type_is_traced_once():
    traces = []

    def f(pair, extra, *, power, how="sum"):
        traces.append(pair.first.shape)
        y = getattr(tf, f"reduce_{how}")(sum([pair.first] * power) * pair.second["a"])
        return {"y": y, "rest": Pair(extra, [4.0, None, np.ones(2)])}

    function, extra = to_jax(f), (7, np.True_, None)
    for x in X, 2 * X, X[:2]:
        wanted = {"y": 6 * x.max(), "rest": Pair(extra, [4.0, None, np.ones(2)])}
        assert_close(function(Pair(x, {"a": 2.0}), extra, power=3, how="max"), wanted)
    found = jax.jit(lambda *xs: function(*xs, power=3, how="max"))(Pair(x, {"a": 2.0}), extra)
    assert_close(found, wanted)
    assert traces == [(3,), (2,)]
    dx = jax.grad(lambda pair: function(pair, extra, power=2)["y"])(Pair(X, {"a": 2.0}))
    assert_close(dx, Pair(np.full(3, 4), {"a": 2 * X.sum()}))


def test_declared_types_and_constants_are_met():
    f = tf.function(lambda i, n, wide: i * 10**10 // 7 % n if wide else i)
    concrete = f.get_concrete_function(tf.TensorSpec([None], tf.int64), 1000, True)
    i = np.int32([1, 2])
    assert to_jax(concrete)(i, 1000, True).tolist() == [428, 857]
    assert jax.jit(lambda i: to_jax(concrete)(i=i))(i).tolist() == [428, 857]
    length = tf.function(lambda text: tf.strings.length(text), [tf.TensorSpec([], tf.string)])
    assert to_jax(length)("abc") == 3


def test_captured_variables_are_read_at_each_call_and_are_weights():
    v, same_name = tf.Variable(X, name="v"), tf.Variable(np.float64(2), name="v")
    table = tf.constant(noise(0, 3, 200))
    f = tf.function(lambda x: (x * v)[None] @ table * tf.cast(same_name, tf.float32))
    function = to_jax(f)
    with pytest.raises(InputError, match="not known before a call"):
        _ = function.weights
    assert_close(jax.jit(function)(X), f(X))
    v.assign(-X)
    assert_close(function(X), f(X))
    assert list(function.variables) == ["v", "v_1"]
    with tf.GradientTape() as tape:
        y = f(X)
    found = jax.jit(jax.grad(lambda w: function(X, weights=w).sum()))(function.weights)
    assert_close(found, tape.gradient(y, function.variables), 1e-4)


def test_a_captured_table_is_copied():
    lookup, i = keras.layers.IntegerLookup(vocabulary=[5, 9]), np.int32([9, 5, 1])
    assert jax.jit(to_jax(lookup))(i).tolist() == [2, 1, 0]


def test_a_variable_is_written_only_outside_transformations():
    count = tf.Variable(2**40)

    def f(x):
        count.assign_add(1)
        return x

    function = to_jax(f)
    function(X)
    assert count.numpy() == 2**40 + 1
    for transformed in jax.jit(function), gradient(function):
        with pytest.raises(InputError, match="Call its `stateful"):
            transformed(X)
    state, _ = jax.lax.scan(function.stateful, function.state, X)
    assert (np.asarray(state["Variable"]), count.numpy()) == (2**40 + 4, 2**40 + 1)


def test_no_gradient_passes_through_an_assignment():
    v = tf.Variable(X)
    function = to_jax(lambda x: (v.assign_add(x * x), v * x)[1]).traced(X)
    pull = jax.grad(lambda state, x: function.stateful(state, x)[1].sum(), (0, 1))
    assert_close(pull(function.state, X), ({"Variable": X}, X + X * X))


def test_random_ops_move_on_between_calls_and_under_jit_need_a_key():
    function = to_jax(lambda: tf.raw_ops.RandomUniform(shape=[2], dtype=tf.float32))
    assert function().tolist() != function().tolist()
    key = jax.random.key(0)
    assert function(key=key).tolist() == jax.jit(function)(key=key).tolist()
    with pytest.raises(InputError, match="pass a `key`"):
        jax.jit(function)()


def test_a_generator_is_state():
    generator = tf.random.Generator.from_state([-5, 2**40, 7], "philox")
    function = to_jax(lambda _: generator.uniform([3])).traced(0)
    state, draws = jax.lax.scan(function.stateful, function.state, X)
    assert_close(list(draws), [generator.uniform([3]) for _ in X])
    assert [np.asarray(x).tolist() for x in state.values()] == [generator.state.numpy().tolist()]


def test_a_keras_model_takes_its_own_keywords():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4), keras.layers.Dropout(0.5)])
    function, x = to_jax(model), noise(0, 5, 3)
    assert set(function.weights) == {weight.path for weight in model.weights}
    assert_close(jax.jit(function)(x), model(x))
    state = function.state
    for _ in range(2):
        state, y = function.stateful(state, x, training=True)
        assert_close(y, model(x, training=True))
    assert to_jax(lambda x, key: x * key)(X, key=2).tolist() == (2 * X).tolist()


def test_custom_gradients_and_those_of_ops_on_the_host_are_tensorflows():
    rate = tf.Variable(0.25)

    @tf.custom_gradient
    def cubed(x):
        return x * x, lambda dy: dy * 3 * x * x * rate

    def inner(x):
        return tf.cond(x[0] > 0, lambda: cubed(x), lambda: tf.nn.silu(x))

    def f(x):
        return inner(x) + tf.function(cubed)(x) + tf.math.bessel_i0e(x) + cubed(tf.sin(x))

    function = to_jax(f)
    found = jax.jit(jax.vmap(gradient(function)))(np.stack([X, -X]))
    assert_close(list(found), [tape_gradient(f, X), tape_gradient(f, -X)])
    second = gradient(gradient(to_jax(tf.math.bessel_i0e)))(X)
    assert_close(second, tape_gradient(lambda x: tape_gradient(tf.math.bessel_i0e, x), X))


def test_python_control_flow_on_tensors_is_traced():
    def f(x):
        while tf.reduce_max(x) < 10:
            x *= 2
        return x

    assert_close(jax.jit(to_jax(f))(X), 8 * X)


@pytest.mark.parametrize(
    ("f", "why"),
    [
        (lambda x: tf.sin(x) * float(x.numpy().max()), "has no attribute 'numpy'"),
        (lambda x: tf.py_function(tf.sin, [x], tf.float32), "give `host_results`"),
    ],
)
def test_what_only_eager_mode_can_do_is_left_to_it(f, why):
    function = to_jax(f)
    assert_close(function(X), f(tf.constant(X)))
    assert_close(gradient(function)(X), tape_gradient(f, X))
    with pytest.raises(RunError, match=why):
        jax.jit(function)(X)


def test_a_shape_that_depends_on_values_needs_eager_mode():
    function = to_jax(lambda x: tf.cond(x[0] > 0, lambda: x[1:] ** 2, lambda: x))
    assert_close([function(X), function(-X)], [X[1:] ** 2, -X])
    assert_close(gradient(function)(X), 2 * X * [0, 1, 1])
    with pytest.raises(RunError, match="by the branch"):
        jax.jit(function)(X)


def test_a_result_that_is_no_array_is_refused():
    with pytest.raises(RunError, match="returns a RaggedTensor"):
        jax.jit(to_jax(lambda x: tf.RaggedTensor.from_row_lengths(x, [1, 2])))(X)
    assert jax.jit(to_jax(tf.function(lambda x: None)))(X) is None
