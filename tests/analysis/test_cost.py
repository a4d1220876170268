"""The cost analysis, against counts made by hand and by TensorFlow's profiler."""

import contextlib
import json
import pickle

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright.analysis.cost import CostModel
from graphwright.config import hardware
from graphwright.formats import graph_def
from graphwright.ops import OpTable
from graphwright.optimizer import costing
from graphwright.service import messages
from graphwright.tools.report import closing
from tests.support.graphs import noise, switch_merge, v1

raw = tf.raw_ops
MATRIX = 4 * 64 * 64
PRODUCT = 2 * 64**3


def given(*shape, dtype=tf.float32, name="x"):
    return v1.placeholder(dtype, shape, name)


def built(build):
    with tf.Graph().as_default() as graph:
        tf.identity_n(tf.nest.flatten(build()), name="out")
    return graph


def estimate(build, device="cpu"):
    module = graph_def.read(memoryview(built(build).as_graph_def().SerializeToString()), OpTable())
    model = CostModel(module, hardware.preset(device))
    return model.estimate(module.main, [module.main.nodes["out"]])


def report(build, **options):
    return graphwright.optimize(built(build).as_graph_def(), fetches=["out"], **options).report


def convolution_with_gradients(convolve, *filters):
    x, w = given(2, 8, 8, 4), given(*filters)
    y = convolve(x, w, [1, 2, 2, 1], "SAME")
    return y, tf.gradients(y, [x, w], given(*y.shape))


@pytest.mark.parametrize(
    "build",
    [
        lambda: tf.matmul(given(7, 3), given(5, 7), True, True),
        lambda: tf.matmul(given(2, 3, 5, 7), given(2, 3, 4, 7), adjoint_b=True),
        lambda: convolution_with_gradients(tf.nn.conv2d, 3, 3, 4, 6),
        lambda: tf.nn.depthwise_conv2d(given(2, 9, 9, 4), given(3, 3, 4, 2), [1] * 4, "SAME"),
        lambda: tf.nn.conv3d(given(1, 5, 5, 5, 2), given(3, 3, 3, 2, 4), [1] * 5, "VALID"),
        lambda: tf.nn.max_pool2d(given(2, 8, 8, 3), 2, 2, "VALID"),
        lambda: tf.add_n([given(5, 3) for _ in range(4)]) * given(3),
        lambda: tf.nn.softmax(tf.nn.bias_add(given(5, 3), given(3))),
    ],
)
def test_flops_are_those_of_tensorflows_profiler(build):
    from tensorflow.python.framework import ops
    from tensorflow.python.profiler.internal import flops_registry  # noqa: F401

    graph = built(build)
    counts = (ops.get_stats_for_node_def(graph, n, "flops") for n in graph.as_graph_def().node)
    assert estimate(build).total.flops == sum(count.value or 0 for count in counts) > 0


def test_einsum_counts_like_the_product_that_it_is():
    einsum = estimate(lambda: tf.einsum("...ij,jk->...ik", given(2, 3, 5), given(5, 7)))
    assert einsum.total.flops == 2 * 2 * 3 * 5 * 7


def test_views_move_nothing_and_a_gather_only_what_it_picks():
    found = estimate(
        lambda: tf.reshape(tf.gather(noise(0, 100, 8), given(3, dtype=tf.int32)), [-1])
    )
    moved = {node.op.name: work.bytes_moved for node, work in found.work.items() if any(work)}
    assert moved == {"GatherV2": 2 * 3 * 8 * 4}
    assert (found.parameters, found.parameter_bytes) == (800, 3200)


def test_time_is_bound_by_arithmetic_or_by_traffic():
    def product(dtype):
        return lambda: given(4096, 4096, dtype=dtype) @ given(4096, 4096, dtype=dtype)

    a100, flops = hardware.preset("a100"), 2 * 4096**3
    assert estimate(product(tf.float32), "a100").total.seconds == flops / a100.flops
    assert estimate(product(tf.float16), "a100").total.seconds == flops / a100.half_flops
    assert estimate(lambda: -given(1000), "a100").total.seconds == 8000 / a100.bandwidth


def chain(x, step, length=5):
    for _ in range(length):
        x = step(x)
    return x


def with_gradient():
    x = given(64, 64)
    return tf.gradients(chain(x, tf.tanh), x, x)


@pytest.mark.parametrize(
    ("build", "matrices"),
    [
        (lambda: chain(given(64, 64), tf.tanh), 2),  # Each overwrites the last, but not the feed.
        (lambda: chain(given(64, 64), lambda x: x @ x), 3),
        (lambda: chain(given(64, 64), lambda x: tf.reshape(x, [-1, 32])), 1),
        (lambda: tf.Variable(noise(0, 64, 64)) @ tf.constant(noise(1, 64, 64)), 1),
        (with_gradient, 6),
        (lambda: tf.function(lambda x: chain(x, lambda y: y @ y))(given(64, 64)), 3),
    ],
)
def test_peak_memory(build, matrices):
    assert estimate(build).peak_bytes == matrices * MATRIX


