"""A known op that is not as we know it passes through, and the rest is still optimized."""

import pytest

import graphwright
from tests.support.plain import const, node, ops, optimize, parse, placeholder

SOURCES = placeholder("x") + const("dims", [2, 3], [2], "INT32") + const("one", 1)
STRICT = {"fail_on_optimizer_errors": True, "min_graph_nodes": -1}
FOLDS = node("two", "AddV2", "one", "one")


def attributes(**values):
    stated = {"T": "type: DT_FLOAT", **values}.items()
    return "".join(f'attr {{ key: "{name}" value {{ {value} }} }} ' for name, value in stated)


MISFITS = {
    "newer attribute": node("y", "Reshape", "x", "dims", more=attributes(newer="b: true")),
    "missing attribute": node("y", "Neg", "x", more=""),
    "too few operands": node("y", "Reshape", "x"),
    "no operands": node("y", "Identity"),
    "operand of another type": node("y", "Mul", "one", "dims"),
    "type that is not allowed": node("y", "Invert", "one"),
    "below the minimum": node("y", "AddN", more=attributes(N="i: 0")),
    "unknown format": node("y", "BiasAdd", "x", "x", more=attributes(data_format='s: "HW"')),
    "impossible axis": node("y", "Pack", "x", more=attributes(N="i: 1", axis="i: 2147483648")),
}


@pytest.mark.parametrize("kind", MISFITS)
def test_a_misfit_is_written_as_it_was_read(kind):
    (misfit,) = parse(MISFITS[kind]).node
    graph, report = optimize(SOURCES + FOLDS + MISFITS[kind], STRICT)
    assert misfit in graph.node
    assert ops(graph)["two"] == "Const"
    assert any(note.endswith(f"unlike TensorFlow's: {misfit.op}") for note in report.notes)
    assert report.cost_after is not None
    assert not report.warnings


def test_a_mistyped_node_in_a_function_keeps_its_readers():
    library = """library { function {
      signature { name: "f" input_arg { name: "a" type: 3 } output_arg { name: "b" type: 1 } }
      node_def { name: "minus" op: "Neg" input: "a" attr { key: "T" value { type: DT_FLOAT } } }
      ret { key: "b" value: "minus:y:0" }
    } }"""
    graph, _ = optimize(SOURCES + 'node { name: "y" op: "f" input: "dims" }' + library)
    (written,), (read,) = graph.library.function, parse(library).library.function
    assert list(written.ret.values()) == ["minus:y:0"]
    assert [n.op for n in written.node_def if n.name == "minus"] == [read.node_def[0].op]


def test_a_colocation_that_is_no_list_is_ignored():
    graph = SOURCES + node("y", "Neg", "x", more=attributes(_class="b: true"))
    config = STRICT | {"pin_to_host_optimization": "ON"}
    assert ops(optimize(graph, config)[0])["y"] == "Neg"


@pytest.mark.parametrize(("size", "op"), [(4, "Tile"), (2**31, "Mul")])
def test_a_rule_declines_a_size_beyond_32_bits(size, op):
    graph = placeholder("x", (2, 1)) + const("ones", 1, [1, size]) + node("y", "Mul", "x", "ones")
    assert ops(optimize(graph, STRICT, trust_shapes=True)[0])["y"] == op


def test_replicas_refuse_a_size_beyond_32_bits():
    graph = placeholder("x", (2**33, 4)) + const("axis", 0, [], "INT32")
    graph += node("minus", "Neg", "x") + node("y", "Cumsum", "minus", "axis")
    config = {"auto_parallel": {"enable": True, "num_replicas": 2}}
    with pytest.raises(graphwright.InputError, match="has a size beyond 32 bits"):
        optimize(graph, config, trust_shapes=True, target="cpu")
