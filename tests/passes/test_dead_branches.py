import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import check, feed, switch_merge, v1
from tests.support.structure import INIT, after, calls, flag, only, traced, variable, vector

both = pytest.mark.parametrize("taken", [True, False])
FLOW = ("Switch", "Merge", "Enter", "Exit", "NextIteration", "LoopCond")


def flow_nodes(result):
    return sum(result.ops[op] for op in FLOW)


def known(value):
    """A constant that TensorFlow's Python does not see through."""
    return tf.raw_ops.Identity(input=tf.raw_ops.Snapshot(input=value))


def cond(predicate, yes, no):
    with switch_merge():
        return v1.cond(predicate, yes, no)


def loop(test, body, start):
    with switch_merge():
        return v1.while_loop(test, body, start)


@both
@pytest.mark.fires("remove_dead_branch")
def test_constant_switch_leaves_only_the_taken_side(taken):
    def build():
        x = vector()
        return cond(known(taken), lambda: tf.sin(x), lambda: tf.cos(x))

    assert check(build).outputs == ["Sin(x)" if taken else "Cos(x)"]


@both
def test_effects_of_the_dead_side_go_and_others_stay(taken):
    def build():
        v = variable()
        changed = cond(
            known(taken), lambda: v.assign_add(2.0).read_value(), lambda: v.assign_sub(5.0) + 0.5
        )
        with tf.control_dependencies([changed]):
            return changed, v.read_value()

    result = check(build, init=INIT)
    assert not flow_nodes(result)
    assert (result.ops["AssignAddVariableOp"], result.ops["AssignSubVariableOp"]) == (
        taken,
        not taken,
    )


@both
def test_reference_variable_in_a_decided_branch(taken):
    def build():
        v = variable(resource=False)
        return cond(known(taken), lambda: v1.assign_add(v, 2.0) * 1.5, lambda: v1.assign(v, 7.0))

    assert not check(build, init=INIT).ops["RefSwitch"]


@both
@pytest.mark.parametrize("outer_is_known", [True, False])
def test_nested_conditionals(taken, outer_is_known):
    def build():
        x, p, k = vector(), flag(taken), known(True)
        outer, inner = (k, p) if outer_is_known else (p, k)
        return cond(outer, lambda: cond(inner, lambda: tf.sin(x), lambda: tf.ones(3)), lambda: -x)

    assert check(build).ops["Merge"] == 1


@both
def test_loop_in_one_side(taken):
    def build():
        x, y = vector(), vector("y", 1)

        def repeated():
            return loop(lambda i, _: i < 3, lambda i, z: (i + 1, z * y), [0, x])[1]

        return cond(known(taken), repeated, lambda: -x)

    result = check(build)
    assert result.ops["LoopCond"] == taken
    assert result.rules["remove_dead_branch"] == 1


@both
def test_decided_branch_inside_a_loop(taken):
    def build():
        k = known(taken)

        def body(i, y):
            return i + 1, cond(k, lambda: y * 3, lambda: tf.ones(3))

        return loop(lambda i, _: i < 3, body, [0, vector()])

    assert check(build).ops["Merge"] == 2


@both
def test_index_of_the_merge_is_kept(taken):
    def build():
        no, yes = tf.raw_ops.Switch(data=vector(), pred=known(taken))
        return tf.raw_ops.Merge(inputs=[no, tf.sin(yes)])

    result = check(build)
    assert not flow_nodes(result)


def _three_ways():
    no, yes = tf.raw_ops.Switch(data=vector(), pred=known(True))
    left, right = tf.raw_ops.Switch(data=yes, pred=flag(True))
    return tf.raw_ops.Merge(inputs=[no, tf.sin(left), tf.cos(right)], name="merge")


def test_wide_merge_loses_one_operand():
    assert len(check(lambda: _three_ways().output).nodes["merge"].input) == 2


def test_wide_merge_whose_index_is_read_stays():
    assert len(check(_three_ways).nodes["merge"].input) == 3


def test_fetched_switch_stays():
    def build():
        no, yes = tf.raw_ops.Switch(data=vector(), pred=known(True), name="switch")
        return tf.raw_ops.Merge(inputs=[tf.sin(no), yes])[0]

    assert check(build, fetches=["switch:1"]).nodes["switch"].op == "Switch"


def test_trigger_after_the_dead_side_still_fires():
    def build():
        no, yes = tf.raw_ops.Switch(data=vector(), pred=known(True))
        with tf.control_dependencies([tf.sin(no)]):
            trigger = tf.raw_ops.ControlTrigger()
        return after(trigger, yes)

    assert check(build).ops["ControlTrigger"] == 1


def test_merge_with_a_control_input_stays():
    def build():
        x = vector()
        no, yes = tf.raw_ops.Switch(data=x, pred=known(True))
        dead = tf.identity(tf.raw_ops.Switch(data=x, pred=flag(True))[0])
        with tf.control_dependencies([dead]):
            return tf.raw_ops.Merge(inputs=[no, yes])[0]

    assert check(build).ops["Merge"] == 1


@pytest.mark.declines("remove_dead_branch")
def test_predicate_that_may_be_fed_is_not_constant():
    def build():
        x, p = vector(), v1.placeholder_with_default(True, (), name="p")
        v1.add_to_collection("test_feeds", (p.name, False))
        return cond(p, lambda: tf.sin(x), lambda: tf.cos(x))

    assert check(build).ops["Merge"] == 1


