import pytest
import tensorflow as tf

from tests.support.graphs import check, switch_merge, v1
from tests.support.structure import (
    INIT,
    controls,
    flag,
    nodes_of,
    not_inlined,
    only,
    variable,
    vector,
)

DEPENDENCY = only("dependency")


def bump(v, name, waits=()):
    with tf.control_dependencies(waits):
        return tf.raw_ops.AssignAddVariableOp(resource=v.handle, value=1.0, name=name)


def read(v, waits):
    with tf.control_dependencies(waits):
        return tf.raw_ops.ReadVariableOp(resource=v.handle, dtype=v.dtype, name="final")


@pytest.mark.fires("drop_idle_control_edge")
def test_edges_from_constants_and_placeholders_go():
    def build():
        x = vector()
        with tf.control_dependencies([tf.constant(1), vector("y"), tf.no_op()]):
            return tf.sin(x)

    assert check(build, DEPENDENCY).outputs == ["Sin(x)"]


@pytest.mark.parametrize("length", [2, 60])
@pytest.mark.fires("drop_implied_control_edge")
@pytest.mark.declines("bundle_cross_device_controls")
def test_implied_edges_go(length):
    def build():
        v, chain = variable(), []
        for i in range(length):
            chain.append(bump(v, f"bump{i}", chain[-1:]))
        return read(v, chain)

    assert controls(check(build, DEPENDENCY, init=INIT), "final") == [f"bump{length - 1}"]


@pytest.mark.fires("bypass_unread_node")
@pytest.mark.declines("unread_node_to_no_op")
def test_no_ops_and_unread_nodes_are_bypassed():
    def build():
        v = variable()
        with tf.control_dependencies([tf.group(bump(v, "a"), bump(v, "b"))]):
            unread = tf.sin(v.read_value())
        return read(v, [unread])

    result = check(build, DEPENDENCY, init=INIT)
    assert controls(result, "final") == ["a", "b"]
    assert not result.ops["Sin"]


@pytest.mark.declines("bypass_unread_node")
@pytest.mark.fires("unread_node_to_no_op")
def test_unread_junction_becomes_a_no_op():
    def build():
        v, x = variable(), vector()
        with tf.control_dependencies([bump(v, name) for name in "abc"]):
            junction = tf.sin(x, name="junction")
        return read(v, [bump(v, name, [junction]) for name in "def"])

    result = check(build, DEPENDENCY, init=INIT)
    assert result.nodes["junction"].op == "NoOp"
    assert controls(result, "junction") == ["a", "b", "c"]


@pytest.mark.parametrize("taken", [True, False])
@pytest.mark.declines("drop_idle_control_edge", "drop_implied_control_edge")
def test_path_through_a_merge_implies_nothing(taken):
    def build():
        v = variable()
        first = bump(v, "first")
        no, yes = tf.raw_ops.Switch(data=vector(), pred=flag(taken))
        with tf.control_dependencies([first]):
            waited = tf.sin(yes)
        return read(v, [tf.raw_ops.Merge(inputs=[no, waited])[0], first])

    assert "first" in controls(check(build, DEPENDENCY, init=INIT), "final")


def test_edges_into_and_out_of_a_call_are_not_implied_by_its_operands():
    def build():
        v = variable()
        first = bump(v, "first")
        operand = read(v, [first])
        with tf.control_dependencies([first]):
            called = not_inlined(lambda x: [x, v.assign_add(x)][0])(operand)
        negated = -called
        with tf.control_dependencies([called]):
            return tf.sin(negated, name="sine")

    result = check(build, DEPENDENCY, init=INIT)
    assert controls(result, "StatefulPartitionedCall") == ["first"]
    assert controls(result, "sine") == ["StatefulPartitionedCall"]


@pytest.mark.parametrize("name", ["pruning", "dependency"])
def test_a_dependency_on_a_branchs_result_does_not_become_one_on_the_if(name):
    """Outside tf.function, a branch has no control results, so the If alone orders nothing."""

    def build():
        v = variable()

        def bumped():
            with tf.control_dependencies([bump(v, "bump")]):
                return tf.identity(1.0)

        return read(v, [tf.identity(tf.cond(flag(True), bumped, lambda: 0.0))])

    result = check(build, only(name), init=INIT)
    [waited] = controls(result, "final")
    assert result.nodes[waited].op == "Identity"


def test_constants_of_branches_and_frames_keep_their_pivots():
    def build():
        def body(i, y):
            return i + 1, v1.cond(i > 0, lambda: tf.constant(2.0), lambda: y + 3.0)

        with switch_merge():
            return v1.while_loop(lambda i, _: i < 3, body, [0, 1.0])

    result = check(build, DEPENDENCY)
    assert sum(bool(node.input) for node in nodes_of(result, "Const")) == 5


@pytest.mark.fires("bundle_cross_device_controls")
def test_edges_from_one_other_device_meet_there():
    def build():
        v = variable()
        with tf.device("/device:CPU:0"):
            bumps = [bump(v, "a"), bump(v, "b")]
        with tf.device("/job:localhost/device:CPU:0"):
            return read(v, bumps)

    result = check(build, DEPENDENCY, init=INIT)
    (bundle,) = controls(result, "final")
    assert result.nodes[bundle].device == "/device:CPU:0"
    assert controls(result, bundle) == ["a", "b"]
    assert result.rules["bundle_cross_device_controls"] == 1
