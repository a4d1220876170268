import pytest
import tensorflow as tf

from tests.support.graphs import check, feed, noise, switch_merge, v1


def busy():
    x = feed("x", noise(0, 4))
    tf.sin(x)
    with tf.control_dependencies([tf.constant(1.0)]):
        twice = tf.abs(x) * tf.abs(tf.identity(x))
    called = tf.function(lambda y: tf.negative(-y), autograph=False)(twice)
    with switch_merge():
        branched = v1.cond(tf.constant(True), lambda: called, lambda: x)
    return tf.cond(tf.constant(False), lambda: x, lambda: branched * (tf.constant(2.0) + 1.0))


def test_whatever_fires_can_be_disabled():
    fired = check(busy).rules
    assert len(fired) >= 7
    for rule in fired:
        after = check(busy, disabled_rules=[rule])
        assert not after.rules[rule]
        assert not any("disabled rule" in note for note in after.report.notes)


@pytest.mark.parametrize("name", ["inline_cal", "merge_duplicates"])
def test_a_misspelt_rule_is_said(name):
    notes = check(busy, disabled_rules=[name]).report.notes
    assert any(f"disabled rule {name!r}. Did you mean" in note for note in notes)
