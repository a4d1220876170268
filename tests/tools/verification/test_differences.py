"""Models that plainly differ never pass, and those that differ by rounding do."""

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright import Check
from tests.support.graphs import feed, noise, switch_merge, v1
from tests.support.networks import built
from tests.support.structure import not_inlined

W = noise(0, 8, 6)
OFF = W * np.float32(1.05)


def graph(model, weights):
    return built(lambda: model(feed("x", noise(9, 2, 8), shape=(None, 8)), weights))


def compared(model, other=OFF, check=None, second=None):
    a, b = graph(model, W), graph(second or model, other)
    return graphwright.verify(a.graph_def, b.graph_def, check, fetches=a.fetches)


def pixels(x):
    return 500 + 300 * tf.tanh(x @ noise(1, 8, 24))


def coarse(x):
    return tf.tanh(tf.cast(x, tf.bfloat16))


def in_a_loop(x, w):
    body = lambda i, y, z: (i + 1, y + x @ w, z + coarse(x))  # noqa: E731
    return tf.while_loop(lambda i, *_: i < 2, body, (0, x @ W, coarse(x)))[1]


def in_a_branch(x, w):
    return tf.cond(x[0, 0] > 0, lambda: (x @ w, coarse(x)), lambda: (-x @ w, coarse(-x)))[0]


DIFFERING = {
    "masked_logit": lambda x, w: x @ w + np.float32([0, 0, 0, 0, 0, -1e9]),
    "mostly_masked": lambda x, w: x @ w + np.float32([0, *[-1e9] * 5]),
    "masked_by_inputs": lambda x, w: tf.where(x[:, :6] > 0.5, -1e9, x @ w),
    "masked_by_infinity": lambda x, w: x @ w + np.float32([0, 0, 0, 0, 0, -np.inf]),
    "boxes_beside_scores": lambda x, w: tf.concat([pixels(x), tf.sigmoid(x @ w) / 100], 1),
    "small_probabilities": lambda x, w: tf.nn.softmax(x @ w + np.float32([40, 0, 0, 0, 0, 0])),
    "tiny_numbers": lambda x, w: tf.concat([x, (x @ w) * 1e-20], 1),
    "shared_offset": lambda x, w: x @ w + 1e4,
    "offset_of_each_column": lambda x, w: x @ w + np.float32(1e4 + 1000.3 * np.arange(6)),
    "offset_in_doubles": lambda x, w: tf.cast(x @ w, tf.float64) + 1e4,
    "one_small_row": lambda x, w: tf.stack([x @ W * 1e6, x @ w, x @ W * 1e5]),
    "complex": lambda x, w: tf.complex(x @ w, x @ W) * np.complex64([1e8, *[1] * 5]) ** 1,
    "constant_beside_a_giant": lambda _, w: tf.concat([w[0], [1e9]], 0),
    "constant_with_an_offset": lambda _, w: tf.constant(w + 2e3),
    "bfloat16_unused": lambda x, w: (coarse(x), x @ w)[1],
    "bfloat16_for_a_shape": lambda x, w: tf.reshape(x @ w, [tf.shape(coarse(x))[0], -1]),
    "bfloat16_weights": lambda x, w: x @ w + tf.cast(tf.constant(W[0], tf.bfloat16), tf.float32),
    "bfloat16_mask": lambda x, w: x @ w * tf.cast(tf.cast(x[:, :1] > -9, tf.bfloat16), tf.float32),
    "bfloat16_in_an_untaken_branch": lambda x, w: tf.cond(
        tf.constant(False), lambda: tf.cast(coarse(x), tf.float32) @ w, lambda: x @ w
    ),
    "bfloat16_in_the_same_call": lambda x, w: not_inlined(lambda x: (x @ w, coarse(x)))(x)[0],
    "bfloat16_in_the_same_loop": in_a_loop,
    "bfloat16_in_the_same_branch": in_a_branch,
    "empty_for_usual_inputs": lambda x, w: tf.boolean_mask(x @ w, x[:, 0] > 30),
    "zero_for_usual_inputs": lambda x, w: tf.nn.relu(x @ w - 100),
}


@pytest.mark.parametrize("name", DIFFERING)
def test_weights_that_are_five_percent_off_are_a_mismatch(name):
    assert compared(DIFFERING[name]).mismatches


@pytest.mark.parametrize("name", DIFFERING)
def test_weights_that_are_a_last_bit_off_pass(name):
    found = compared(DIFFERING[name], np.nextafter(W, noise(3, 8, 6)))
    assert found.passed, found.lines()


