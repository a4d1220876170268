"""Nested calls cannot blow a file up, and awkward shapes take work in step with their size."""

import cProfile
import pstats

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from benchmarks import shapes
from graphwright.passes.functions import copying
from tests.support.graphs import STRICT, Optimized, run, v1


def optimized(graph, options):
    return Optimized(graphwright.optimize(graph.SerializeToString(), STRICT, **options))


def assert_same_results(graph, after):
    feeds, before = (
        {"x:0": np.float32([0.5, -2])},
        v1.GraphDef.FromString(graph.SerializeToString()),
    )
    np.testing.assert_array_equal(run(after.graph_def, ["y:0"], feeds), run(before, ["y:0"], feeds))


def test_names_do_not_grow_with_the_depth_of_calls():
    graph, options = shapes.call_chain(1500)
    after = optimized(graph, options)
    assert (after.ops["Tanh"], after.functions) == (1500, {})
    assert after.graph_def.ByteSize() < 4 * graph.ByteSize()


def test_shortened_names_keep_the_results():
    graph, options = shapes.call_chain(80)
    assert_same_results(graph, optimized(graph, options))


@pytest.mark.parametrize("name", ["call", "call" * 50])
def test_freezing_stays_within_its_budget_and_says_so(monkeypatch, name):
    monkeypatch.setattr(copying, "_FROZEN_GROWTH_BYTES", 100_000)
    graph, options = shapes.call_tree(10)
    graph.node[2].name = graph.node[3].input[0] = name
    after = optimized(graph, options)
    assert after.graph_def.ByteSize() < 100_000
    assert "the frozen graph still holds calls" in after.report.warnings[0]
    assert_same_results(graph, after)


def test_a_tiny_file_does_not_freeze_to_a_huge_one():
    assert optimized(*shapes.call_tree(20)).graph_def.ByteSize() < 5_000_000


def frozen_chain(depth):
    graph, options = shapes.call_chain(depth)
    return graph, options | {"freeze": True}


def checked_chain(depth):
    graph, options = shapes.call_chain(depth)
    (innermost,) = graph.library.function[-1].node_def
    innermost.op, innermost.attr["message"].s = "CheckNumerics", b""
    graph.library.function[-1].ret["y"] = "tanh:output:0"
    return graph, options


def barrier_before_constants(count):
    graph, options = shapes.barrier(count)
    for i, node in enumerate(node for node in graph.node if node.name.startswith("gated")):
        node.CopyFrom(type(node)(name=node.name, op="Const", input=["^barrier"]))
        tensor = node.attr["value"].tensor
        node.attr["dtype"].type = tensor.dtype = shapes.FLOAT
        tensor.tensor_shape.dim.add(size=1)
        tensor.float_val.append(i / count)
    return graph, options


@pytest.mark.parametrize(
    "build",
    [shapes.barrier, barrier_before_constants, frozen_chain, checked_chain, shapes.many_heads],
)
def test_work_grows_in_step_with_the_graph(build):
    """Function calls are counted, which unlike seconds is the same in every run."""

    def calls(size):
        (graph, options), profile = build(size), cProfile.Profile()
        profile.runcall(graphwright.optimize, graph.SerializeToString(), **options)
        return pstats.Stats(profile).total_calls

    calls(10)  # Passes are imported on first use.
    assert calls(600) < 4.5 * calls(150)


def test_only_a_call_that_stays_is_warned_of(monkeypatch):
    monkeypatch.setattr(copying, "_FROZEN_GROWTH_BYTES", 0)
    with tf.Graph().as_default() as built:
        x, p = v1.placeholder(tf.float32, [2], "x"), v1.placeholder(tf.bool, [], "p")
        wave = tf.sin(x)
        tf.cond(p, lambda: wave * x, lambda: x, name="first")
    graph = built.as_graph_def()
    # A second If shares the branches, so sinking the Sin would need copies of them.
    second = graph.node.add()
    second.CopyFrom(next(node for node in graph.node if node.name == "first"))
    second.name, second.input[:] = "second", ["p", "x", "x"]
    after = optimized(graph, {"freeze": True, "fetches": ["first", "second"]})
    assert (after.ops["Sin"], after.report.warnings) == (1, [])
