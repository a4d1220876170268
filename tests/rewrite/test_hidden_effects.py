"""Ops that TensorFlow's registry calls stateless although they are not."""

import tensorflow as tf

from tests.support.graphs import check, feed, noise, upstream

raw = tf.raw_ops


def test_an_op_without_outputs_is_there_for_its_effect():
    def build():
        x = feed("x", noise(0, 2))

        def give_up():
            with tf.control_dependencies([raw.Abort(error_msg="bad input")]):
                return tf.identity(x)

        return tf.cond(feed("is_good", True, bool), lambda: -x, give_up)

    assert check(build).function_ops["Abort"] == 1


def test_a_file_is_read_before_it_is_overwritten(tmp_path):
    path = tmp_path / "note"
    path.write_text("new")

    def build():
        text = raw.ReadFile(filename=str(path), name="read")
        with tf.control_dependencies([raw.Shape(input=tf.reshape(text, [1]))]):
            write = raw.WriteFile(filename=str(path), contents="new", name="write")
        with tf.control_dependencies([write]):
            return tf.strings.length(text)

    assert "read" in upstream(check(build).graph_def.node, "write")
