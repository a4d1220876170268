from typing import ClassVar

import numpy as np
import pytest
import tensorflow as tf

from graphwright.rewrite import ROUNDING
from tests.support.graphs import noise
from tests.support.networks import built
from tests.support.rules import Declines, Fires, RuleTests, batch, floats, given, raw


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


CHOSEN = "OneHot(GatherV2(const[200], y, 0), 200, 1.0, 0.0)"
LOGS = "LogSoftmax(Mul(x, 20.0))"


class TestCpuForms(RuleTests):
    options: ClassVar = {"target": "cpu", "disabled_rules": ["fuse_layer"]}
    fires: ClassVar = [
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
