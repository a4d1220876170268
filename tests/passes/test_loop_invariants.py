import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import check, feed, noise, switch_merge, upstream, v1
from tests.support.structure import INIT, body_ops, flag, nodes_of, only, variable, vector


def frame(*arguments):
    with switch_merge():
        return v1.while_loop(*arguments)


def repeat(make, times, step, start):
    return make(lambda i, _: i < times, lambda i, y: (i + 1, step(y)), [0, start])[1]


def trips(count):
    return feed("n", count, np.int32)


def before_loops(result):
    """The ops of the main graph that no Enter leads to."""
    outside = {}
    for node in result.nodes.values():
        sources = [text.lstrip("^").partition(":")[0] for text in node.input]
        if node.op != "Enter" and all(source in outside for source in sources):
            outside[node.name] = node.op
    return set(outside.values())


kinds = pytest.mark.parametrize("make", [frame, tf.while_loop], ids=["frame", "While"])


@kinds
@pytest.mark.parametrize("count", [0, 3])
@pytest.mark.fires("hoist_invariant")
def test_chain_that_cannot_fail_moves_out(make, count):
    def build():
        w, x = feed("w", noise(1, 3, 3)), feed("x", noise(2, 3, 3))
        return repeat(make, trips(count), lambda y: y * tf.sin(w @ w * 3.0) + tf.cos(y), x)

    result = check(build)
    assert {"MatMul", "Sin"} <= before_loops(result)
    assert "Cos" not in before_loops(result)
    assert (result.ops + result.function_ops)["Sin"] == 1


@kinds
@pytest.mark.parametrize("name", ["FloorMod", "DivNoNan", "Atan2"])
def test_any_float_op_that_broadcasts_safely_moves_out(make, name):
    def build():
        w, op = feed("w", noise(1, 3)), getattr(tf.raw_ops, name)
        return repeat(make, trips(2), lambda y: y * op(x=w, y=w - w), feed("x", noise(2, 3)))

    assert name in before_loops(check(build))


@kinds
@pytest.mark.parametrize(
    "risky",
    [tf.add, tf.matmul, lambda a, _: tf.gather(a, 9), lambda a, _: tf.reshape(a, [7])],
    ids=["broadcast", "matmul", "gather", "reshape"],
)
@pytest.mark.declines("skip_loop")
def test_what_may_fail_stays_in_a_loop_that_may_not_run(make, risky):
    def build():
        a = feed("a", noise(1, 2, 3), shape=[None, None])
        b = feed("b", noise(2, 4, 5), shape=[None, None])
        return repeat(make, trips(0), lambda y: y + tf.reduce_max(risky(a, b)), vector())

    assert not check(build).rules["hoist_invariant"]


def test_what_may_fail_leaves_a_while_that_runs():
    def build():
        a = feed("a", noise(1, 2, 3), shape=[None, None])
        return repeat(tf.while_loop, 2, lambda y: y * tf.gather(a, 1), vector())

    assert "GatherV2" in before_loops(check(build))


def test_unneeded_work_that_fails_does_not_leave_a_while_that_runs():
    def build():
        a = feed("a", noise(1, 2, 3), shape=[None, None])

        def step(y):
            tf.gather(a, 9) * y
            return y * 2

        return repeat(tf.while_loop, 2, step, vector())

    assert not check(build).rules["hoist_invariant"]


@kinds
def test_reads_of_a_variable_stay(make):
    def build():
        v = variable()

        def step(y):
            with tf.control_dependencies([y]):
                return y * tf.sin(v.assign_add(1.0))

        return repeat(make, 3, step, vector())

    assert not check(build, init=INIT).rules["hoist_invariant"]


def test_effect_keeps_depending_on_a_loop_variable():
    """Nothing else orders one iteration's effect after the last one's."""

    def build():
        v = variable()

        def step(y):
            with tf.control_dependencies([tf.cos(y)]):
                return y * v.assign_add(1.0)

        return repeat(tf.while_loop, 1, step, vector())

    bodies = check(build, init=INIT).functions.values()
    ((body, effect),) = [(f, n) for f in bodies for n in f.node_def if n.op.startswith("AssignAdd")]
    (y,) = [arg.name for arg in body.signature.input_arg if arg.type == tf.float32]
    assert y in upstream(body.node_def, effect.name)


