import pytest
import tensorflow as tf

from tests.support.graphs import check, v1
from tests.support.structure import INIT, after, flag, mark, not_inlined, variable, vector

STRIP = {"debug_stripper": "ON"}
DEBUG_OPS = {"Assert", "PrintV2", "Print", "CheckNumerics", "CheckNumericsV2"}


def assertion(value):
    return tf.raw_ops.Assert(condition=tf.reduce_all(value < 100), data=[value])


def debugged(x):
    x = tf.raw_ops.CheckNumericsV2(tensor=tf.debugging.check_numerics(x, "x"), message="x")
    return tf.sin(after([assertion(x), tf.print(x)], v1.Print(x, [tf.cos(x)])))


@pytest.mark.fires(
    "strip_Assert", "strip_Print", "strip_CheckNumerics", "strip_CheckNumericsV2", "strip_PrintV2"
)
def test_debug_ops_go_with_all_that_only_they_read():
    result = check(lambda: debugged(vector()), STRIP)
    assert result.outputs == ["Sin(x)"]
    assert len(result.nodes) == 3


@pytest.mark.declines(
    "strip_Assert", "strip_Print", "strip_CheckNumerics", "strip_CheckNumericsV2", "strip_PrintV2"
)
def test_debug_ops_stay_by_default():
    assert check(lambda: debugged(vector())).ops.keys() >= DEBUG_OPS


def test_function_bodies_are_stripped():
    result = check(lambda: not_inlined(debugged)(vector()), STRIP)
    assert result.function_ops["Sin"] == 1
    assert DEBUG_OPS.isdisjoint(result.function_ops)


@pytest.mark.parametrize("debug", [assertion, lambda value: v1.Print(0, [value])])
def test_order_that_a_debug_op_imposed_stays(debug):
    def build():
        v = variable()
        with tf.control_dependencies([debug(v.assign_add(1.0).read_value())]):
            return v.read_value()

    result = check(build, STRIP, init=INIT)
    assert result.ops["AssignAddVariableOp"] == 1
    assert DEBUG_OPS.isdisjoint(result.ops)


@pytest.mark.parametrize("taken", [True, False])
def test_deadness_that_an_assertion_carried_stays(taken):
    def build():
        x = vector()
        no, yes = tf.raw_ops.Switch(data=x, pred=flag(taken))
        return tf.raw_ops.Merge(inputs=[after(assertion(yes), -x), no])

    assert not check(build, STRIP).ops["Assert"]


def test_marked_check_stays():
    def build():
        checked = tf.debugging.check_numerics(vector(), "x")
        mark(checked.op, _grappler_do_not_remove=True)
        return checked

    assert check(build, STRIP).ops["CheckNumerics"] == 1
