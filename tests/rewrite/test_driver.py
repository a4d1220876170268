"""The driver's promises, which hold whatever the rule."""

import types

import pytest
import tensorflow as tf

import graphwright
from graphwright.passes import arithmetic
from graphwright.rewrite import EXACT, RuleSet, apply_rules, rule
from tests.support.graphs import check, feed, noise, v1

raw = tf.raw_ops
ARITHMETIC = {"optimizers": ["arithmetic"]}


def test_a_fetched_node_keeps_its_name():
    def build():
        tf.negative(-feed("x", noise(0, 3)), name="y")
        return []

    assert check(build, ARITHMETIC, fetches=["y:0"]).expression("y") == "Identity(x)"


def test_no_rule_looks_through_a_node_that_may_be_fed():
    def build():
        inner = tf.negative(feed("x", noise(0, 3)))
        v1.add_to_collection("test_feeds", (inner.name, noise(1, 3)))
        return -inner

    assert check(build, feeds=["x", "Neg"]).outputs == ["Neg(Neg)"]


def test_an_effect_behind_a_dropped_operand_still_runs_first():
    def build():
        count = tf.Variable(0.0, name="count")
        v1.variables_initializer([count], name="init")
        with tf.control_dependencies([count.assign_add(1.0, read_value=False)]):
            x = tf.tanh(feed("x", noise(0, 3)))
        with tf.control_dependencies([raw.Shape(input=x)]):
            return count.read_value()

    after = check(build, init=["init"])
    assert (after.ops["Shape"], after.ops["Tanh"], after.ops["AssignAddVariableOp"]) == (0, 0, 1)


def test_new_nodes_take_the_device_and_private_attributes_of_the_old():
    def build():
        x = feed("x", noise(0, 3))
        with tf.device("/cpu:0"):
            y = tf.multiply(x, x, name="y")
        y.op._set_attr("_owner", v1.AttrValue(s=b"team"))
        return y

    node = check(build, ARITHMETIC).nodes["y"]
    assert (node.op, node.device, node.attr["_owner"].s) == ("Square", "/device:CPU:0", b"team")


def test_a_pattern_does_not_span_devices():
    def build():
        with tf.device("/cpu:0"):
            difference = feed("x", noise(0, 3)) - feed("y", noise(1, 3))
        return tf.square(difference)

    assert check(build, ARITHMETIC).outputs == ["Square(Sub(x, y))"]


def test_a_copy_of_a_reference_variable_stays_a_copy():
    def build():
        variable = v1.Variable([1.0, 2.0], use_resource=False)
        v1.variables_initializer([variable], name="init")
        snapshot = variable * 1.0
        with tf.control_dependencies([snapshot]):
            update = v1.assign_add(variable, [1.0, 1.0])
        with tf.control_dependencies([update]):
            return tf.negative(snapshot)

    assert check(build, init=["init"]).ops["Mul"] == 1


def test_rules_that_undo_each_other_are_named(monkeypatch):
    @rule("Sub(x, y)", EXACT)
    def swap_for_ever(b, x, y):
        return b.Sub(y, x)

    rules = RuleSet(types.SimpleNamespace(rule=swap_for_ever))
    monkeypatch.setattr(arithmetic, "run", lambda context: apply_rules(context, rules))
    with pytest.raises(graphwright.OptimizationError, match="do not come to rest: swap_for_ever"):
        check(lambda: feed("x", 1.0) - feed("y", 2.0))


def test_a_buffer_that_a_function_overwrites_is_neither_shared_nor_folded():
    @tf.function(autograph=False)
    def bump(rows):
        return raw.InplaceAdd(x=rows, i=[0], v=[[1.0]])

    def build():
        first, second = (raw.Fill(dims=[2, 1], value=0.0) for _ in range(2))
        return bump(first), bump(second)

    assert check(build).ops["Fill"] == 2
