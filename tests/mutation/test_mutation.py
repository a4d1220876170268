"""A few hundred mutants of real graphs, and the judge's own checks."""

import pytest

import graphwright
from graphwright.analysis.cost import CostModel
from graphwright.optimizer import advice
from graphwright.passes import pruning
from graphwright.protos.graph_pb2 import GraphDef
from tests.mutation import models
from tests.mutation.trial import attempt


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return models.build(tmp_path_factory.mktemp("models"))


@pytest.fixture
def outcomes(paths):
    return lambda seeds: (attempt(paths[seed % len(paths)], seed) for seed in seeds)


def test_a_mutant_gives_a_result_or_an_input_error(outcomes):
    found = list(outcomes(range(360)))
    assert not [f"{each.description}\n{each.fault}" for each in found if each.fault]
    assert 0 < sum(each.is_refused for each in found) < len(found) / 4


@pytest.mark.parametrize(
    ("owner", "name"), [(pruning, "run"), (advice, "notes"), (CostModel, "estimate_main")]
)
def test_a_fault_that_the_run_would_survive_is_seen(outcomes, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    assert any("ZeroDivisionError" in (each.fault or "") for each in outcomes(range(24)))


@pytest.mark.parametrize("op", ["Enter", "NextIteration", "Exit"])
def test_a_loop_with_a_route_from_nowhere_fails_no_pass(paths, op):
    (path,) = (each for each in paths if each.stem == "switch_and_merge")
    graph = GraphDef.FromString(path.read_bytes())
    damaged = next(node for node in graph.node if node.op == op)
    del damaged.input[:]
    result = graphwright.optimize(graph, {"fail_on_optimizer_errors": True}, target="gpu")
    assert "LoopCond" in {node.op for node in GraphDef.FromString(result.serialize()).node}


def test_no_cast_stands_on_the_back_edge_into_an_opaque_merge(paths):
    (path,) = (each for each in paths if each.stem == "switch_and_merge")
    graph = GraphDef.FromString(path.read_bytes())
    merge = next(node for node in graph.node if node.name == "while/Merge_1")
    merge.attr["newer"].b = True
    config = {"auto_mixed_precision_onednn_bfloat16": "ON", "fail_on_optimizer_errors": True}
    after = GraphDef.FromString(graphwright.optimize(graph, config).serialize())
    ops = {node.name: node.op for node in after.node}
    (kept,) = (node for node in after.node if node.name == merge.name)
    assert [ops[name] for name in kept.input] == ["Enter", "NextIteration"]
