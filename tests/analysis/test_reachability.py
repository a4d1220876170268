"""networkx is the oracle. The linear searches may miss an ancestor, but never invent one."""

import random

import networkx as nx
import pytest

from graphwright.analysis.effects import FunctionEffects, mark_taints
from graphwright.analysis.reachability import AncestorSpans, ancestors, nearby_ancestors
from graphwright.ir import FunctionRef, Graph, Module, Role, dtypes
from graphwright.ops import OpTable

FLOAT = dtypes.FLOAT32
seeds = pytest.mark.parametrize("seed", range(8))


def random_graph(seed, size=80):
    """A graph, all its edges, and those along which the target certainly runs later."""
    rng, ops, graph = random.Random(seed), OpTable(), Graph()
    every, certain = nx.DiGraph(), nx.DiGraph()
    nodes = [graph.add("source", ops.get("VariableV2Like", {}))]
    values = [graph.add("x", ops.get("Placeholder", {"dtype": FLOAT})).outputs[0]]
    nodes.append(values[0].node)
    for index in range(size):
        kind = rng.choice(["AddN"] * 6 + ["Merge", "PartitionedCall", "fed"])
        inputs = rng.choices(values[-rng.choice([2, 10, size]) :], k=rng.randint(1, 3))
        attrs = {"T": FLOAT, "N": len(inputs)}
        if kind == "PartitionedCall":
            attrs = {"Tin": (FLOAT,) * len(inputs), "Tout": (FLOAT,), "f": FunctionRef("f")}
        op = ops.get("AddN" if kind == "fed" else kind, attrs)
        node = graph.add(f"n{index}", op, inputs, rng.choices(nodes, k=rng.randint(0, 2)))
        node.role = Role.FED if kind == "fed" else 0
        edges = [(source, node) for source in node.predecessors()]
        every.add_edges_from(edges)
        certain.add_edges_from(edges if kind == "AddN" else ())
        nodes.append(node)
        values.append(node.outputs[0])
    for oracle in (every, certain):
        oracle.add_nodes_from(nodes)
    graph.nodes = {node.name: node for node in rng.sample(nodes, len(nodes))}
    mark_taints(graph, FunctionEffects(Module(graph)))
    return graph, every, certain


def spanned(spans, node):
    return {
        other
        for other, position in spans.position.items()
        if any(low <= position <= high for low, high in spans.before(node))
    }


@seeds
def test_ancestors_are_exact(seed):
    graph, every, _ = random_graph(seed)
    roots = list(graph.nodes.values())[:3]
    assert ancestors(roots) == set(roots).union(*(nx.ancestors(every, root) for root in roots))


@seeds
def test_spans_hold_only_certain_ancestors(seed):
    graph, _, certain = random_graph(seed)
    spans = AncestorSpans(graph)
    found = {node: spanned(spans, node) for node in graph.nodes.values()}
    assert any(found.values())
    for node, claimed in found.items():
        assert claimed <= nx.ancestors(certain, node)


@seeds
@pytest.mark.parametrize("budget", [4, 1000])
def test_nearby_ancestors_are_certain_and_within_budget(seed, budget):
    graph, _, certain = random_graph(seed)
    for node in graph.nodes.values():
        found = nearby_ancestors([node], budget)
        assert found <= nx.ancestors(certain, node)
        assert len(found) <= budget


@seeds
def test_an_ample_budget_finds_every_guarded_ancestor(seed):
    graph, _, certain = random_graph(seed)
    for node in graph.nodes.values():
        guarded = {source for source in nx.ancestors(certain, node) if source.taints}
        assert guarded <= nearby_ancestors([node], 1000)


def test_spans_see_a_whole_chain():
    graph, ops = Graph(), OpTable()
    chain = []
    for index in range(500):
        chain.append(graph.add(f"n{index}", ops.get("NoOp", {}), controls=chain[-1:]))
    assert spanned(AncestorSpans(graph), chain[-1]) == set(chain[:-1])
