"""The two implementations differ in their ops, so that a test can see which one stayed."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.ops import control_flow_switch_case

from tests.support.graphs import check, feed, noise


def implementation(body, device):
    marks = {"api_implements": "difference", "api_preferred_device": device}
    return tf.function(body, autograph=False, experimental_attributes=marks)


def two_ways(device="", other=lambda x, y: x + tf.math.negative(y) * 2.0):
    x, y = feed("x", noise(0, 3)), feed("y", noise(1, 3))
    implementation(other, "GPU").get_concrete_function(x, y).add_to_graph()
    with tf.device(device):
        return implementation(lambda x, y: x - y * 2.0, "CPU")(x, y)


@pytest.mark.parametrize(
    ("device", "target", "op"),
    [("", "cpu", "Sub"), ("", "gpu", "AddV2"), ("/cpu:0", "gpu", "Sub"), ("", "tpu", "Sub")],
)
@pytest.mark.fires("select_implementation")
def test_the_implementation_for_the_device_is_inlined(device, target, op):
    after = check(lambda: two_ways(device), target=target)
    assert (after.ops[op], after.functions) == (1, {})


def test_an_explicit_device_selects_without_a_target():
    assert check(lambda: two_ways("/device:GPU:0")).ops["AddV2"] == 1


@pytest.mark.parametrize("options", [{}, {"target": "gpu", "exact": True}])
def test_otherwise_the_choice_is_left_to_tensorflow(options):
    after = check(two_ways, **options)
    assert (len(after.functions), after.ops["PartitionedCall"]) == (2, 1)


def test_an_implementation_of_other_types_is_skipped():
    after = check(lambda: two_ways(other=lambda x, y: tf.cast(x, tf.int32)), target="gpu")
    assert any("does not take and give the same types" in note for note in after.report.notes)


@pytest.mark.declines("select_implementation")
def test_a_forward_function_stays_with_its_backward_function():
    def build():
        y = two_ways()
        return tf.gradients(y, y.op.inputs[1])

    after = check(build, target="gpu")
    assert not after.rules["select_implementation"]
    assert any("a forward and a backward function" in note for note in after.report.notes)


@pytest.mark.parametrize(("target", "op"), [("cpu", "Sub"), ("gpu", "AddV2"), ("tpu", "Mul")])
@pytest.mark.fires("resolve_device_index")
def test_a_device_index_picks_its_branch(target, op):
    def build():
        x, zero = feed("x", noise(0, 3)), feed("zero", np.zeros(3))
        one = feed("one", np.ones(3))
        branches = {"CPU": lambda: x - zero, "GPU": lambda: x + zero}
        return control_flow_switch_case.execute_fn_for_device(branches, lambda: x * one)

    after = check(build, target=target)
    assert (after.ops[op], after.ops["DeviceIndex"], after.functions) == (1, 0, {})
