import shutil
from pathlib import Path

import pytest
import tensorflow as tf

from tests.support.graphs import session, v1


def export(folder, weight, asset):
    """y = weight * (x + weight), with the second weight in the graph and the first a variable."""
    (words := folder.with_name(asset)).write_text(f"words of {weight}")
    with tf.Graph().as_default() as graph, session(graph) as running:
        x = v1.placeholder(tf.float32, [], "x")
        y = v1.get_variable("w", initializer=float(weight)) * (x + float(weight))
        path = tf.constant(str(words), name="words")
        running.run(v1.global_variables_initializer())
        signatures = {
            "serving_default": v1.saved_model.predict_signature_def({"x": x}, {"y": y}),
            "other": v1.saved_model.predict_signature_def({"x": x}, {"z": -y}),
        }
        builder = v1.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(running, ["serve"], signatures, [path])
        builder.save()


@pytest.fixture(scope="package")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    export(folder / "in", 3, "new.txt")
    export(folder / "out", 2, "old.txt")
    for name in "fingerprint.pb", "keras_metadata.pb", "debug/saved_model_debug_info.pb":
        (folder / "out" / name).parent.mkdir(exist_ok=True)
        (folder / "out" / name).write_bytes(b"")
    return folder


@pytest.fixture
def models(exports, tmp_path, monkeypatch):
    """The working directory has the SavedModels `in`, which gives 9 for 0, and `out`, giving 4."""
    monkeypatch.chdir(tmp_path)
    for name in "in", "out":
        shutil.copytree(exports / name, Path(name))