def _if(predicate, yes, no, x):
    branches = [traced(f).get_concrete_function(x) for f in (yes, no)]
    for branch in branches:
        branch.add_to_graph()
    (result,) = tf.raw_ops.If(
        cond=predicate, input=[x], Tout=[x.dtype], then_branch=branches[0], else_branch=branches[1]
    )
    return result


@pytest.mark.parametrize("selector", [True, False, 2, 0])
@pytest.mark.fires("call_chosen_branch")
def test_constant_if_becomes_its_branch(selector):
    result = check(lambda: _if(tf.constant(selector), tf.sin, tf.cos, vector()))
    assert result.outputs == ["Sin(x)" if selector else "Cos(x)"]
    assert not result.functions


@pytest.mark.declines("call_chosen_branch")
def test_if_on_a_vector_tests_emptiness_and_stays():
    assert check(lambda: _if(tf.constant([0]), tf.sin, tf.cos, vector())).ops["If"] == 1


@pytest.mark.parametrize(("index", "op"), [(0, "Sin"), (1, "Cos"), (7, "Neg"), (-1, "Neg")])
def test_constant_case_becomes_its_branch(index, op):
    def build():
        x = vector()
        return tf.switch_case(known(index), [lambda: tf.sin(x), lambda: tf.cos(x), lambda: -x])

    assert check(build).outputs == [f"{op}(x)"]


def test_nested_constant_ifs_with_effects():
    def build():
        v, yes, no = variable(), known(True), known(False)

        def inner():
            return tf.cond(no, lambda: v.assign(9.0) + 0.5, lambda: v.assign_add(1.0) * 2)

        return tf.cond(yes, inner, lambda: v.assign_sub(1.0) + 0.5)

    result = check(build, init=INIT)
    assert result.rules["call_chosen_branch"] == 2
    assert not (result.ops + result.function_ops)["AssignSubVariableOp"]


def test_shared_branch_with_a_seeded_generator_stays():
    def build():
        x = vector()
        draw = traced(lambda x: x + tf.raw_ops.RandomUniform(shape=[3], dtype=x.dtype, seed=1))
        branch = draw.get_concrete_function(x)
        branch.add_to_graph()
        branches = {"then_branch": branch, "else_branch": branch}
        return tf.raw_ops.If(cond=True, input=[x], Tout=[x.dtype], **branches)

    assert not calls(check(build))


@pytest.mark.parametrize("make", [loop, tf.while_loop], ids=["frame", "While"])
class TestFirstTest:
    def test_false_removes_the_loop(self, make):
        def build():
            v, y = variable(), vector("y", 1)

            def body(i, x):
                inner = make(lambda j, _: j < i, lambda j, z: (j + 1, z * y), [0, x])[1]
                return i + 1, inner * v.assign_add(1.0)

            return make(lambda i, _: i < known(0), body, [0, vector()])

        result = check(build, init=INIT)
        assert result.expression("out1") == "Identity(x)"
        assert not flow_nodes(result) + len(result.functions)

    def test_true_keeps_the_loop(self, make):
        result = check(lambda: make(lambda i: i < 2, lambda i: [i + 1], [0]))
        assert not result.rules["skip_loop"]

    def test_unknown_keeps_the_loop(self, make):
        result = check(lambda: make(lambda i: i < 2, lambda i: [i + 1], [feed("i", 0, np.int32)]))
        assert not result.rules["skip_loop"]

    def test_with_an_effect_keeps_the_loop(self, make):
        def build():
            v = variable()

            def test(i):
                with tf.control_dependencies([v.assign_add(1.0)]):
                    return i < 0

            with tf.control_dependencies(tf.nest.flatten(make(test, lambda i: [i + 1], [0]))):
                return v.read_value()

        assert not check(build, init=INIT).rules["skip_loop"]

    @both
    def test_skipped_loop_stays_in_its_branch(self, make, taken):
        def build():
            no, yes = tf.raw_ops.Switch(data=tf.constant(5), pred=flag(taken))
            skipped = make(lambda i, _: i < 0, lambda i, k: (i + 1, k + 1), [yes, tf.constant(9)])
            return tf.raw_ops.Merge(inputs=[skipped[1], no])

        assert check(build).rules["skip_loop"] == 1


@pytest.mark.fires("skip_loop")
def test_zero_trip_loop_inside_a_running_one():
    def build():
        y = vector("y", 1)

        def body(i, x):
            return i + 1, x + loop(lambda j, _: j < 0, lambda j, z: (j + 1, z * x), [0, y])[1]

        return loop(lambda i, _: i < 3, body, [0, vector()])

    assert check(build).ops["LoopCond"] == 1


def test_loop_pass_alone_leaves_a_valid_graph():
    def build():
        x = vector()
        chosen = cond(tf.identity(True), lambda: tf.sin(x), lambda: tf.cos(x))
        return loop(lambda i, _: i < 0, lambda i, z: (i + 1, z * x), [0, chosen])

    assert not flow_nodes(check(build, only("loop")))


@pytest.mark.parametrize("is_nested", [False, True])
def test_an_if_stays_if_its_branch_has_an_effect_that_nothing_depends_on(is_nested):
    """A lowered If drops that effect, and a call would run it."""

    def build():
        v = variable()

        def branch():
            tf.raw_ops.AssignAddVariableOp(resource=v.handle, value=1.0)
            return tf.constant(2.0)

        taken = flag(True)
        outer = (lambda: tf.cond(taken, branch, lambda: 4.0)) if is_nested else branch
        y = tf.cond(tf.constant(True), outer, lambda: 3.0)
        return y, v.read_value()

    assert not check(build, init=INIT).rules["call_chosen_branch"]
