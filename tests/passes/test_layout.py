"""A CPU cannot run most NCHW kernels, so a graph's NHWC twin gives the expected results."""

import itertools
import os
import random
import subprocess
import sys

import networkx as nx
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

import graphwright
from graphwright.analysis import cuts
from tests.support.graphs import check, feed, noise, switch_merge, v1
from tests.support.networks import Images, assert_near, built
from tests.support.structure import mark, not_inlined, only

TO_NHWC = {"cpu_layout_conversion": "NCHW_TO_NHWC"}


def formats(result):
    nodes = [*result.nodes.values(), *(n for f in result.functions.values() for n in f.node_def)]
    layers = (node for node in nodes if "Conv" in node.op or "Pool" in node.op)
    return {node.attr["data_format"].s.decode() or "NHWC" for node in layers}


def on_cpu(network, spatial=2, weight=tf.constant, config=TO_NHWC, **options):
    """The network with its channels first, converted. It must equal its twin."""
    first, last = (built(lambda f=f: network(Images(f, spatial, weight))) for f in (True, False))
    result = first.optimized(config, **options)
    assert_near(first.run(result), last.run())
    return result


@pytest.mark.parametrize("spatial", [2, 3])
@pytest.mark.parametrize("trust_shapes", [True, False])
@pytest.mark.parametrize("how", [{}, {"config": {}, "target": "cpu"}])
@pytest.mark.fires("move_channels_last")
def test_a_residual_network_needs_one_transpose(spatial, trust_shapes, how):
    result = on_cpu(Images.residual_network, spatial, trust_shapes=trust_shapes, **how)
    assert result.ops["Transpose"] == 1
    assert not any(entry.skipped for entry in result.report.passes)


def test_its_norms_fold_once_the_channels_are_last():
    assert not on_cpu(Images.residual_network).ops["FusedBatchNormV3"]


@pytest.mark.declines("move_channels_first", "move_channels_last")
def test_a_portable_graph_keeps_its_format_unless_asked():
    result = built(lambda: Images(True).residual_network()).optimized()
    assert (formats(result), result.ops["Transpose"]) == ({"NCHW"}, 0)


@pytest.mark.parametrize("spatial", [2, 3])
@pytest.mark.parametrize("resource", [True, False])
def test_a_training_step_converts_with_its_gradients(spatial, resource):
    def step(images):
        loss = tf.reduce_mean(images.residual_network(training=True) ** 2)
        with tf.control_dependencies([v1.train.GradientDescentOptimizer(0.1).minimize(loss)]):
            return tf.identity(loss)

    result = on_cpu(step, spatial, lambda value: v1.Variable(value, use_resource=resource))
    assert formats(result) == {"NHWC" if spatial == 2 else "NDHWC"}
    assert result.ops["Transpose"] <= (2 if spatial == 2 else 5)


def _padded(m, x):
    return tf.pad(x, m.per_axis([0, 0], [1, 2], [0, 1]))


def _spread(m, x):
    return tf.reshape(m.weights(4), m.per_axis(1, 1, 4))


CARRIERS = {
    "concat": lambda m, x: tf.concat([x, -x], m.channels),
    "split": lambda m, x: tf.multiply(*tf.split(x, 2, m.channels)),
    "split_v": lambda m, x: tf.split(x, [1, 3], m.channels - 4)[1],
    "pad": _padded,
    "mirror_pad": lambda m, x: tf.pad(x, m.per_axis([0, 0], [1, 2]), "REFLECT"),
    "slice": lambda m, x: tf.slice(x, m.per_axis(0, 1, 2), m.per_axis(-1, 4, 2)),
    "strided_slice": lambda m, x: x[:, 1:3, ::2] if m.first else x[:, ::2, :, 1:3],
    "ellipsis": lambda m, x: x[..., 1:] if m.first else x[:, :, 1:],
    "tile": lambda m, x: tf.tile(x, m.per_axis(1, 1, 2)),
    "reverse": lambda m, x: tf.reverse(x, [m.space[0]]),
    "add_n": lambda m, x: tf.add_n([x, x * x, tf.sin(x)]),
    "broadcast": lambda m, x: x * _spread(m, x),
    "gate": lambda m, x: x * tf.sigmoid(m.conv(tf.reduce_mean(x, m.space, keepdims=True))),
    "fill": lambda m, x: x + tf.fill(tf.shape(x), feed("s", 0.5)),
    "select": lambda m, x: tf.raw_ops.SelectV2(condition=x > 0, t=x, e=feed("s", 0.5)),
    "space_to_depth": lambda m, x: tf.nn.space_to_depth(x, 2, data_format=m.format),
}


