from typing import ClassVar

import numpy as np
import pytest
import tensorflow as tf

from graphwright.rewrite import ROUNDING
from tests.support.graphs import noise
from tests.support.networks import built
from tests.support.rules import Declines, Fires, RuleTests, and_inner, batch, floats, given, raw


def layer(x=None):
    x = batch("x", 3, 5) * 9 if x is None else x
    return tf.nn.bias_add(x @ noise(1, 5, 5), noise(2, 5))


def swish(x):
    return x * tf.sigmoid(x)


def by_erfc(x):
    return 0.5 * x * tf.math.erfc(-x * 0.5**0.5)


def by_erf(x):
    return x * (0.5 * (1 + tf.math.erf(x / 2**0.5)))


def by_tanh(x, power=3.0):
    return 0.5 * x * (1 + tf.tanh(0.7978846 * (x + 0.044715 * tf.pow(x, power))))


def entropy(classes, labels=(5, 0, 99)):
    logits = batch("x", 3, classes) * 20
    return list(
        raw.SparseSoftmaxCrossEntropyWithLogits(
            features=logits, labels=given("y", labels, np.int64)
        )
    )


def growing(function):
    joined = tf.concat([floats("x", 3, 2), floats("y", 3, 2)], 1)
    return tf.concat([joined, function(joined)], 1)


U = "BiasAdd(MatMul(x, const[5, 5]), const[5])"
CHOSEN = "OneHot(GatherV2(const[200], y, 0), 200, 1.0, 0.0)"
LOGS = "LogSoftmax(Mul(x, 20.0))"


def after(gate):
    return f"BiasAdd(MatMul(Mul(AddV2({gate}, 1.0), {U}), const[5, 5]), const[5])"


class TestCpuForms(RuleTests):
    options: ClassVar = {"target": "cpu", "disabled_rules": ["fuse_layer"]}
    fires: ClassVar = [
        Fires("swish_by_tanh", lambda: layer(swish(layer())), after(f"Tanh({U})"), ROUNDING),
        Fires("cheaper_gelu", lambda: layer(by_erfc(layer())), after(f"Erf({U})"), ROUNDING),
        Fires("cheaper_gelu", lambda: layer(by_erf(layer())), after(f"Erf({U})"), ROUNDING),
        Fires(
            "cheaper_gelu",
            lambda: layer(by_tanh(layer())),
            after(f"Tanh(Mul(AddV2(Square({U}), 2.4236819744110107), {U}))"),
            ROUNDING,
        ),
        Fires(
            "cross_entropy_by_softmax",
            lambda: entropy(200),
            f"Neg(GatherV2({LOGS}, y, 1)); Sub(Exp({LOGS}), {CHOSEN})",
            ROUNDING,
        ),
        Fires(
            "concat_from_parts",
            lambda: growing(tf.tanh),
            "ConcatV2(x, y, Tanh(ConcatV2(x, y, 1)), 1)",
        ),
    ]
    declines: ClassVar = [
        Declines(
            "concat_from_parts",
            "no reader overwrites it",
            lambda: growing(lambda x: x @ noise(0, 4, 2)),
        ),
        Declines("swish_by_tanh", "its small values are seen", lambda: swish(layer())),
        Declines(
            "swish_by_tanh", "no layer takes the half", lambda: layer(swish(batch("x", 3, 5)))
        ),
        Declines("cheaper_gelu", "its small values are seen", lambda: by_erfc(layer())),
        Declines(
            "cheaper_gelu",
            "a second reader",
            lambda: and_inner(layer(), lambda y: layer(by_erfc(y))),
        ),
        Declines("cheaper_gelu", "another power", lambda: layer(by_tanh(layer(), 2.0))),
        Declines("cross_entropy_by_softmax", "few classes", lambda: entropy(100)),
    ]


@pytest.mark.parametrize("bad", [200, -1])
def test_a_bad_label_still_fails(bad):
    network = built(entropy, 200, (0, bad, 0))
    with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
        network.run(network.optimized(target="cpu"))


def test_the_gradient_alone_still_checks_the_labels():
    network = built(lambda: entropy(200, (0, 200, 0))[1])
    with pytest.raises(tf.errors.InvalidArgumentError):
        network.run(network.optimized(target="cpu"))
