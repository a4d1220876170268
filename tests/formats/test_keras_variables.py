"""What `tf.saved_model.save` makes of a Keras 3 model works in a session too, once it is read."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright.formats import loading
from graphwright.protos.graph_pb2 import GraphDef
from graphwright.protos.saved_model_pb2 import SavedModel
from tests.support.graphs import STRICT, noise, session, v1
from tests.support.saved_models import serve

X = noise(0, 2, 3)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder, and what the model gives."""
    layers = keras.layers.Dense(4, bias_initializer="normal"), keras.layers.BatchNormalization()
    model, folder = keras.Sequential([keras.Input((3,)), *layers]), tmp_path_factory.mktemp("keras")
    tf.saved_model.save(model, str(folder))
    return folder, model(X).numpy()


@pytest.mark.parametrize("freeze", [False, True])
def test_the_result_is_served_by_both_loaders(saved, tmp_path, freeze):
    folder, want = saved
    graphwright.optimize(folder, STRICT, freeze=freeze).save(tmp_path)
    (in_session,) = serve(tmp_path, [("serving_default", {"inputs": X})])
    in_python = tf.saved_model.load(str(tmp_path)).signatures["serving_default"](tf.constant(X))
    for got in in_session, in_python:
        np.testing.assert_allclose(got["output_0"], want, rtol=1e-5, atol=1e-6)


def test_a_session_saves_the_checkpoint_that_it_loaded(saved, tmp_path):
    graphwright.optimize(saved[0], STRICT).save(tmp_path / "out")
    with tf.Graph().as_default() as graph, session(graph) as running:
        saver = v1.saved_model.load(running, ["serve"], str(tmp_path / "out")).saver_def
        running.run(saver.save_tensor_name, {saver.filename_tensor_name: str(tmp_path / "again")})
    old, new = (
        tf.train.load_checkpoint(str(x))
        for x in (saved[0] / "variables/variables", tmp_path / "again")
    )
    keys = [key for key in old.get_variable_to_shape_map() if key.endswith("VARIABLE_VALUE")]
    assert len(keys) == 6
    for key in keys:
        np.testing.assert_array_equal(new.get_tensor(key), old.get_tensor(key))


@pytest.mark.parametrize("executor", ["numpy", "tensorflow"])
def test_the_executors_run_the_original(saved, executor):
    with graphwright.Runtime(executor).load(saved[0]) as running:
        (got,) = running.run({"inputs": X}, ["output_0"])
    np.testing.assert_allclose(got, saved[1], rtol=1e-5, atol=1e-6)


def test_a_copy_that_something_else_reads_stays(saved):
    model = SavedModel.FromString((saved[0] / "saved_model.pb").read_bytes())
    model.meta_graphs[0].graph_def.node.add(name="wait", op="NoOp", input=["^Variable/Assign"])
    graph = GraphDef.FromString(bytes(loading.load(model).parts[0].graph_bytes))
    copies = {x.name for x in graph.node if x.op == "VarHandleOp" and "Variable" in x.name}
    assert copies == {"Variable"}