@pytest.mark.parametrize("carrier", CARRIERS.values(), ids=CARRIERS)
def test_the_layout_is_carried_between_layers(carrier):
    def network(m):
        return tf.reduce_max(m.conv(carrier(m, m.conv(m.input()))), m.space)

    assert on_cpu(network).ops["Transpose"] == 1


def test_squeeze_ends_a_region_for_free():
    def network(m):
        return tf.squeeze(m.conv(m.conv(m.input(size=2), stride=2)), m.space)

    assert on_cpu(network).ops["Transpose"] == 1


def test_the_smaller_tensor_is_transposed():
    def network(m):
        y = tf.tile(tf.nn.relu(m.conv(m.input())), m.per_axis(1, 4))
        return y if m.first else tf.transpose(y, [0, 3, 1, 2])

    result = on_cpu(network)
    assert result.outputs[0].startswith("Tile(Transpose(Relu(")


def test_a_fetched_layer_keeps_its_name_and_layout():
    first, last = (
        built(lambda f=f: (m := Images(f)).conv(m.conv(m.input()))) for f in (True, False)
    )
    first, last = (each._replace(fetches=["Conv2D_1:0"]) for each in (first, last))
    got = first.run(first.optimized(TO_NHWC))
    assert_near(got, [np.moveaxis(y, -1, 1) for y in last.run()])


def _in_loop(m, x):
    return v1.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, tf.tanh(m.conv(y))), (0, x))[1]


def _in_branch(m, x):
    return v1.cond(feed("p", True, bool), lambda: m.conv(x), lambda: tf.abs(x))


@pytest.mark.parametrize("inside", [_in_loop, _in_branch])
def test_switch_and_merge_carry_the_layout(inside):
    def network(m):
        with switch_merge():
            return tf.reduce_sum(m.conv(inside(m, m.conv(m.input()))), m.space)

    assert on_cpu(network).ops["Transpose"] == 1


@pytest.mark.parametrize("inside", [_in_loop, _in_branch, lambda m, x: not_inlined(m.conv)(x)])
def test_functions_are_converted(inside):
    result = on_cpu(lambda m: tf.reduce_sum(inside(m, m.conv(m.input())), m.space))
    assert formats(result) == {"NHWC"}


def test_a_converters_transposes_cancel_without_being_asked():
    def network():
        m, x = Images(False), feed("x", noise(0, 2, 3, 6, 6))
        for _ in range(3):
            y = tf.transpose(m.conv(tf.transpose(x, [0, 2, 3, 1]), 3), [0, 3, 1, 2])
            x = x + tf.nn.relu(y * noise(1, 3, 1, 1))
        return tf.reduce_mean(x, [2, 3])

    assert check(network, bits=False).ops["Transpose"] == 1
    assert check(network, {"layout_optimizer": "OFF"}, bits=False).ops["Transpose"] == 6


@pytest.mark.parametrize(
    ("hardware", "config", "expected"),
    [
        ("p100", {}, "NCHW"),
        ("v100", {}, "NCHW"),
        ("v100", {"auto_mixed_precision": "ON"}, "NHWC"),
        ("a100", {}, "NHWC"),
    ],
)
@pytest.mark.parametrize("first", [True, False])
def test_a_gpu_gets_the_format_of_its_fastest_kernels(hardware, config, expected, first):
    network = built(lambda: Images(first).residual_network())
    result = network.optimized(config, target="gpu", hardware=hardware)
    assert formats(result) == {expected}
    assert result.ops["Transpose"] == (first != (expected == "NCHW"))
    back = network.optimized(source=result.graph_def, target="cpu", to_float32=True)
    twin = built(lambda: Images(False).residual_network())
    assert_near(network.run(back), twin.run(), 5e-3 if config else 1e-4)
    assert all(kernels.get_registered_kernels_for_op(op).kernel for op in result.ops)


