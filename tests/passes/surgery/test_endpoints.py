"""A frozen SavedModel is called in Python as the original was."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tensorflow.python.saved_model import loader_impl

import graphwright
from graphwright.support import limits
from tests.support import shell
from tests.support.frozen import ROWS, X, assert_agree, meta_graph, weights
from tests.support.graphs import STRICT, noise
from tests.support.saved_models import serve


def frozen(root, folder, signatures=None, /, config=STRICT, **options):
    """Returns the original and the result as loaded, and the warnings."""
    if root is not None:
        tf.saved_model.save(root, str(folder / "in"), signatures)
    result = graphwright.optimize(folder / "in", config, freeze=True, **options)
    result.save(folder / "out")
    before, after = (tf.saved_model.load(str(folder / name)) for name in ("in", "out"))
    return before, after, result.report.warnings


def assert_same(got, want):
    tf.nest.assert_same_structure(got, want, expand_composites=True)
    assert_agree(*(tf.nest.flatten(x, expand_composites=True) for x in (got, want)))


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def function(body, *specs):
    return tf.function(body, input_signature=specs or None, autograph=False)


@pytest.mark.parametrize("budget", [0, "1MiB"])
def test_a_keras_export_keeps_its_endpoint_and_holds_its_weights_once(tmp_path, budget):
    layers = [keras.layers.Dense(20_000), keras.layers.BatchNormalization(), keras.layers.Dense(2)]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.set_weights([abs(noise(i, *x.shape)) / 50 for i, x in enumerate(model.get_weights())])
    model.export(tmp_path / "in", verbose=False)
    before, after, warnings = frozen(None, tmp_path, constant_budget=budget, target="cpu")
    assert not warnings
    assert_same(after.serve(X), before.serve(X))
    for key, signature in before.signatures.items():
        assert after.signatures[key].structured_outputs == signature.structured_outputs
        assert_same(after.signatures[key](tf.constant(X)), signature(tf.constant(X)))
    layer = keras.layers.TFSMLayer(tmp_path / "out")
    assert_same(layer(X), before.serve(X))
    assert layer(keras.Input((4,))).shape == (None, 2)
    assert size_of(tmp_path / "out") < 1.1 * 4 * 20_000 * (4 + 1 + 2)  # Without the batch norm.
    bodies = [
        f for f in meta_graph(tmp_path / "out").graph_def.library.function if len(f.node_def) > 2
    ]
    assert len(bodies) == 1
    tf.saved_model.save(after, str(tmp_path / "again"))
    again = tf.saved_model.load(str(tmp_path / "again"))
    assert_same(again.serve(X), before.serve(X))


def test_attention_that_two_signatures_share_becomes_matrix_products(tmp_path):
    x = keras.Input((None, 64))
    keras.Model(x, keras.layers.MultiHeadAttention(4, 16)(x, x)).export(
        tmp_path / "in", verbose=False
    )
    before, after, _ = frozen(None, tmp_path)
    assert_same(after.serve(noise(0, 2, 3, 64)), before.serve(noise(0, 2, 3, 64)))
    graph = meta_graph(tmp_path / "out").graph_def
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    assert not [x for x in nodes if x.op == "Einsum" and b"cde->" in x.attr["equation"].s]
    assert size_of(tmp_path / "out") < 1.5 * 4 * 4 * 64 * 64


def test_functions_behind_no_signature_keep_their_traces_and_structures(tmp_path):
    root, w = tf.Module(), weights(1, 4, 5000)
    root.inner, root.w = tf.Module(), w
    root.__call__ = function(lambda x, scale=1.0: x @ w * scale)
    root.__call__.get_concrete_function(ROWS)
    root.__call__.get_concrete_function(ROWS, scale=3.0)
    root.inner.nested = function(
        lambda pair, extra: {"sum": (pair[0] @ w, [extra["y"] + 1]), "none": None},
        (ROWS, ROWS),
        {"y": tf.TensorSpec([], tf.int32)},
    )
    root.composite = function(
        lambda rows: (rows * w[0, 0], tf.sparse.from_dense(rows.to_tensor())),
        tf.RaggedTensorSpec([None, None]),
    )
    root.bare = function(lambda x: -x @ w).get_concrete_function(ROWS)
    root.serve = function(lambda x: {"y": x @ w, "sparse": tf.sparse.from_dense(x)}, ROWS)
    before, after, warnings = frozen(root, tmp_path, root.serve, constant_budget=0)
    calls = [
        lambda m: m(X),
        lambda m: m(x=X, scale=3.0),
        lambda m: m.inner.nested((X, X), extra={"y": 2})["sum"],
        lambda m: m.composite(tf.ragged.constant([[1.0], [2.0, 3.0]])),
        lambda m: m.bare(x=tf.constant(X)),
        lambda m: m.serve(X),
        lambda m: m.signatures["serving_default"](x=tf.constant(X)),
    ]
    for call in calls:
        assert_same(call(after), call(before))
    assert not warnings and size_of(tmp_path / "out") < 1.5 * w.numpy().nbytes
    graph = meta_graph(tmp_path / "out").graph_def
    assert [node.name for node in graph.node if node.op == "Placeholder"] == ["serving_default_x"]

    graphwright.optimize(tmp_path / "in", freeze=True).save(tmp_path / "file.pb")
    assert b"Ragged" not in (tmp_path / "file.pb").read_bytes()


def test_state_tables_and_assets_are_shared_among_the_functions(tmp_path):
    (words := tmp_path / "words.txt").write_text("a\nb\n")
    root, w = tf.Module(), weights(1, 4)
    root.w, root.total = w, tf.Variable(10.0)
    root.table = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(words), tf.string, -2, tf.int64, -1), -1
    )
    root.seen = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, 0)
    root.seen.insert("a", 5.0)
    word = tf.TensorSpec([], tf.string, "word")

    def step(word):
        return root.total.assign_add(w[root.table.lookup(word)] + root.seen.lookup(word))

    def note(word):
        root.seen.insert(word, 100.0)

    def reset():
        root.total.assign(0.0)

    root.step, root.reset = function(step, word), function(reset)
    root.reset.get_concrete_function()
    root.note = function(note, word)
    before, after, warnings = frozen(root, tmp_path, root.step)
    words.unlink()

    def story(model):
        first = model.step("a"), model.signatures["serving_default"](word=tf.constant("b"))
        model.note("b"), model.reset()
        return first, model.step("b"), model.total.read_value()

    assert_same(story(after), story(before))
    assert not warnings and not hasattr(after, "w")
    requests = [("serving_default", {"word": b"a"})] * 2
    assert_agree(serve(tmp_path / "out", requests), serve(tmp_path / "in", requests))


def test_the_traces_that_train_are_dropped_with_a_warning(tmp_path):
    layers = tf_keras.layers
    model = tf_keras.Sequential([layers.Dense(3, input_shape=(4,)), layers.BatchNormalization()])
    model.save(tmp_path / "in")
    before, after, warnings = frozen(None, tmp_path)
    assert_same(after(X), before(X))
    assert_same(after(X, training=False), before(X))
    (warning,) = warnings
    assert "lacks __call__ (1 of its 2 traces): that would write the weights" in warning
    with pytest.raises(ValueError, match="Could not find matching concrete function"):
        after(X, training=True)
    assert not after.variables


@pytest.fixture
def two():
    root, w = tf.Module(), weights(1, 4, 2)
    root.w, root.first = w, function(lambda x: x @ w, ROWS)
    root.second = function(lambda x: x @ w + 1, ROWS)
    return root


def test_a_chosen_signature_keeps_the_function_behind_it(two, tmp_path):
    signatures = {"first": two.first, "second": two.second}
    before, after, warnings = frozen(two, tmp_path, signatures, signatures=["first"])
    assert_same(after.first(X), before.first(X))
    assert list(after.signatures) == ["first"] and not hasattr(after, "second")
    (warning,) = warnings
    assert warning.startswith("the frozen model lacks second: --signature keeps only")


def test_a_model_without_signatures_keeps_its_functions(two, tmp_path):
    before, after, _ = frozen(two, tmp_path, {})
    assert_same(after.second(X), before.second(X))
    assert not after.signatures and not after.second.concrete_functions[0].variables
    with pytest.raises(graphwright.InputError, match="it has no signature, and only a folder"):
        graphwright.optimize(tmp_path / "in", freeze=True).save(tmp_path / "frozen.pb")
    finished = shell.graphwright("optimize", tmp_path / "in", "-o", tmp_path / "f.pb", "--freeze")
    assert finished.status == 2 and "it has no signature, and only a folder" in finished.err


def test_a_resource_of_an_unknown_op_is_made_once(tmp_path):
    root = tf.Module()
    root.table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [7]), -1)
    root.find = function(lambda word: root.table.lookup(word), tf.TensorSpec([], tf.string))
    tf.saved_model.save(root, str(tmp_path / "in"), root.find)
    model = loader_impl.parse_saved_model(str(tmp_path / "in"))
    (table,) = (x for x in model.meta_graphs[0].graph_def.node if x.op == "HashTableV2")
    table.attr["from_the_future"].b = True  # TensorFlow ignores it; to us the op is then opaque.
    (tmp_path / "in/saved_model.pb").write_bytes(model.SerializeToString())
    _, after, warnings = frozen(None, tmp_path, config=None)
    assert after.find("a") == 7 and not warnings


def test_a_table_that_stays_in_the_checkpoint_leaves_only_the_signatures(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_MESSAGE_BYTES", 200_000)
    root = tf.Module()
    root.table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0)
    root.table.insert(np.arange(20_000), noise(4, 20_000))
    root.find = function(lambda key: root.table.lookup(key), tf.TensorSpec([], tf.int64))
    before, after, (warning,) = frozen(root, tmp_path, root.find)
    assert "has only its signatures" in warning and "could not restore" in warning
    assert_agree(after.signatures["serving_default"](key=tf.constant(5, tf.int64)), before.find(5))


def test_a_stated_shape_is_checked_and_a_renamed_tensor_followed(two, tmp_path):
    options = {"shapes": {"x": [2, 4]}, "renames": {"serving_default_x": "input"}}
    before, after, _ = frozen(two, tmp_path, two.first, **options)
    assert_same(after.first(X), before.first(X))
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="ompatible"):
        after.first(np.ones((3, 4), np.float32))


def test_a_changed_interface_leaves_only_the_signatures(two, tmp_path):
    before, after, (warning,) = frozen(two, tmp_path, two.first, renames={"x": "rows"})
    assert "has only its signatures" in warning and not hasattr(after, "first")
    assert_agree(after.signatures["serving_default"](rows=tf.constant(X)), before.first(X))


def test_a_frozen_model_is_frozen_again(two, tmp_path):
    frozen(two, tmp_path, two.first)
    (tmp_path / "next").mkdir()
    (tmp_path / "out").rename(tmp_path / "next/in")
    _, after, warnings = frozen(None, tmp_path / "next")
    assert_same((after.first(X), after.second(X)), (two.first(X), two.second(X)))
    assert not warnings