def test_one_wrong_column_among_many_is_named():
    other = W.copy()
    other[:, 4] *= 1.01
    found = compared(lambda x, w: (x @ w) * np.float32([1e6, 1e3, 1, 1, 1e-3, 1]), other)
    assert ", 4]" in found.mismatches["out0:0"]


def test_each_result_has_the_tolerance_of_its_own_types():
    found = compared(lambda x, w: [x @ w, tf.cast(coarse(x), tf.float32) @ W * w[0, 0] / W[0, 0]])
    assert (list(found.mismatches), list(found.errors)) == (["out0:0"], ["out1:0"])
    assert found.tolerance == 0.1


def test_a_stated_tolerance_replaces_the_usual_one():
    assert compared(lambda x, w: x @ w, check=Check(tolerance=0.1)).passed
    assert compared(lambda x, w: x @ w, check=Check(tolerance=0.01)).mismatches


UNRESPONSIVE = {
    "empty": lambda x, w: tf.boolean_mask(x @ w, x[:, 0] > 1e9),
    "all zero": lambda x, w: tf.nn.relu(x @ w - 1e9),
    "the same": lambda x, w: tf.sigmoid(x @ w + 1e9),
}
ALSO_UNRESPONSIVE = [
    lambda x, w: tf.nn.softmax(x @ w + np.float32([1e9, 0, 0, 0, 0, 0])),
    lambda x, w: tf.argmax(x @ w + np.float32([0, 1e9, 0, 0, 0, 0]), 1),
    lambda x, w: x @ w > 1e9,
    lambda x, w: tf.shape(tf.where(x @ w > 1e9))[0],
    lambda x, w: tf.tanh(x @ w) + 1e8,
    lambda x, w: tf.tanh(x @ w + 1e9) @ W.T,
    lambda x, w: tf.cond(tf.reduce_max(x @ w) > 1e9, lambda: 1.0, lambda: 2.0),
    lambda x, w: not_inlined(lambda x: tf.minimum(x @ w, -1e9))(x),
]


@pytest.mark.parametrize("check", [None, Check(inputs={"x": noise(4, 3, 8)})])
def test_a_result_that_does_not_respond_is_not_compared(check):
    found = compared(
        lambda x, w: [f(x, w) for f in (*UNRESPONSIVE.values(), *ALSO_UNRESPONSIVE)], check=check
    )
    assert not found.errors and not found.mismatches
    for index, state in enumerate(UNRESPONSIVE):
        assert f"it is {state} in the original" in found.uncompared[f"out{index}:0"]


def vanishing(odd_layer=None):
    """No scale of the inputs gets through all these layers. One of them takes the given weights."""

    def model(x, w):
        for layer in range(6):
            x = tf.tanh(x @ (w if layer == odd_layer else W) @ W.T / 1000 + 0.5)
        return tf.nn.softmax(x)

    return model


@pytest.mark.parametrize("check", [None, Check(inputs={"x": noise(4, 3, 8)})])
def test_a_signal_that_vanishes_is_compared_in_stages(check):
    found = compared(vanishing(0), np.nextafter(W, noise(3, 8, 6)), check)
    assert found.passed, found.lines()


@pytest.mark.parametrize("odd_layer", [0, 2])
def test_stages_hide_no_layer_whose_weights_differ(odd_layer):
    found = compared(vanishing(odd_layer), noise(5, 8, 6))
    assert found.uncompared and not found.errors


def test_given_inputs_that_saturate_a_result_prove_nothing():
    saturating = Check(inputs={"x": 1e3 + noise(4, 3, 8)})
    assert compared(lambda x, w: tf.tanh(x @ np.abs(w)), check=saturating).uncompared


def test_a_class_that_holds_near_the_given_inputs_is_compared():
    check = Check(inputs={"x": np.tile(W.T[2], (3, 1))})
    assert compared(lambda x, w: tf.argmax(x @ w, 1), check=check).passed


def test_a_result_that_is_constant_by_construction_is_compared():
    def constants(x, _):
        beside = not_inlined(lambda x: (x + 1, tf.zeros([2])))(x)[1]
        values, where = tf.unique(x[:, 0])
        classes = tf.tile(["a"], tf.shape(tf.gather(values, where)))
        return [
            classes,
            tf.zeros([3]),
            tf.zeros([0]),
            tf.shape(x),
            tf.zeros_like(x),
            x * 0.0,
            beside,
        ]

    assert compared(constants).passed


def split_in_two(x, w):
    return x[:, :3] @ w[:3] + x[:, 3:] @ w[3:]


