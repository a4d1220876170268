"""A known op that is not as we know it passes through, and the rest is still optimized."""

import pytest

from tests.support.plain import const, node, ops, optimize, parse, placeholder

SOURCES = placeholder("x") + const("dims", [2, 3], [2], "INT32") + const("one", 1)
FOLDS = node("two", "AddV2", "one", "one")


def attribute(name, value):
    return f'attr {{ key: "{name}" value {{ {value} }} }} '


MISFITS = {
    "newer attribute": node("y", "Reshape", "x", "dims", more=attribute("newer", "b: true")),
    "too few operands": node("y", "Reshape", "x"),
    "no operands": node("y", "Identity"),
    "operand of another type": node("y", "Mul", "one", "dims"),
    "type that is not allowed": node("y", "Invert", "one"),
    "below the minimum": node("y", "AddN", more=attribute("N", "i: 0")),
    "unknown format": node("y", "BiasAdd", "x", "x", more=attribute("data_format", 's: "HW"')),
    "impossible axis": node(
        "y", "Pack", "x", more=attribute("N", "i: 1") + attribute("axis", "i: 2147483648")
    ),
}


@pytest.mark.parametrize("kind", MISFITS)
def test_a_misfit_is_written_as_it_was_read(kind):
    (misfit,) = parse(MISFITS[kind]).node
    graph, report = optimize(SOURCES + FOLDS + MISFITS[kind], {"fail_on_optimizer_errors": True})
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
