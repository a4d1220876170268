"""Fetches, feeds, and which shapes are believed."""

import numpy as np
import pytest

from tests.support.plain import SAMPLE, const, node, ops, optimize, parse, placeholder

MODERN = "versions { producer: 1000 }"
STALE = 'attr { key: "_output_shapes" value { list { shape { dim { size: 9 } } } } }'


def measuring(shape=(2, 3), versions=MODERN):
    """The size of sin(cos(x))."""
    chain = node("cos", "Cos", "x") + node("sin", "Sin", "cos") + node("size", "Size", "sin")
    return placeholder("x", shape) + chain + versions


def folded_size(graph):
    size = next(item for item in graph.node if item.name == "size")
    return size.attr["value"].tensor.int_val[0] if size.op == "Const" else None


def advises_trust(report):
    return any("--trust-shapes would simplify 1 more node" in note for note in report.notes)


def test_fetches_are_inferred_and_said():
    _, report = optimize(SAMPLE + node("other", "Sin", "x") + placeholder("unused"))
    assert (report.fetches, report.feeds) == (["logits", "other"], ["x"])
    assert report.notes[0].endswith("stay: logits, other")


@pytest.mark.parametrize("fetches", ["copy", ["copy:0"], ("^copy",)])
def test_a_fetch_keeps_its_name_and_drops_the_rest(fetches):
    after, report = optimize(fetches=fetches)
    assert ops(after) == {"x": "Placeholder", "copy": "Identity"}
    assert report.notes == []


def test_a_feed_cuts_the_graph():
    after, report = optimize(feeds=["scaled:0"])
    assert ops(after) == {"scaled": "Placeholder", "logits": "Relu"}
    assert after.node[0].attr["shape"].shape.unknown_rank
    assert report.feeds == ["scaled:0"]


def test_a_fed_constant_is_not_folded_and_other_inputs_remain():
    after, report = optimize(feeds=["two"])
    assert (ops(after)["two"], ops(after)["five"]) == ("Placeholder", "AddV2")
    assert report.feeds == ["two", "x"]


def test_one_of_several_outputs_can_be_fed_without_cutting():
    two = 'attr { key: "T" value { type: DT_FLOAT } } attr { key: "num" value { i: 2 } }'
    graph = const("pair", [1, 2], [2]) + node("parts", "Unpack", "pair", more=two)
    graph += node("sum", "AddV2", "parts", "parts:1") + node("y", "Sin", "sum")
    assert ops(optimize(graph)[0]) == {"y": "Const"}
    after, report = optimize(graph, feeds=["parts:1"])
    assert ops(after) == ops(parse(graph))
    assert any("not cut there" in note for note in report.notes)


def test_declared_shapes_are_not_trusted_and_the_summary_says_what_that_costs():
    after, report = optimize(measuring())
    assert folded_size(after) is None
    assert advises_trust(report)
    assert not advises_trust(optimize(SAMPLE)[1])


@pytest.mark.parametrize(
    "options", [{"trust_shapes": True}, {"config": "constant_folding: AGGRESSIVE"}]
)
def test_declared_shapes_are_trusted_on_request(options):
    after, report = optimize(measuring(), **options)
    assert folded_size(after) == 6
    assert not advises_trust(report)


def test_a_stated_shape_is_trusted_and_written_into_the_placeholder():
    after, _ = optimize(measuring((-1, 3)), shapes={"x:0": np.array([5, 3])})
    assert folded_size(after) == 15
    assert [dim.size for dim in after.node[0].attr["shape"].shape.dim] == [5, 3]
    assert folded_size(optimize(measuring(), shapes={"x": [-1, 3]})[0]) is None


def test_an_inner_feed_can_be_given_a_shape():
    after, _ = optimize(measuring(), {"min_graph_nodes": -1}, feeds=["cos"], shapes={"cos": [7]})
    assert ops(after) == {"cos": "Placeholder", "size": "Const"}
    assert folded_size(after) == 7


@pytest.mark.parametrize(("producer", "size"), [(0, None), (21, None), (22, 1)])
def test_an_empty_shape_meant_unknown_in_old_graphs(producer, size):
    graph = measuring((), f"versions {{ producer: {producer} }}")
    assert folded_size(optimize(graph, trust_shapes=True)[0]) == size


def test_stale_output_shapes_are_not_believed_or_left_to_break_the_import():
    graph = measuring().replace('op: "Cos"', f'op: "Cos" {STALE}')
    assert folded_size(optimize(graph)[0]) is None
    after, _ = optimize(graph, fetches=["size", "cos"], trust_shapes=True)
    assert folded_size(after) == 6
    assert not any("_output_shapes" in item.attr for item in after.node)