CANCELLING = {
    "many_sums_near_zero": lambda y: y @ noise(2, 6, 20000),
    "one_minus_sigmoid": lambda y: 1 - tf.sigmoid(y @ noise(2, 6, 2000)),
    "log_of_probabilities": lambda y: tf.math.log(tf.nn.softmax(y @ noise(2, 6, 3) * 3)),
    "log_softmax": lambda y: tf.nn.log_softmax(tf.reshape(y @ noise(2, 6, 3000), [-1, 3])),
    "far_tails": lambda y: tf.exp(-tf.square(y) * 3),
    "mean_taken_off": lambda y: (y @ noise(2, 6, 2000) + 100.5) - 100.5,
    "dead_and_live_units": lambda y: tf.nn.relu(y @ noise(2, 6, 5000)),
}


@pytest.mark.parametrize("name", CANCELLING)
def test_another_order_of_summation_passes(name):
    after = CANCELLING[name]
    found = compared(lambda x, w: after(x @ w), W, second=lambda x, w: after(split_in_two(x, w)))
    assert found.passed and max(found.errors.values()) > 0, found.lines()


def stepping(update, start):
    def model(x, w):
        with tf.control_dependencies([update(v1.Variable(np.float32(start), name="v"), x, w)]):
            return x + 1

    def verdict(other):
        a, b = graph(model, W), graph(model, other)
        return graphwright.verify(a.graph_def, b.graph_def, fetches=[*a.fetches, *a.init])

    return verdict


def total(x, w):
    return tf.reduce_sum(x @ w, 0)


GIANT = np.float32([1e9, 0, 0, 0, 0, 0])
UPDATES = {
    "beside_a_giant_weight": (lambda v, x, w: v.assign_add(total(x, w)), GIANT),
    "beside_a_giant_update": (lambda v, x, w: v.assign_add(total(x, w) + GIANT), np.ones(6)),
    "with_an_offset": (lambda v, x, w: v.assign_add(total(x, w) + 5e3), np.ones(6)),
    "far_below_the_old_value": (lambda v, x, w: v.assign(total(x, w) * 1e-9), np.ones(6)),
    "beside_bfloat16": (
        lambda v, x, w: tf.group(v.assign_add(total(x, w) / 100), coarse(x)),
        np.ones(6),
    ),
}


@pytest.mark.parametrize("name", UPDATES)
def test_a_variable_is_compared_as_a_result_is(name):
    verdict = stepping(*UPDATES[name])
    assert list(verdict(OFF).mismatches) == ["variable v"]
    assert verdict(np.nextafter(W, np.float32(9))).passed


def test_a_step_that_changes_nothing_is_not_compared():
    verdict = stepping(lambda v, x, w: v.assign_add(tf.nn.relu(total(x, w) - 1e9)), np.ones(6))
    assert list(verdict(OFF).uncompared) == ["variable v"]


def test_a_read_before_the_update_is_constant_by_construction():
    def model(x, w):
        v = v1.Variable(np.ones(6, np.float32))
        with tf.control_dependencies([before := v.read_value() * 2]):
            updated = v.assign_add(total(x, w))
        with tf.control_dependencies([updated]):
            return tf.identity(before)

    a = graph(model, W)
    assert graphwright.verify(a.graph_def, a.graph_def, fetches=[*a.fetches, *a.init]).passed


@pytest.mark.parametrize("check", [None, Check(inputs={"x": noise(4, 3, 8)})])
def test_results_of_other_types(check):
    def model(x, w):
        y = x @ w
        levels = tf.quantization.quantize(y, -9, 9, tf.quint8).output
        return [tf.as_string(y, precision=1), tf.cast(y * 100, tf.int64), levels]

    assert len(compared(model, W, check).errors) == 3
    assert len(compared(model, OFF, check).mismatches) == 3


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
@pytest.mark.parametrize("name", ["masked_logit", "boxes_beside_scores", "tiny_numbers"])
def test_narrow_types_hide_no_other_weights(name, dtype):
    def narrow(x, w):
        return DIFFERING[name](tf.cast(tf.cast(x, dtype), tf.float32), w)

    assert compared(DIFFERING[name], W, second=narrow).passed
    assert not compared(DIFFERING[name], noise(5, 8, 6), second=narrow).passed


@switch_merge()
def test_switch_and_merge_are_followed_too():
    def model(x, w):
        return tf.cond(x[0, 0] > 0, lambda: tf.cast(coarse(x), tf.float32) @ w, lambda: x @ w)

    assert compared(model, W).tolerance == 0.1
    assert compared(in_a_loop).mismatches and compared(in_a_branch).mismatches
    assert compared(ALSO_UNRESPONSIVE[6]).uncompared
