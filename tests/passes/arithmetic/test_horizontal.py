from typing import ClassVar

import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import check, noise, run
from tests.support.networks import built
from tests.support.rules import Declines, Fires, RuleTests, batch, given

IDS = np.int32([[0, 1, -1, 3], [2, -4, 4, 0]])
LENGTHS = 3, 4, 5, 6


def lookups(widths=(2, 2, 2, 2), ids=IDS):
    """As Keras's embeddings, which count a negative index from the end."""
    columns = given("ids", ids, np.int32, [None, 4])
    wrapped = [
        tf.where(columns[:, i] < 0, columns[:, i] + n, columns[:, i]) for i, n in enumerate(LENGTHS)
    ]
    return [tf.gather(noise(n, n, w), x) for x, n, w in zip(wrapped, LENGTHS, widths, strict=True)]


def flattened():
    fed = [given(name, [[1], [2]], np.int32, [None, 1]) for name in "abcd"]
    return tf.concat(
        [tf.reshape(tf.gather(noise(i, 3, 2), x), [-1, 2]) for i, x in enumerate(fed)], 1
    )


def scaled(shape=(2, 1), last=tf.abs):
    parts = [batch(name, *shape) * (i + 2.0) - 1.0 for i, name in enumerate("abcd")]
    return [*map(tf.abs, parts[:3]), last(parts[3])]


WRAPPED = "SelectV2(Less(ids, 0), AddV2(ids, [3, 4, 5, 6]), ids)"
ROWS = f"SelectV2(Equal(FloorDiv({WRAPPED}, [3, 4, 5, 6]), 0), AddV2({WRAPPED}, [0, 3, 7, 12]), -1)"
FED = "Pack(a, b, c, d)"
FED_ROWS = f"SelectV2(Equal(FloorDiv({FED}, 3), 0), AddV2({FED}, [[0], [3], [6], [9]]), -1)"


class TestHorizontal(RuleTests):
    fires: ClassVar = [
        Fires(
            "merge_lookups",
            lambda: tf.concat(lookups(), 1),
            f"Reshape(GatherV2(const[18, 2], {ROWS}, 0), [-1, 8])",
        ),
        Fires(
            "merge_lookups", lambda: tf.stack(lookups(), 1), f"GatherV2(const[18, 2], {ROWS}, 0)"
        ),
        Fires(
            "merge_lookups",
            flattened,
            f"Reshape(GatherV2(const[12, 2], {FED_ROWS}, 0), [-1, 8])",
        ),
        Fires(
            "merge_chains",
            lambda: tf.stack(scaled((2,)), 1),
            f"Abs(Sub(Mul({FED}, [2.0, 3.0, 4.0, 5.0]), 1.0))",
        ),
        Fires(
            "merge_chains",
            lambda: tf.concat(scaled(), 1),
            f"Reshape(Abs(Sub(Mul({FED}, [[2.0], [3.0], [4.0], [5.0]]), 1.0)), [-1, 4])",
        ),
    ]
    declines: ClassVar = [
        Declines("merge_lookups", "other widths", lambda: tf.concat(lookups((2, 2, 3, 2)), 1)),
        Declines(
            "merge_lookups", "a second reader", lambda: (tf.concat(parts := lookups(), 1), parts[1])
        ),
        Declines("merge_lookups", "along the batch", lambda: tf.concat(lookups(), 0)),
        Declines("merge_chains", "another function", lambda: tf.concat(scaled(last=tf.square), 1)),
        Declines(
            "merge_chains",
            "wide parts",
            lambda: tf.concat([batch(n, 2, 3) * 2.0 for n in "abcd"], 1),
        ),
    ]


@pytest.mark.parametrize("bad", [4, -5, 2**31 - 1, -(2**31)])
def test_an_index_outside_its_table_still_fails(bad):
    network = built(lambda: tf.concat(lookups(), 1))
    optimized = network.optimized()
    assert optimized.ops["GatherV2"] == 1
    for graph_def in network.graph_def, optimized.graph_def:
        with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
            run(graph_def, network.fetches, {"ids:0": [[0, bad, 0, 0]]})


@pytest.mark.parametrize(
    "function",
    [tf.nn.relu, tf.nn.relu6]
    + [lambda x, f=f: f(x, tf.abs(x)) for f in (tf.maximum, tf.minimum)]
    + [lambda x: tf.math.xdivy(x, x - 1)],
    ids=["Relu", "Relu6", "Maximum", "Minimum", "Xdivy"],
)
def test_chains_keep_the_sign_of_zero(function):
    def build():
        return tf.stack([function(given(f"x{i}", [-0.0], np.float64)) for i in range(17)])

    check(build, exact=True)
