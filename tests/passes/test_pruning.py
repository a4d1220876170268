import pytest
import tensorflow as tf

from tests.support.graphs import check, feed
from tests.support.structure import (
    INIT,
    after,
    controls,
    flag,
    mark,
    not_inlined,
    only,
    variable,
    vector,
)

PRUNING = only("pruning")


@pytest.mark.fires("remove_unneeded")
def test_what_no_fetch_needs_goes():
    def build():
        x = vector()
        tf.print(tf.cos(x))
        return tf.sin(x)

    assert set(check(build, PRUNING).ops) == {"Placeholder", "Sin", "Identity"}


@pytest.mark.declines("release_control_result")
def test_effect_in_a_function_stays():
    def build():
        v = variable()

        def bump(x):
            v.assign_add(1.0)
            return [x, tf.cos(x)][0]

        with tf.control_dependencies([not_inlined(bump)(vector())]):
            return v.read_value()

    result = check(build, PRUNING, init=INIT)
    assert (result.function_ops["AssignAddVariableOp"], result.function_ops["Cos"]) == (1, 0)


@pytest.mark.fires("release_control_result")
def test_call_stops_depending_on_what_has_lost_its_effect():
    def checked(x):
        tf.debugging.check_numerics(tf.cos(x), "cosine")
        return tf.sin(x)

    result = check(lambda: not_inlined(checked)(vector()), {"debug_stripper": "ON"})
    (function,) = result.functions.values()
    assert [node.op for node in function.node_def] == ["Sin"]
    assert not function.control_ret


@pytest.mark.fires("remove_identity")
def test_identities_go_unless_fetched_or_marked():
    def build():
        fetched = tf.identity(tf.identity(vector()), name="fetched")
        marked = tf.identity(tf.identity(fetched), name="marked")
        mark(marked.op, _grappler_do_not_remove=True)
        return tf.identity(marked)

    result = check(build, PRUNING, fetches=["fetched:0"])
    assert set(result.nodes) == {"x", "fetched", "marked", "out0"}


def test_stop_gradient_goes_only_after_the_backward_pass():
    def forward():
        x = feed("x", [1.0, 2.0], shape=[None])
        return x, x * tf.stop_gradient(x)

    def trained():
        x, y = forward()
        return tf.gradients(y, x)

    assert check(forward, PRUNING).ops["StopGradient"] == 1
    assert not check(trained, PRUNING).ops["StopGradient"]


def test_identity_hands_its_control_inputs_on():
    def build():
        bump = variable().assign_add(1.0, name="bump", read_value=False)
        return tf.sin(after(bump, vector()), name="sine")

    assert controls(check(build, PRUNING, init=INIT), "sine") == ["bump"]


def test_long_chain_of_ordered_identities_keeps_every_effect():
    def build():
        v, x = variable(), vector()
        for _ in range(80):
            x = after(v.assign_add(1.0, read_value=False), x)
        with tf.control_dependencies([x]):
            return v.read_value()

    assert check(build, init=INIT).ops["Identity"] < 10


@pytest.mark.parametrize("taken", [True, False])
def test_identities_that_carry_deadness_stay(taken):
    def build():
        x = vector()
        no, yes = tf.raw_ops.Switch(data=x, pred=flag(taken))
        return tf.raw_ops.Merge(inputs=[after(tf.identity(no), x), after(tf.identity(yes), x)])

    assert check(build).ops["Identity"] == 6


def test_identity_of_a_reference_stays():
    def build():
        return tf.identity(variable(resource=False)._ref(), name="snapshot") * 2

    assert "snapshot" in check(build, PRUNING, init=INIT).nodes


def test_identity_that_moves_a_value_to_another_device_stays():
    def build():
        x = vector()
        with tf.device("/device:CPU:0"):
            moved = tf.identity(x, name="moved")
        return tf.sin(moved)

    assert "moved" in check(build, PRUNING).nodes


@pytest.mark.fires("split_identity_n")
def test_identity_n_is_split():
    def build():
        x = vector()
        return tf.identity_n([tf.cos(x), tf.sin(x)])[1]

    result = check(build, PRUNING)
    assert result.outputs == ["Sin(x)"]
    assert not result.ops["Cos"]


@pytest.mark.fires("drop_unread_ports")
def test_ordered_identity_n_loses_unread_ports_but_not_their_effects():
    def build():
        x, v = vector(), variable()
        ports = tf.identity_n([tf.cos(x), tf.sin(x), v.assign_add(1.0), -x], name="joined")
        with tf.control_dependencies([ports[1]]):
            return ports[1], ports[3], v.read_value()

    result = check(build, PRUNING, init=INIT)
    assert len(result.nodes["joined"].attr["T"].list.type) == 2
    assert not result.ops["Cos"]


@pytest.mark.parametrize("taken", [True, False])
def test_identity_n_dies_with_an_unread_port(taken):
    def build():
        x = vector()
        no, yes = tf.raw_ops.Switch(data=x, pred=flag(taken))
        return tf.raw_ops.Merge(inputs=[tf.identity_n([yes, -x])[1], no])

    assert not check(build, PRUNING).ops["IdentityN"]


@pytest.mark.declines("split_identity_n", "drop_unread_ports")
def test_fetched_identity_n_keeps_its_ports():
    def build():
        x = vector()
        return tf.identity_n([tf.cos(x), tf.sin(x)], name="joined")[0]

    assert len(check(build, PRUNING, fetches=["joined:1"]).nodes["joined"].input) == 2


def test_remaining_ports_keep_their_types():
    def build():
        with tf.control_dependencies([variable().assign_add(1.0)]):
            return tf.identity_n([flag(True), vector(), feed("n", 2, "int32")])[1:]

    assert check(build, PRUNING, init=INIT).rules["drop_unread_ports"] == 1
