"""TensorFlow 1 SavedModels and .meta files, and turning one container into another."""

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from tests.support.graphs import STRICT, noise, session, switch_merge, v1
from tests.support.kernels import assert_close
from tests.support.saved_models import serve

signature = v1.saved_model.predict_signature_def
X = noise(0, 2, 3)


def optimized(before, name="after", **options):
    result = graphwright.optimize(before, STRICT, **options)
    assert result.report.nodes_after < result.report.nodes_before
    result.save(before.with_name(name))
    return before.with_name(name)


def export(folder, signatures, **arguments):
    with session() as running:
        running.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(running, ["serve"], signatures, **arguments)
    return builder


def foldable(value):
    return tf.identity(tf.constant(value - 1.0) + 1.0)


@pytest.mark.parametrize("resource", [False, True])
def test_variables_and_collections_stay(tmp_path, resource):
    with tf.Graph().as_default():
        x = v1.placeholder(tf.float32, [None, 3], name="x")
        weights = v1.Variable(noise(1, 3, 3), name="weights", use_resource=resource)
        v1.Variable(7.0, name="unused", use_resource=resource)
        hidden = tf.identity(tf.matmul(x, weights), name="hidden")
        v1.add_to_collection("activations", hidden)
        v1.add_to_collection("rates", rate := tf.constant(1.0, name="rate"))
        v1.add_to_collection("aliases", f'{{"spare": "{tf.negative(x, name="spare").name}"}}')
        y = hidden * rate * foldable(2.0)
        export(tmp_path / "before", {"main": signature({"x": x}, {"y": y})}).save()
    after, product = optimized(tmp_path / "before"), X @ noise(1, 3, 3)

    with tf.Graph().as_default(), session() as running:
        v1.saved_model.load(running, ["serve"], str(after))
        assert running.run(v1.global_variables())[1] == 7
        fetches = [*v1.get_collection("activations"), y.name, "spare:0"]
        got = running.run(fetches, {"x:0": X, v1.get_collection("rates")[0]: 5})
        np.testing.assert_allclose(got, [product, product * 10, -X], rtol=1e-5)
    loaded = tf.saved_model.load(str(after))
    assert_close(loaded.signatures["main"](x=tf.constant(X))["y"].numpy(), product * 2)


def test_an_input_of_one_signature_may_be_an_inner_tensor_of_another(tmp_path):
    with tf.Graph().as_default():
        x = v1.placeholder(tf.float32, [None, 3], name="x")
        inner, scale = tf.identity(tf.negative(x)), foldable(2.0)
        y = tf.negative(inner) * scale * foldable(1.0)
        signatures = {
            "whole": signature({"x": x}, {"y": y}),
            "tail": signature({"inner": inner, "scale": scale}, {"y": y}),
        }
        export(tmp_path / "before", signatures).save()
    requests = [("whole", {"x": X}), ("tail", {"inner": X, "scale": 4.0})]
    for options in {}, {"feeds": [inner.name]}:
        whole, tail = serve(optimized(tmp_path / "before", **options), requests)
        np.testing.assert_array_equal([whole["y"], tail["y"]], [X * 2, X * -4])


def test_sparse_signatures(tmp_path):
    with tf.Graph().as_default():
        x = v1.sparse_placeholder(tf.float32, [None, 3])
        y = tf.SparseTensor(tf.identity(x.indices), x.values * foldable(2.0), x.dense_shape + 0)
        export(tmp_path / "before", {"main": signature({"x": x}, {"y": y})}).save()
    value = v1.SparseTensorValue([[0, 1], [4, 2]], [1.0, 3.0], [5, 3])
    [got] = serve(optimized(tmp_path / "before"), [("main", {"x": value})])
    assert [part.tolist() for part in got["y"]] == [[[0, 1], [4, 2]], [2, 6], [5, 3]]


def test_an_asset_is_fed_to_the_main_op(tmp_path):
    (words := tmp_path / "words.txt").write_text("ant\nbee\n")
    with tf.Graph().as_default():
        x = v1.placeholder(tf.string, [None])
        reader = tf.lookup.TextFileInitializer(str(words), tf.string, -2, tf.int64, -1)
        y = tf.cast(v1.lookup.StaticHashTable(reader, -1).lookup(x), tf.float32) * foldable(2.0)
        export(
            tmp_path / "before",
            {"main": signature({"x": x}, {"y": y})},
            assets_collection=v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS),
            main_op=v1.tables_initializer(),
        ).save()
    words.unlink()
    [got] = serve(optimized(tmp_path / "before"), [("main", {"x": ["bee", "cow"]})])
    assert got["y"].tolist() == [2, -2]

    alone = graphwright.optimize((tmp_path / "before/saved_model.pb").read_bytes())
    with pytest.raises(graphwright.InputError, match="needs assets that the input does not hold"):
        alone.save(tmp_path / "incomplete")


def test_each_of_two_meta_graphs_is_optimized_under_its_own_tags(tmp_path):
    def build(factor):
        x = v1.placeholder(tf.float32, [None, 3])
        y = x * v1.Variable(3.0, name="shared") * foldable(factor)
        return {"main": signature({"x": x}, {"y": y})}

    with tf.Graph().as_default():
        builder = export(tmp_path / "before", build(2.0))
    with tf.Graph().as_default():
        builder.add_meta_graph(["eval", "gpu"], build(4.0), strip_default_attrs=True)
    builder.save()
    after = optimized(tmp_path / "before")
    for tags, factor in (["serve"], 6), (["eval", "gpu"], 12):
        assert_close(serve(after, [("main", {"x": X})], tags)[0]["y"], X * factor)
    with pytest.raises(graphwright.InputError, match="has 2 graphs, so it needs a folder"):
        optimized(tmp_path / "before", "one.meta")


