"""Sets Grappler and graphwright the same task."""

import gc
import time

import graphwright
from benchmarks import grappler
from benchmarks.cases import FOLDER, Case
from examples import small_mobilenet


def timed(function):
    """Includes collecting whatever garbage the call leaves."""
    start = time.perf_counter()
    function()
    gc.collect()
    return time.perf_counter() - start


def working_nodes(data):
    graph = grappler.v1.GraphDef.FromString(data)
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    return sum(node.op != "Const" for node in nodes)


def contestants(case, machine):
    data = case.path.read_bytes()
    peer = grappler.prepare(data, case.fetches)
    names = {"fetches": case.fetches, "feeds": case.feeds}
    return (
        lambda: peer(machine),
        lambda: graphwright.optimize(data, trust_shapes=True, **names).serialize(),
    )


def mobilenet(name, blocks=small_mobilenet.BLOCKS):
    """The case, and its number of nodes."""
    graph = small_mobilenet.build(blocks)
    names = [small_mobilenet.INPUT], [small_mobilenet.OUTPUT]
    return Case.save(FOLDER / f"{name}.pb", graph, *names), len(graph.node)
