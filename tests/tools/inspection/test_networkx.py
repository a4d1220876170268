import networkx as nx
import pytest
import tensorflow as tf

import graphwright
from tests.support.graphs import v1


@pytest.fixture(scope="module")
def model():
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [None, 4], "x")
        _, right = tf.split(x, 2, axis=1, name="split")
        with tf.control_dependencies([tf.no_op("first")]), tf.device("/device:CPU:0"):
            square = tf.multiply(right, right, "square")
        tf.function(lambda y: tf.sin(y, "wave"))(square)
    return graph.as_graph_def()


def test_nodes_have_ops_devices_and_types(model):
    graph = graphwright.to_networkx(model)
    assert set(graph) == {node.name for node in model.node}
    assert graph.nodes["square"] == {
        "op": "Mul",
        "device": "/device:CPU:0",
        "dtypes": ["f32"],
        "shapes": [(None, 2)],
        "attrs": {"T": "f32"},
        "functions": [],
    }


def test_edges_have_ports_or_are_control_edges(model):
    graph = graphwright.to_networkx(model)
    assert list(graph["split"]["square"].values()) == [
        {"control": False, "output": 1, "input": 0},
        {"control": False, "output": 1, "input": 1},
    ]
    assert list(graph["first"]["square"].values()) == [{"control": True}]
    assert graph.number_of_edges() == sum(len(node.input) for node in model.node)


def test_a_functions_body_can_be_asked_for(model):
    main = graphwright.to_networkx(model)
    [name] = main.graph["functions"]
    assert main.nodes["PartitionedCall"]["functions"] == [name]
    body = graphwright.to_networkx(model, name)
    ops = [body.nodes[node]["op"] for node in nx.topological_sort(body)]
    assert ops == ["_Arg", "Sin", "Identity", "_Retval"]
    with pytest.raises(graphwright.InputError, match=f"does not exist. Did you mean '{name}'"):
        graphwright.to_networkx(model, name[:-1])
