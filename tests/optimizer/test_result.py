"""A result can be sent to another process."""

import pickle

import tensorflow as tf

import graphwright
from tests.support.graphs import noise, v1


def test_a_pickled_result_can_still_be_saved_as_a_saved_model(tmp_path):
    with tf.Graph().as_default() as graph:
        tf.nn.relu6(v1.placeholder(tf.float32, [3], name="x"), name="y")
    result = graphwright.optimize(graph.as_graph_def(), fetches=["y"])
    pickle.loads(pickle.dumps(result)).save(tmp_path / "model")
    serve = tf.saved_model.load(tmp_path / "model").signatures["serving_default"]
    (y,) = serve(tf.constant(noise(0, 3))).values()
    assert y.numpy().tolist() == noise(0, 3).clip(0, 6).tolist()
