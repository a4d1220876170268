import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import check, feed, noise
from tests.support.structure import only

PIN = only("pin_to_host")


def on_host(result):
    return {name for name, node in result.nodes.items() if node.device.endswith("/device:CPU:0")}


def arithmetic_on_a_shape(repeats=1):
    x = feed("x", noise(0, 4, 2), shape=(None, 2))
    sizes = tf.cast(tf.raw_ops.Shape(input=x), tf.float32, name="sizes")
    tiled = tf.tile(sizes[:1], tf.constant([repeats], name="repeats"), name="tiled")
    return tf.multiply(x, tf.reduce_sum(tiled, 0), name="large") * tf.constant(2.0, name="two")


@pytest.mark.parametrize(("size", "moves"), [(64, True), (65, False)])
@pytest.mark.fires("pin_to_host")
def test_small_work_on_a_shape_moves(size, moves):
    moved = on_host(check(lambda: arithmetic_on_a_shape(size), PIN, target="gpu"))
    assert {"sizes", "repeats"} <= moved
    assert ("tiled" in moved) == moves
    assert not {"large", "two", "Shape"} & moved


def test_the_task_stays():
    def build():
        with tf.device("/job:localhost/replica:0/task:0/device:GPU:0"):
            return arithmetic_on_a_shape()

    assert check(build, PIN).nodes["sizes"].device == "/job:localhost/replica:0/task:0/device:CPU:0"


def test_feeds_effects_and_colocated_nodes_stay():
    def build():
        small = tf.abs(feed("x", 1.0), name="fed")
        drawn = tf.raw_ops.RandomUniform(shape=[2], dtype=np.float32, seed=1, name="drawn")
        with tf.compat.v1.colocate_with(small):
            return drawn, tf.abs(tf.constant(-1.0), name="colocated")

    assert not {"fed", "drawn", "colocated"} & on_host(check(build, PIN, target="gpu"))


@pytest.mark.parametrize("target", ["cpu", "tpu"])
def test_other_targets_get_a_warning(target):
    result = check(arithmetic_on_a_shape, {"pin_to_host_optimization": "ON"}, target=target)
    assert not on_host(result)
    assert "it is for GPUs" in result.report.warnings[0]
