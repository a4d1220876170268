import pytest
import tensorflow as tf

from tests.support.graphs import check, noise, switch_merge, v1
from tests.support.rules import floats, given, raw


def loop_over(limit):
    """The body reads `limit`, which is defined outside it."""
    x = floats("x")
    with switch_merge():
        return v1.while_loop(lambda y: y < 9.0, lambda y: y + tf.reduce_max(limit * 2.0), [x])


def updated(start, update, step):
    start = tf.constant(start)
    with tf.control_dependencies(None):
        handle = raw.VarHandleOp(dtype=start.dtype, shape=[], shared_name="v")
    with tf.control_dependencies([raw.AssignVariableOp(resource=handle, value=start)]):
        change = update(resource=handle, value=step)
    with tf.control_dependencies([change]):
        return raw.ReadVariableOp(resource=handle, dtype=start.dtype)


def shuffled(x):
    return raw.RandomShuffle(value=x, seed=1, seed2=2)


ADD, SUBTRACT = raw.AssignAddVariableOp, raw.AssignSubVariableOp
READ = "ReadVariableOp(VarHandleOp, ^AssignVariableOp)"


@pytest.mark.fires("move_constant_into_loop")
def test_a_small_constant_folds_inside_a_loop():
    after = check(lambda: loop_over(tf.constant([1.0, 2.0])))
    assert after.rules["move_constant_into_loop"]
    assert after.ops["Mul"] == after.ops["Max"] == 0


@pytest.mark.parametrize("limit", [lambda: tf.constant(noise(0, 2000)), lambda: given("y", 1.0)])
@pytest.mark.declines("move_constant_into_loop")
def test_other_values_stay_outside_a_loop(limit):
    assert "move_constant_into_loop" not in check(lambda: loop_over(limit())).rules


@pytest.mark.parametrize("dims", [(), (0, 3), (1, 3)])
@pytest.mark.fires("shuffle_one_row")
def test_shuffling_one_row_does_nothing(dims):
    assert check(lambda: shuffled(floats("x", *dims))).outputs == ["x"]


@pytest.mark.parametrize("shape", [(4, 1), (None, 1), None])
def test_more_rows_are_shuffled(shape):
    assert check(lambda: shuffled(floats("x", 4, 1, shape=shape))).outputs == ["RandomShuffle(x)"]


@pytest.mark.parametrize(
    ("start", "update", "step"), [(5, ADD, 0), (-0.0, ADD, -0.0), (-0.0, SUBTRACT, 0.0)]
)
@pytest.mark.fires("update_by_zero")
def test_an_update_by_zero_goes_and_order_stays(start, update, step):
    assert check(lambda: updated(start, update, step)).outputs == [READ]


@pytest.mark.parametrize(
    ("start", "update", "step"), [(5, ADD, 1), (-0.0, ADD, 0.0), (-0.0, SUBTRACT, -0.0)]
)
@pytest.mark.declines("update_by_zero")
def test_an_update_that_changes_a_bit_stays(start, update, step):
    assert "update_by_zero" not in check(lambda: updated(start, update, step)).rules


@pytest.mark.parametrize("taken", [True, False])
def test_an_update_by_zero_in_a_branch(taken):
    def build():
        with switch_merge():
            return v1.cond(given("p", taken, bool), lambda: updated(5, ADD, 0), lambda: 7)

    assert check(build).rules["update_by_zero"] == 1
