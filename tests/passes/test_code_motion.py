import numpy as np
import pytest
import tensorflow as tf

import graphwright
from tests.support.graphs import check, feed, noise, v1


def operands(taken=True):
    return feed("p", taken, bool), feed("x", noise(0, 2, 2)), feed("w", noise(1, 2, 2))


@pytest.mark.parametrize("taken", [True, False])
@pytest.mark.fires("sink_into_branch")
def test_each_branch_takes_the_work_that_only_it_needs(taken):
    def build():
        p, x, w = operands(taken)
        product, shared = x @ w, tf.abs(x)
        left, right = tf.reduce_max(product * product, 0), tf.reduce_min(tf.floor(w), 0)
        return tf.cond(p, lambda: left + shared, lambda: right - shared)

    after = check(build)
    assert set(after.ops) == {"Placeholder", "Abs", "StatelessIf", "Identity"}
    assert (after.function_ops["MatMul"], after.function_ops["Floor"]) == (1, 1)


@pytest.mark.parametrize("index", [0, 1, 2])
def test_a_case_takes_it_too(index):
    def build():
        _, x, w = operands()
        first, last = tf.split(x @ w, 2)
        branches = [lambda: first * last, lambda: x[:1], lambda: w[:1]]
        return tf.switch_case(feed("index", index, np.int32), branches)

    after = check(build)
    assert (after.ops["MatMul"], after.function_ops["Split"]) == (0, 1)


def test_work_with_another_reader_stays():
    def build():
        p, x, w = operands()
        product = x @ w
        negated = -product
        return tf.cond(p, lambda: negated * x, lambda: x), product

    after = check(build)
    assert (after.ops["MatMul"], after.ops["Neg"]) == (1, 0)


@pytest.mark.declines("sink_into_branch")
def test_what_the_predicate_needs_stays():
    def build():
        _, x, w = operands()
        positive = tf.reduce_max(x @ w) > 0
        return tf.cond(positive, lambda: tf.cast(positive, tf.float32), lambda: 2.0)

    assert not check(build).rules["sink_into_branch"]


def test_effects_and_reads_of_a_reference_stay():
    def build():
        p, x, _ = operands(False)
        counter = v1.Variable(1.0, use_resource=False)
        v1.global_variables_initializer()
        counted = -v1.assign_add(counter, 1.0)
        return tf.cond(p, lambda: x * counted, lambda: x), tf.abs(counted)

    assert not check(build, init=["init"]).rules["sink_into_branch"]


def test_off_leaves_the_work_outside():
    def build():
        p, x, w = operands()
        product = x @ w
        return tf.cond(p, lambda: -product, lambda: x)

    assert check(build, {"experimental_conditional_code_motion": "OFF"}).ops["MatMul"] == 1


def test_a_reloaded_model_keeps_its_gradient(tmp_path):
    model = tf.Module()
    model.w = tf.Variable(noise(0, 2, 2))

    @tf.function(input_signature=[tf.TensorSpec([2, 2])], autograph=False)
    def call(x):
        product = tf.tanh(x @ model.w)
        return tf.cond(x[0, 0] > 0, lambda: product * product, lambda: x)

    def gradient(folder):
        loaded = tf.saved_model.load(str(folder))
        with tf.GradientTape() as tape:
            y = loaded.call(tf.ones([2, 2]))
        return tape.gradient(y, loaded.w)

    model.call = call
    tf.saved_model.save(model, str(tmp_path / "before"))
    result = graphwright.optimize(tmp_path / "before")
    result.save(tmp_path / "after")
    assert any("sink_into_branch" in entry.rules for entry in result.report.passes)
    np.testing.assert_allclose(gradient(tmp_path / "after"), gradient(tmp_path / "before"), 1e-6)
