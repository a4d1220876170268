import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import check, feed, switch_merge, v1
from tests.support.structure import INIT, controls, flag, only, traced, variable, vector

CSE = only("common_subgraph_elimination")


@pytest.mark.fires("merge_duplicate")
def test_whole_subgraphs_merge_whatever_the_order_of_commuting_operands():
    def build():
        x, y = vector(), vector("y", 1)
        return tf.sin((x + y) * 2), tf.sin(2 * (y + x)), x - y, y - x

    ops = check(build, CSE).ops
    assert [ops[name] for name in ("Const", "AddV2", "Mul", "Sin", "Sub")] == [1, 1, 1, 1, 2]


@pytest.mark.declines("merge_duplicate")
def test_strings_do_not_commute():
    def build():
        a, b = (tf.strings.as_string(feed(name, i, np.int32)) for i, name in enumerate("ab"))
        return [tf.strings.to_number(tf.raw_ops.Add(x=x, y=y)) for x, y in [(a, b), (b, a)]]

    assert check(build, CSE).ops["Add"] == 2


def test_signed_zeros_and_attributes_tell_nodes_apart():
    def build():
        x = vector()
        return x * 0.0, x * -0.0, tf.cumsum(x), tf.cumsum(x, reverse=True)

    ops = check(build, CSE).ops
    assert (ops["Mul"], ops["Cumsum"]) == (2, 2)


def test_devices_and_control_inputs_tell_nodes_apart():
    def build():
        x, v = vector(), variable()
        with tf.device("/device:CPU:0"):
            placed = tf.sin(x)
        with tf.control_dependencies([v.assign_add(1.0)]):
            ordered = tf.sin(x)
        return tf.sin(x), placed, ordered

    assert check(build, CSE, init=INIT).ops["Sin"] == 3


@pytest.mark.parametrize(("fetches", "names"), [(["b:0"], {"b"}), (["a:0", "b:0"], {"a", "b"})])
def test_fetched_duplicate_survives(fetches, names):
    def build():
        x = vector()
        return [tf.sin(x, name=name) for name in "abc"]

    assert check(build, CSE, fetches=fetches).nodes.keys() & set("abc") == names


def test_control_successors_move_to_the_survivor():
    def build():
        x = vector()
        with tf.control_dependencies([tf.sin(x, name="first"), tf.sin(x)]):
            return tf.cos(x, name="cosine")

    assert controls(check(build, CSE, fetches=["first:0"]), "cosine") == ["first"]


def test_placeholders_generators_and_reads_stay_apart():
    def build():
        v = variable()
        draws = [tf.raw_ops.RandomUniform(shape=[2], dtype=tf.float32, seed=1) for _ in "ab"]
        return vector(), vector("y", 1), draws, v.read_value(), v.read_value()

    ops = check(build, CSE, init=INIT).ops
    assert (ops["Placeholder"], ops["RandomUniform"]) == (2, 2)
    assert ops["ReadVariableOp"] >= 2


def test_buffer_that_is_written_in_place_is_not_shared():
    def build():
        x = vector()
        written = tf.raw_ops.InplaceAdd(x=tf.reshape(tf.sin(x), [3]), i=[0], v=[1.0])
        return written, tf.reshape(tf.sin(x), [3])

    assert check(build, CSE).ops["Sin"] == 2


def test_tensor_lists_keep_one_owner():
    def build():
        empty = {"element_shape": [1], "num_elements": 2, "element_dtype": tf.float32}
        lists = [tf.raw_ops.TensorListReserve(**empty) for _ in "ab"]
        return [tf.raw_ops.TensorListLength(input_handle=handle) for handle in lists]

    assert check(build, CSE).ops["TensorListReserve"] == 2


def test_only_pure_calls_merge():
    def build():
        x, v = vector(), variable()
        pure, effectful = traced(tf.sin), traced(lambda x: [x, v.assign_add(1.0)][0])
        called = [pure(x), pure(x), effectful(x), effectful(x)]
        with tf.control_dependencies(called):
            return called, v.read_value()

    ops = check(build, CSE, init=INIT).ops
    assert (ops["PartitionedCall"], ops["StatefulPartitionedCall"]) == (1, 2)


def test_switches_merge_but_loops_do_not():
    def build():
        x, p = vector(), flag(True)
        sides = [tf.raw_ops.Switch(data=x, pred=p)[1] for _ in "ab"]
        with switch_merge():
            return sides, [v1.while_loop(lambda i: i < 2, lambda i: i + 1, [0]) for _ in "ab"]

    ops = check(build, CSE).ops
    assert (ops["Switch"], ops["LoopCond"]) == (3, 2)