@pytest.mark.fires("move_channels_first")
def test_nchw_for_a_cpu_runs_with_onednn(tmp_path):
    network = built(lambda: Images(False).residual_network())
    result = network.optimized({"cpu_layout_conversion": "NHWC_TO_NCHW"})
    assert formats(result) == {"NCHW"}
    assert "only with oneDNN" in result.report.warnings[0]
    (tmp_path / "graph.pb").write_bytes(result.graph_def.SerializeToString())
    np.save(tmp_path / "x.npy", network.feeds["x:0"])
    script = """if True:
        import numpy as np, tensorflow.compat.v1 as tf
        with tf.Graph().as_default(), tf.Session() as session:
            tf.import_graph_def(tf.GraphDef.FromString(open("graph.pb", "rb").read()), name="")
            np.save("y.npy", session.run("out0:0", {"x:0": np.load("x.npy")}))"""
    environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": "1"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    assert_near([np.load(tmp_path / "y.npy")], network.run()[:1])


def test_a_node_that_cannot_change_is_named_and_the_rest_change():
    def network():
        m = Images(True)
        y = m.conv(m.input())
        mark(y.op.inputs[0].op, _grappler_do_not_remove=True)
        return m.conv(y)

    result = built(network).optimized(only("layout", **TO_NHWC))
    assert list(result.report.passes[0].skipped) == ["Conv2D"]
    assert any("layout skipped Conv2D" in note for note in result.report.notes)
    assert result.nodes["Conv2D_1"].attr["data_format"].s == b"NHWC"


def test_a_saved_model_converts_and_can_still_be_trained(tmp_path):
    def saved(first):
        model, m = tf.Module(), Images(first)
        model.w = tf.Variable(noise(0, 3, 3, 3, 4))

        def call(x):
            x = tf.transpose(x, [0, 3, 1, 2]) if first else x
            y = tf.nn.conv2d(x, model.w, 1, "SAME", m.format)
            return tf.reduce_sum(m.pool(tf.tanh(y)) ** 2)

        model.call = tf.function(call, [tf.TensorSpec([None, 6, 6, 3])], autograph=False)
        tf.saved_model.save(model, str(tmp_path / m.format))
        return tmp_path / m.format

    def gradient(folder):
        loaded = tf.saved_model.load(str(folder))
        with tf.GradientTape() as tape:
            y = loaded.call(noise(1, 2, 6, 6, 3))
        return [y.numpy(), tape.gradient(y, loaded.w).numpy()]

    graphwright.optimize(saved(True), target="cpu").save(tmp_path / "converted")
    assert_near(gradient(tmp_path / "converted"), gradient(saved(False)))


@pytest.mark.parametrize("seed", range(30))
def test_the_cut_is_the_cheapest(seed):
    draw = random.Random(seed)
    nets = [
        cuts.Net(draw.sample(range(9), draw.randint(2, 4)), draw.randint(1, 9)) for _ in range(12)
    ]
    subsets = (itertools.combinations(range(2, 9), size) for size in range(8))
    sides = [{cuts.SOURCE, *subset} for subset in itertools.chain(*subsets)]
    assert cuts.cost(nets, cuts.source_side(9, nets)) == min(cuts.cost(nets, s) for s in sides)


def test_the_cut_of_a_large_graph_equals_networkxs():
    graph, draw = nx.gnm_random_graph(300, 900, seed=0), random.Random(0)
    graph.add_edges_from((draw.randrange(2), vertex) for vertex in range(2, 300, 3))
    nets = [cuts.Net(edge, draw.randint(1, 99)) for edge in graph.edges]
    nx.set_edge_attributes(graph, {net.vertices: net.weight for net in nets}, "capacity")
    assert cuts.cost(nets, cuts.source_side(300, nets)) == nx.minimum_cut_value(graph, 0, 1)