@pytest.mark.parametrize("name", ["after.meta", "after.meta.pbtxt"])
def test_training_resumes_from_a_checkpoint_through_cond_and_while(tmp_path, name):
    with switch_merge(), tf.Graph().as_default(), session() as running:
        x = v1.placeholder(tf.float32, [None, 3], name="x")
        weights = v1.Variable(noise(1, 3, 3), name="weights", use_resource=False)
        y = tf.matmul(x, weights) * foldable(2.0)
        y = v1.cond(tf.reduce_sum(x) > 0, lambda: y * foldable(3.0), lambda: -y)
        y = v1.cond(tf.constant(True), lambda: y + 1, lambda: y - 1)
        _, y = v1.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, tf.sin(y) * 1.5), [0, y])
        v1.add_to_collection("loss", tf.reduce_mean(tf.square(y)))
        running.run(v1.global_variables_initializer())
        checkpoint = v1.train.Saver().save(running, str(tmp_path / "before"))

    def train(meta_graph):
        """The backward pass is built after importing, from the saved control-flow contexts."""
        with switch_merge(), tf.Graph().as_default(), session() as running:
            saver = v1.train.import_meta_graph(str(meta_graph))
            step = v1.train.GradientDescentOptimizer(0.1).minimize(v1.get_collection("loss")[0])
            saver.restore(running, checkpoint)
            for batch in abs(X), -abs(X):
                running.run(step, {"x:0": batch})
            return tf.train.load_variable(saver.save(running, str(tmp_path / "next")), "weights")

    want = train(tmp_path / "before.meta")
    assert not np.allclose(want, noise(1, 3, 3))
    assert_close(train(optimized(tmp_path / "before.meta", name)), want)
    with pytest.raises(graphwright.InputError, match="needs the values of variables"):
        optimized(tmp_path / "before.meta", "folder")


def test_a_training_graph_with_a_queue_runner_still_trains(tmp_path):
    with tf.Graph().as_default():
        queue = tf.queue.FIFOQueue(4, tf.float32, [[]])
        v1.train.add_queue_runner(v1.train.QueueRunner(queue, [queue.enqueue(foldable(2.0))]))
        loss = tf.square(v1.Variable(0.0, name="guess") - queue.dequeue())
        v1.train.MomentumOptimizer(0.25, 0.0).minimize(loss, v1.train.create_global_step())
        v1.train.export_meta_graph(str(tmp_path / "before.meta"))
    with tf.Graph().as_default(), session() as running:
        v1.train.import_meta_graph(str(optimized(tmp_path / "before.meta", "after.meta")))
        running.run(v1.global_variables_initializer())
        running.run(v1.get_collection("queue_runners")[0].enqueue_ops)
        running.run(v1.get_collection("train_op"))
        assert running.run([v1.trainable_variables()[0], v1.train.get_global_step()]) == [1, 1]


def test_a_bare_graph_becomes_a_saved_model_with_a_signature(tmp_path):
    with tf.Graph().as_default() as graph:
        x, y = (v1.placeholder(tf.float32, [None, 3], name=f"in/{name}") for name in "xy")
        v1.placeholder(tf.float32, name="unused")
        scale = v1.placeholder_with_default(2.0, [], name="scale")
        tf.unstack((x + y) * scale * foldable(1.0), axis=1, name="columns")
    result = graphwright.optimize(
        graph.as_graph_def(), fetches="columns:1", shapes={"in/x": (2, 3)}
    )
    result.save(tmp_path / "model")
    function = tf.saved_model.load(str(tmp_path / "model")).signatures["serving_default"]
    got = function(in_x=tf.constant(X), in_y=tf.constant(X))
    assert {key: value.numpy().tolist() for key, value in got.items()} == {
        "columns_1": (X[:, 1] * 4).tolist()
    }


def test_a_frozen_meta_graph_becomes_a_saved_model_despite_its_stale_saver(tmp_path):
    with tf.Graph().as_default():
        tf.multiply(v1.placeholder(tf.float32, name="x"), foldable(2.0), name="y")
        meta_graph = v1.train.export_meta_graph()
    meta_graph.saver_def.restore_op_name = "save/restore_all"
    meta_graph.saver_def.save_tensor_name = "save/control_dependency:0"
    meta_graph.saver_def.filename_tensor_name = "save/Const:0"
    graphwright.optimize(meta_graph).save(tmp_path / "model")
    assert serve(tmp_path / "model", [("serving_default", {"x": 3})]) == [{"y": 6}]


def test_a_stated_shape_may_narrow_a_signature_but_not_contradict_it(tmp_path):
    with tf.Graph().as_default():
        x = v1.placeholder(tf.float32, [None, 3], name="x")
        y = tf.cast(tf.size(x), tf.float32) * foldable(2.0)
        export(tmp_path / "before", {"main": signature({"x": x}, {"y": y})}).save()
    after = optimized(tmp_path / "before", shapes={"x": (2, 3)})
    assert serve(after, [("main", {"x": X})]) == [{"y": 12}]
    with pytest.raises(ValueError, match="Cannot feed value of shape"):
        serve(after, [("main", {"x": X[:1]})])
    with pytest.raises(graphwright.InputError, match=r"shape \[2,4\]: a signature says \[\?,3\]"):
        optimized(tmp_path / "before", shapes={"x": (2, 4)})