def test_the_peak_does_not_depend_on_the_order_of_the_file():
    def build():
        x = given(64, 64)
        weights = [tf.constant(noise(i, 64, 64)) for i in range(6)]
        y = x
        for w in weights:
            y = tf.tanh(y @ w)
        return tf.gradients(y, weights, x)

    graph = built(build).as_graph_def()
    backwards = v1.GraphDef(node=graph.node[::-1], versions=graph.versions)
    costs = [
        graphwright.optimize(g, fetches=["out"]).report.cost_before for g in (graph, backwards)
    ]
    assert costs[0].peak_bytes == costs[1].peak_bytes


def products(found):
    """Counters and tests add a few operations."""
    return round(found.total.flops / PRODUCT, 2)


def squaring(x, start, stop, step=1):
    return tf.while_loop(lambda i, _: i < stop, lambda i, y: (i + step, y @ y), [start, x])[1]


@pytest.mark.parametrize("style", [contextlib.nullcontext, switch_merge])
def test_loops_count_each_iteration(style):
    def nested(_, y):
        return _ + 1, squaring(y, 1, 8, 2)

    with style():
        found = estimate(lambda: tf.while_loop(lambda i, _: i < 3, nested, [0, given(64, 64)]))
        assert (products(found), found.uncounted_loops) == (12, {})
        found = estimate(lambda: squaring(given(64, 64), 0, given(dtype=tf.int32)))
        assert (products(found), len(found.uncounted_loops)) == (1, 1)


def test_a_scan_is_followed_through_its_lists():
    found = estimate(lambda: tf.map_fn(lambda x: x @ x, given(5, 64, 64)) @ given(64, 64))
    assert (products(found), found.unsized) == (10, {})


def test_the_dearer_branch_counts_and_each_call_but_weights_once():
    def build():
        layer = tf.function(lambda x: x @ noise(0, 64, 64))
        x = given(64, 64)
        return tf.cond(given(dtype=tf.bool), lambda: layer(x), lambda: layer(layer(x)))

    found = estimate(build)
    assert (products(found), found.parameters) == (2, 64 * 64)


def test_unknown_sizes_count_as_one_and_are_named():
    def build():
        x = given(None, 64)
        return x @ noise(0, 64, 64), tf.where(x > 0, name="found")

    cost = report(build).cost_after
    assert cost.flops == pytest.approx(2 * 64 * 64, rel=0.02)
    assert cost.assumptions == [
        "Unknown sizes of x count as 1; --shape states them",
        "Unknown sizes of the results of found count as 1",
    ]
    stated = report(build, shapes={"x": (10, 64)})
    assert stated.cost_before.flops == pytest.approx(20 * 64 * 64, rel=0.02)


def test_only_what_lies_between_feeds_and_fetches_counts():
    def build():
        x = given(64, 64)
        tf.matmul(x, x, name="unused")
        return tf.matmul(x, x, name="cut") @ x

    found = report(build, feeds=["cut:0"], shapes={"x": (64, 64)})
    assert found.cost_before.flops == found.cost_after.flops < PRODUCT


def test_absurd_sizes_still_fit_the_report():
    found = report(lambda: tf.tanh(tf.tanh(given(2**30, 2**30) @ given(2**30, 2**30))))
    assert messages.report_to_proto(found).cost_after.flops == 2**63 - 1


def duplicated():
    x = given(64, 64)
    return tf.tanh(x @ x) + tf.tanh(x @ x)


def test_every_form_of_the_report_shows_before_and_after():
    found = report(duplicated, hardware="t4")
    assert pickle.loads(pickle.dumps(found)) == found
    assert messages.report_from_proto(messages.report_to_proto(found)) == found
    content = json.loads(found.to_json())
    flops = [content[key]["flops"] for key in ("cost_before", "cost_after")]
    assert np.allclose(flops, [2 * PRODUCT, PRODUCT], rtol=0.02)
    lines = [line.split() for line in closing.summary(found).splitlines()]
    assert ["Estimated", "for", "one", "request", "on", "t4,", "at", "x", "[64,64]"] in lines
    assert ["FLOPs", "1.06", "M", "532", "k", "-50%"] in lines


def test_nothing_is_estimated_until_someone_looks(monkeypatch):
    calls, costs = [], costing._costs
    monkeypatch.setattr(costing, "_costs", lambda *given: calls.append(1) or costs(*given))
    found = report(duplicated)
    assert not calls
    assert found.cost_after is found.cost_after is not found.cost_before
    assert calls == [1]
