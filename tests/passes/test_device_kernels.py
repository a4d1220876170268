"""Fused and block kernels go only where they run, on all that the graph may be fed."""

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from tests.passes.arithmetic.test_activations import by_erf
from tests.passes.test_recurrent import by_hand
from tests.passes.test_remap import conv, dense, steps
from tests.support.executors import assert_agree, on
from tests.support.graphs import Optimized, check, feed, noise, run, v1
from tests.support.networks import assert_near, built
from tests.support.rules import batch, floats

GLOBAL_JIT = "graph_options { optimizer_options { global_jit_level: ON_1 } }"


def layer(x):
    return tf.nn.relu(tf.nn.bias_add(x @ noise(0, 4, 4), noise(1, 4))) * 3


def loop(x):
    return tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, layer(y)), (0, x))[1]


def function(body, **options):
    return tf.function(body, autograph=False, **options)


def in_scope(scope, body):
    def build(x):
        with scope():
            return body(x)

    return build


def device_kernels(optimized):
    ops = optimized.ops + optimized.function_ops
    return sorted(name for name in ops if name.startswith("_Fused") or "Block" in name)


COMPILED = {
    "function": function(layer, jit_compile=True),
    "callee": function(lambda x: function(layer)(x) + 1, jit_compile=True),
    "loop_in_function": function(loop, jit_compile=True),
    "scope": in_scope(tf.xla.experimental.jit_scope, layer),
    "loop_in_scope": in_scope(tf.xla.experimental.jit_scope, loop),
}


@pytest.mark.parametrize("name", COMPILED)
def test_what_xla_compiles_is_not_fused(name):
    after = check(lambda: COMPILED[name](floats("x", 2, 4)), bits=False, target="cpu")
    assert not device_kernels(after)


def test_the_rest_of_the_graph_is_still_fused():
    after = check(
        lambda: loop(layer(COMPILED["function"](floats("x", 2, 4)))), bits=False, target="cpu"
    )
    assert after.ops["_FusedMatMul"] == after.function_ops["_FusedMatMul"] == 1


def test_a_compiled_recurrent_loop_gets_no_block_kernel():
    def build():
        x = floats("x", 2, 5, 4)
        return function(lambda x: by_hand(examples=x), jit_compile=True)(x)

    assert not device_kernels(check(build, bits=False, target="cpu"))


@pytest.mark.parametrize("xla", ["regions", "graph"])
@pytest.mark.fires("mark_for_xla")
def test_a_loop_that_gets_marked_for_xla_is_not_fused(xla):
    after = check(lambda: loop(floats("x", 2, 4)), bits=False, target="cpu", xla=xla)
    assert after.nodes["while"].attr["_XlaCompile"].b
    assert not device_kernels(after)


def test_freezing_drops_the_mark_and_so_fuses():
    network = built(lambda: COMPILED["loop_in_function"](floats("x", 2, 4)))
    after = network.optimized(target="cpu", freeze=True)
    assert device_kernels(after) == ["_FusedMatMul"]
    assert_near(network.run(after), network.run())


@pytest.mark.parametrize("build", [dense, by_hand])
def test_global_jit_level_rules_device_kernels_out(build):
    network = built(build)
    for config, is_compiled in (GLOBAL_JIT, True), (GLOBAL_JIT.replace("ON_1", "OFF"), False):
        result = graphwright.optimize(
            network.graph_def, config, fetches=network.fetches, target="cpu", trust_shapes=True
        )
        assert bool(device_kernels(Optimized(result))) != is_compiled
        assert not result.report.warnings


@pytest.mark.parametrize(
    "setting",
    [
        "opt_level: L0",
        "do_constant_folding: true",
        "do_common_subexpression_elimination: true",
        "do_function_inlining: true",
        "max_folded_constant_in_bytes: 8",
        "cpu_global_jit: true",
    ],
)
def test_other_optimizer_options_get_a_warning(setting):
    config = f"graph_options {{ optimizer_options {{ {setting} }} }}"
    (warning,) = graphwright.optimize(built(dense).graph_def, config).report.warnings
    assert warning.startswith(f"optimizer_options.{setting.partition(':')[0]} has no effect")


def devices(optimized):
    bodies = (node for each in optimized.functions.values() for node in each.node_def)
    return [n.device for n in (*optimized.nodes.values(), *bodies) if n.op.startswith("_Fused")]


@pytest.mark.parametrize("body", [layer, loop])
@pytest.mark.parametrize(
    ("device", "placed"),
    [("", ["/device:CPU:0"]), ("/gpu:0", []), ("/device:XLA_CPU:0", [])],
)
def test_a_cpu_s_kernels_are_placed_on_it(body, device, placed):
    network = built(lambda: in_scope(lambda: tf.device(device), body)(batch("x", 2, 4)))
    after = network.optimized(target="cpu")
    assert devices(after) == placed
    if placed:
        assert_near(network.run(after), network.run())
        assert_agree(on("xla", network._replace(graph_def=after.graph_def)), network.run())


@pytest.mark.parametrize(
    ("device", "placed"),
    [("/job:w/task:1", "/job:w/task:1/device:CPU:0"), ("/cpu:1", "/device:CPU:1")],
)
def test_placing_keeps_what_the_device_says(device, placed):
    network = built(lambda: in_scope(lambda: tf.device(device), layer)(batch("x", 2, 4)))
    after = network.optimized(target="cpu")
    assert devices(after) == [placed]
    again = network.optimized(source=after.graph_def)
    assert {node.device for node in again.nodes.values()} <= {
        node.device for node in network.graph_def.node
    }


