"""The error, and the layers that go back to more bits for it."""

import math

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright.tools.calibration.error import ErrorSum
from tests.support.graphs import run, v1
from tests.support.quantized import TARGETS, Network, Quantized, error

BFLOAT16, FLOAT16 = "auto_mixed_precision_onednn_bfloat16", "auto_mixed_precision"


def one_fragile_layer(n, x):
    """Its two halves nearly cancel, so what is left of them is mostly their error."""
    x = tf.tanh(n.dense(x, 48))
    weights = n.weights(48, 24)
    pair = np.concatenate([weights * 30, weights * -30 + n.weights(48, 24)], 1)
    first, second = tf.split(tf.matmul(x, pair, name="fragile"), 2, 1)
    return n.dense(tf.tanh(first + second))


@pytest.fixture(scope="module")
def fragile():
    return Network(one_fragile_layer, (32,))


@pytest.mark.parametrize("engine", TARGETS)
def test_the_layer_that_hurts_goes_back(fragile, engine):
    loose, tight = (fragile.quantized(engine, max_error=most) for most in (9, None))
    assert (loose.accuracy.stayed, loose.accuracy.shares) == ({}, {"int8": 1})
    assert loose.accuracy.error > 0.1 > tight.accuracy.error
    assert tight.accuracy.stayed == {"fragile": "it would exceed the error budget"}
    assert tight.accuracy.shares["float32"] == pytest.approx(
        48 * 48 / (32 * 48 + 48 * 48 + 24 * 24)
    )
    assert error(tight.run(fragile.unseen), fragile.want()) < 0.1


@pytest.mark.parametrize("engine", TARGETS)
def test_the_error_is_that_of_every_fourth_sample(fragile, engine):
    quantized, held = fragile.quantized(engine, max_error=9), fragile.samples[3::4]
    got, want = quantized.run(held), fragile.want(held)
    ((name, found, top),) = (vars(each).values() for each in quantized.accuracy.outputs)
    assert (name, top) == ("y", np.mean(got.argmax(1) == want.argmax(1)))
    assert found == pytest.approx(error(got, want), rel=1e-2)
    assert (quantized.accuracy.samples, quantized.accuracy.held_back) == (24, 6)


def test_held_back_samples_that_happen_to_be_easy_do_not_decide():
    network = Network(lambda n, x: one_fragile_layer(n, x) * x[:, :1] + n.dense(x), (32,))
    network.samples[3::4, 0] = 0
    loose, tight = (network.quantized("onnx", max_error=most) for most in (99, 0.04))
    assert loose.accuracy.error < 0.04 < error(loose.run(network.unseen), network.want())
    assert error(tight.run(network.unseen), network.want()) < 0.04


def test_the_held_back_samples_shape_nothing(fragile):
    others = fragile.samples.copy()
    others[3::4] *= 3
    first, second = (
        fragile.quantized("onnx", max_error=99, calibration={"x": x})
        for x in (fragile.samples, others)
    )
    assert first.data == second.data
    assert first.accuracy.error != second.accuracy.error


@pytest.mark.parametrize("engine", TARGETS)
def test_it_is_an_error_if_no_layer_is_left(fragile, engine):
    with pytest.raises(graphwright.OptimizationError, match=r"1e-05.* error of y is still 0\.0"):
        fragile.quantized(engine, max_error=1e-5)


def test_it_is_an_error_if_there_is_no_layer():
    with pytest.raises(graphwright.OptimizationError, match="no product or convolution"):
        Network(lambda _, x: tf.tanh(x), (4,)).quantized("onnx")


def test_a_layer_goes_back_to_16_bits_where_those_are_on(fragile):
    quantized = fragile.quantized("tensorflow", {FLOAT16: "ON"})
    assert quantized.accuracy.shares.keys() == {"int8", "float16"}
    assert error(quantized.run(fragile.unseen), fragile.want()) < 0.1


@pytest.mark.parametrize(
    ("field", "name", "most"), [(BFLOAT16, "bfloat16", 0.03), (FLOAT16, "float16", 0.004)]
)
def test_16_bits_have_a_budget_too(fragile, field, name, most):
    free, bound = (
        fragile.optimized({field: "ON"}, target="cpu", max_error=x) for x in (None, most)
    )
    assert free.report.accuracy.shares == {name: 1}
    assert free.report.accuracy.error > most > bound.report.accuracy.error
    assert [*bound.report.accuracy.stayed] == ["fragile"]
    got = run(v1.GraphDef.FromString(bound.serialize()), ["y:0"], {"x:0": fragile.unseen})[0]
    assert error(got, fragile.want()) < most


def test_a_layer_that_overflows_in_float16_stays():
    network = Network(
        lambda n, x: n.dense(tf.matmul(x * 3e4, n.weights(32, 32) * 9, name="big") / 3e5), (32,)
    )
    accuracy = network.optimized({FLOAT16: "ON"}, target="cpu", max_error=0.01).report.accuracy
    assert len(accuracy.stayed) == 1
    assert accuracy.error < 0.01


def test_onnx_in_float16_for_a_gpu():
    def build(n, x):
        pooled = tf.reduce_max(tf.nn.relu(n.conv(y := n.relu(x)) + y), [1, 2])
        return n.dense(tf.nn.gelu(n.dense(pooled)))

    network = Network(build)
    result = network.optimized({FLOAT16: "ON"}, target="onnx", hardware="h100", max_error=0.01)
    half = Quantized(result, "onnx")
    assert half.accuracy.shares == {"float16": 1}
    weights = [x for x in half.model.graph.initializer if math.prod(x.dims) > 24]
    assert {x.data_type for x in weights} == {10}
    assert (half.ops["Cast"], half.ops["Gelu"]) == (2, 1)
    assert error(half.run(network.unseen), network.want()) < 0.01


def summed(*pairs):
    total = ErrorSum()
    for want, got in pairs:
        total.add(np.array(want), np.array(got))
    return total


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        ([([[1.0, 3]], [[1.0, 4]]), ([[5.0, 7]], [[5.0, 7]])], 0.5),
        ([([[1.0]], [[1.0]]), ([[3.0]], [[4.0]])], 0.5**0.5),
        ([([1, 2, 3, 4], [1, 2, 3, 5])], 0.25),
        ([([b"a", b"b"], [b"a", b"c"])], 0.5),
        ([([1.0, -np.inf, np.nan], [1.0, -np.inf, np.nan])], 0),
        ([([1.0, 2], [1.0, np.nan])], math.inf),
        ([([1.0, 1], [1.0, 2])], math.inf),
        ([([1, 2], [1, 2]), ([1, 2], [1])], 0.5),
    ],
)
def test_the_error_of_each_kind_of_output(pairs, expected):
    assert summed(*pairs).error == pytest.approx(expected)


def test_an_error_that_one_sample_makes_is_less_certain():
    even = summed(*[([0.0, 2], [0.0, 2.1])] * 16)
    uneven = summed(*[([0.0, 2], [0.0, 2])] * 15, ([0.0, 2], [0.0, 2.4]))
    assert even.error == pytest.approx(uneven.error)
    assert even.margin == pytest.approx(1, rel=1e-6)
    assert uneven.margin > 1.7