def test_reference_variable_is_not_invariant():
    def build():
        v = variable(resource=False)

        def step(y):
            with tf.control_dependencies([y]), tf.control_dependencies([v1.assign_add(v, 1.0)]):
                return y * tf.sin(v._ref())

        return repeat(frame, 3, step, vector())

    assert not check(build, init=INIT).rules["hoist_invariant"]


@kinds
def test_buffer_that_is_written_in_place_stays(make):
    def build():
        w = vector("w", 1)

        def step(y):
            return y + tf.raw_ops.InplaceAdd(x=tf.sin(w), i=[0], v=y[:1])

        return repeat(make, 3, step, vector())

    assert not check(build).rules["hoist_invariant"]


def test_while_with_a_seeded_generator_is_not_copied():
    def build():
        w = vector("w", 1)

        def step(y):
            return y * tf.sin(w) + tf.raw_ops.RandomUniform(shape=[3], dtype=y.dtype, seed=1)

        return repeat(tf.while_loop, 1, step, vector())

    assert not check(build).rules["hoist_invariant"]


@kinds
@pytest.mark.declines("hoist_invariant")
def test_swapped_variables_are_not_invariant(make):
    def build():
        start = [0, vector(), vector("y", 1), vector("z", 2)]
        return make(lambda i, *_: i < 3, lambda i, a, b, c: (i + 1, b, a, c + tf.sin(a)), start)

    assert not check(build).rules["hoist_invariant"]


@kinds
@pytest.mark.parametrize("count", [0, 2])
def test_invariant_of_an_inner_loop_only(make, count):
    def build():
        w, n = vector("w", 1), trips(count)

        def step(y):
            return repeat(make, n, lambda z: z * tf.sin(y * 0.5) + tf.cos(w), y)

        return repeat(make, 2, step, vector())

    result = check(build)
    assert result.rules["hoist_invariant"] >= 2
    assert "Sin" not in before_loops(result)


@kinds
@pytest.mark.parametrize("taken", [True, False])
def test_hoisting_inside_a_branch(make, taken):
    def build():
        no, yes = tf.raw_ops.Switch(data=vector(), pred=flag(taken))
        with tf.control_dependencies([tf.identity(yes)]):
            start, w = tf.constant(0), tf.identity(yes)
        looped = make(lambda i, _: i < 2, lambda i, y: (i + 1, y * tf.sin(w * 2.0)), [start, yes])
        return tf.raw_ops.Merge(inputs=[looped[1], no])

    assert check(build).rules["hoist_invariant"]


@kinds
def test_invariant_that_is_the_next_value(make):
    def build():
        w = vector("w", 1)
        return repeat(make, trips(2), lambda _: tf.sin(w), vector())

    assert "Sin" in before_loops(check(build, only("loop")))


def test_index_arithmetic_stays_in_the_body():
    def build():
        k = feed("k", 2, np.int32)
        return repeat(tf.while_loop, 2, lambda y: y + k * k, feed("x", 1, np.int32))

    result = check(build)
    (loop,) = nodes_of(result, "While", "StatelessWhile")
    assert {"Mul", "Square"} & set(body_ops(result, loop, "body"))


def _saved_for_backward():
    x = vector()
    y = repeat(frame, 3, lambda y: tf.sin(y) * x, x)
    with switch_merge():
        return y, tf.gradients(y, x)


@pytest.mark.declines("remove_unpopped_push")
def test_pushes_that_are_popped_stay():
    result = check(_saved_for_backward)
    assert result.ops["StackPushV2"] == result.ops["StackPopV2"] > 0


@pytest.mark.fires("remove_unpopped_push")
def test_push_that_is_never_popped_goes():
    def build():
        stack = tf.raw_ops.StackV2(max_size=-1, elem_type=tf.float32)
        return repeat(
            frame, 3, lambda y: tf.sin(tf.raw_ops.StackPushV2(handle=stack, elem=y)), vector()
        )

    result = check(build)
    assert result.rules["remove_unpopped_push"] == 1
    assert not result.ops["StackPushV2"]
