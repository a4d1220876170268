"""The result has the input's gradients, unless the user gave them up."""

import pytest
import tensorflow as tf
from google.protobuf import text_format

import graphwright
from graphwright.protos.saved_model_pb2 import SavedModel
from tests.passes.arithmetic.test_convolutions import atrous
from tests.passes.test_recurrent import CASES
from tests.support.graphs import Optimized, noise, session, v1
from tests.support.networks import assert_near, built
from tests.support.rules import batch


def with_other_function_names(graph_def):
    """TensorFlow registers a loop's extended body for the whole process, under the body's name."""
    text = text_format.MessageToString(graph_def)
    for function in graph_def.library.function:
        text = text.replace(f'"{function.signature.name}"', f'"{function.signature.name}_other"')
    return text_format.Parse(text, v1.GraphDef())


def input_gradient(network, graph_def):
    (name,) = network.feeds
    with tf.Graph().as_default() as graph, session(graph) as running:
        x, y = tf.import_graph_def(graph_def, return_elements=[name, network.fetches[0]], name="")
        return running.run(tf.gradients(tf.sin(y), x), network.feeds)


def assert_same_gradient(network, **options):
    result = graphwright.optimize(network.graph_def, trust_shapes=True, **options)
    after = with_other_function_names(Optimized(result).graph_def)
    assert_near(input_gradient(network, after), input_gradient(network, network.graph_def))


def test_a_frozen_atrous_convolution():
    assert_same_gradient(built(atrous), fetches=["out0"])


@pytest.mark.parametrize("name", ["old_lstm"])
def test_a_frozen_recurrent_layer(name):
    network = CASES[name][0]()
    assert_same_gradient(network, fetches=network.fetches)


def test_a_loop_whose_operand_has_a_control_dependency():
    def build():
        x = batch("x", 2, 3)
        with tf.control_dependencies([tf.sin(x)]):
            start = tf.identity(x)
        return tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, tf.tanh(y)), (0, start))[1]

    assert_same_gradient(built(build), fetches=["out0"])


@pytest.mark.parametrize("options", [{"fetches": ["out0"]}, {}])
@pytest.mark.parametrize("marked", [tf.stop_gradient, lambda x: tf.grad_pass_through(tf.round)(x)])
def test_a_backward_pass_that_is_not_fetched_changes_nothing(marked, options):
    def build():
        x = batch("x", 2, 3)
        y = marked(x) * x
        tf.gradients(y + v1.placeholder_with_default(1.0, None), x)
        return y

    assert_same_gradient(built(build), **options)


def untaken(x, v):
    return tf.cond(tf.constant(1) > 2, lambda: x * v, lambda: x * 2)


def idle_loop(x, v):
    return tf.while_loop(lambda i, _: i < 0, lambda i, y: (i + 1, y * v), (0, x))[1]


ZERO = {
    "branch": untaken,
    "read_before": lambda x, v: untaken(x, tf.exp(v)),
    "in_callee": lambda x, v: tf.function(untaken, autograph=False)(x, v) + 1,
    "case": lambda x, v: tf.switch_case(tf.constant(1) - 1, [lambda: x * 2, lambda: x * v]),
    "loop": idle_loop,
    "select": lambda x, v: tf.where(tf.constant(True), x * 2, x * v),
    "slice": lambda x, v: tf.stack([x * 2, x * v])[0],
}
NONE = {
    "stopped": lambda x, v: untaken(x, tf.stop_gradient(v)),
    "unread": lambda x, v: tf.function(lambda x: (v + 1, x * 2)[1], autograph=False)(x) + 1,
}


@pytest.mark.parametrize("name", ZERO | NONE)
def test_a_variable_that_no_longer_counts_keeps_its_gradient_after_reloading(name, tmp_path):
    module, x = tf.Module(), tf.constant(noise(0, 3))
    module.v, module.w = tf.Variable(noise(1, 3)), tf.Variable(noise(2, 3))
    module.f = tf.function(
        lambda x: (ZERO | NONE)[name](x * module.w, module.v),
        input_signature=[tf.TensorSpec([3])],
        autograph=False,
    )
    tf.saved_model.save(module, tmp_path / "in")
    result = graphwright.optimize(tmp_path / "in")
    result.save(tmp_path / "out")
    found = []
    for folder in "in", "out":
        model = tf.saved_model.load(tmp_path / folder)
        with tf.GradientTape() as tape:
            y = model.f(x)
        gradients = tape.gradient(y, [model.v, model.w])
        found.append([None if each is None else each.numpy().tolist() for each in [y, *gradients]])
    assert found[0] == found[1]
    assert found[1][1] == ([0, 0, 0] if name in ZERO else None)
    (graph,) = SavedModel.FromString(result.serialize()).meta_graphs
    ops = {node.op for each in graph.graph_def.library.function for node in each.node_def}
    assert ops.isdisjoint(["If", "StatelessIf", "Case", "While"])