def test_to_jax_and_a_second_run_take_placed_kernels():
    network = built(lambda: layer(layer(batch("x", 2, 4))))
    after = network.optimized(target="cpu")
    assert devices(network.optimized(source=after.graph_def, target="cpu")) == devices(after)
    assert devices(network.optimized(source=after.graph_def, target="gpu")) == ["", ""]
    model = graphwright.to_jax(after.graph_def, feeds=["x"], fetches=network.fetches)
    assert_near([np.asarray(model(network.feeds["x:0"])[0])], network.run()[:1])


@pytest.mark.parametrize(("device", "placed"), [("", []), ("/cpu:0", ["/device:CPU:0"])])
def test_a_colocated_layer_is_fused_only_if_its_group_is_on_a_cpu(device, placed):
    def build():
        with tf.device(device):
            x = tf.sin(batch("x", 2, 4))
        with v1.colocate_with(x):
            return layer(x)

    assert devices(check(build, bits=False, target="cpu")) == placed


@pytest.mark.parametrize(
    ("a", "b", "is_fused"),
    [
        ([None, None], [None, 4], False),
        ([3, 0], [0, 4], False),
        ([None, 2], [2, None], False),
        ([None, 2], [None, 4], True),
        ([None, None], [2, 4], True),
    ],
)
def test_a_product_whose_sizes_may_be_zero(a, b, is_fused):
    def build():
        inner = a[1] or b[0] or 0
        x, w = feed("x", noise(0, 3, inner), shape=a), feed("w", noise(1, inner, 4), shape=b)
        return tf.nn.bias_add(x @ w, feed("bias", noise(2, 4), shape=[None]))

    assert bool(steps(check(build, bits=False, target="cpu"))) == is_fused


@pytest.mark.parametrize("by_pad", [True, False])
def test_a_padded_convolution_of_an_empty_sequence(by_pad):
    def build():
        x = feed("x", noise(0, 2, 0, 1, 3), shape=[None, None, 1, 3])
        margins, weights = [[0, 0], [2, 2], [0, 0], [0, 0]], noise(1, 3, 1, 3, 4)
        y = tf.nn.conv2d(
            tf.pad(x, margins) if by_pad else x, weights, 1, "VALID" if by_pad else margins
        )
        return tf.nn.bias_add(y, noise(2, 4))

    network = built(build)
    after = network.optimized(target="cpu")
    fused = [node for node in after.nodes.values() if node.op == "_FusedConv2D"]
    # This comes first, as the kernel would end the process.
    assert [node.attr["padding"].s for node in fused] == [b"VALID"] * by_pad
    assert_near(network.run(after), network.run())


@pytest.mark.parametrize("last", [by_erf, lambda y: y + floats("other", 3, 6)])
def test_onednn_fuses_only_the_plain_steps_onto_a_transposed_operand(last):
    def build():
        y = tf.matmul(floats("x", 4, 3), floats("w", 4, 6), transpose_a=True)
        return last(tf.nn.bias_add(y, noise(1, 6)))

    assert steps(check(build, bits=False, target="cpu", onednn=True)) == ["_FusedMatMul"]


@pytest.mark.parametrize(("name", "last"), [("Tanh", tf.tanh), ("Sigmoid", tf.sigmoid)])
@pytest.mark.parametrize(
    ("hardware", "inputs", "width", "is_taken"),
    [("a100", 4, 6, True), ("t4", 4, 6, False), ("a100", 3, 6, False), ("a100", 4, 5, False)],
)
def test_cudnn_takes_float16_activations_from_ampere_on_and_for_even_sizes(
    name, last, hardware, inputs, width, is_taken
):
    def build():
        x, w = floats("x", 3, inputs, dtype=np.float16), np.float16(noise(0, inputs, width))
        return last(tf.nn.bias_add(x @ w, w[0]))

    after = built(build).optimized(target="gpu", hardware=hardware)
    assert steps(after) == [f"_FusedMatMul {name * is_taken}".strip()]


def made_by(producer, build, **options):
    network = built(build)
    network.graph_def.versions.producer = producer
    after = network.optimized(**options)
    assert_near(run(after.graph_def, network.fetches, network.feeds), network.run())
    return after


@pytest.mark.parametrize(
    ("producer", "fused", "min_consumer"),
    [(1645, "_FusedMatMul", 38), (1766, "_FusedMatMul Sigmoid", 1766)],
)
def test_an_activation_is_fused_only_if_the_input_s_release_has_that(producer, fused, min_consumer):
    after = made_by(producer, lambda: tf.sigmoid(dense()), target="cpu")
    assert steps(after) == [fused]
    assert after.graph_def.versions.min_consumer == min_consumer
    assert not after.report.warnings


def test_a_newer_release_than_the_input_s_is_named():
    after = made_by(134, conv, target="cpu")
    assert after.graph_def.versions.min_consumer == 716
    assert after.report.warnings == [
        "the result needs TensorFlow 2.5 or later, for _FusedConv2D with TArgs; "
        "the input was made by 1.15"
    ]


def test_what_the_input_had_does_not_raise_min_consumer():
    after = made_by(134, lambda: tf.sigmoid(dense()))
    assert (after.graph_def.versions.min_consumer, after.report.warnings) == (0, [])
