"""A cell is recognized wherever its graph has Identities."""

import pytest
import tensorflow as tf

from tests.passes.test_recurrent import CASES, RULES
from tests.support.networks import assert_near


def with_identities(graph_def):
    """Put an Identity on every operand of the cell's arithmetic."""
    for function in graph_def.library.function:
        for node in [n for n in function.node_def if n.op in ("Mul", "AddV2", "Sub", "Tanh")]:
            if node.attr["T"].type == tf.float32.as_datatype_enum:
                for i, operand in enumerate(node.input):
                    name, attrs = f"{node.name}/operand_{i}", {"T": node.attr["T"]}
                    function.node_def.add(name=name, op="Identity", input=[operand], attr=attrs)
                    node.input[i] = f"{name}:output:0"


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_a_cell_keeps_its_block_kernel(name):
    build, rule = CASES[name]
    network = build()
    with_identities(network.graph_def)
    optimized = network.optimized(target="cpu", disabled_rules=["remove_identity"])
    assert RULES & set(optimized.rules) == {rule}
    assert_near(network.run(optimized), network.run())
