"""From a seed to a graph, its feeds, and the settings to optimize it with."""

import contextlib
import dataclasses
from typing import NamedTuple

import tensorflow as tf

from tests.differential import algebra, blocks, flow, hazards, images, layers, layout, networks  # noqa: F401 (they register motifs)
from tests.differential.sketch import ALL, WIDE_FLOATS, WIDE_INTS, Sketch
from tests.support.graphs import switch_merge

PASSES = (
    "pruning",
    "function",
    "common_subgraph_elimination",
    "constfold",
    "shape",
    "arithmetic",
    "layout",
    "loop",
    "dependency",
)
_SIZES = ({"n": 3, "m": 2}, {"n": 1, "m": 4}, {"n": 2, "m": 1}, {"n": 0, "m": 2})


class Setting(NamedTuple):
    config: dict
    trust_shapes: bool
    stages: tuple[dict, ...] = ({},)
    """Further options, for each of the runs that optimize the graph in turn."""
    rounds_to_16_bits: bool = False


@dataclasses.dataclass
class Case:
    seed: int
    exact: bool
    graph_def: tf.compat.v1.GraphDef
    initializers: list[str]
    fetches: list[str]
    targets: list[str]
    """Run with the fetches, for their effects."""
    final_reads: list[str]
    runs: list[dict]
    """The feeds of each step."""
    settings: list[Setting]
    scale: float | None = 1.0
    """Of the values. None: each column of each result has its own."""


def generate(seed):
    g = Sketch(seed, exact=seed % 3 != 0)
    with g.graph.as_default(), switch_merge() if g.chance(0.5) else contextlib.nullcontext():
        _grow(g)
    return _case(seed, g, _settings)


def generate_network(seed):
    g = Sketch(seed, exact=False)
    g.weights = dict.fromkeys(blocks.BLOCKS, 1)
    with g.graph.as_default():
        g.scope.terms.append(g.input(tf.float32, ("n", 3)))
        for _ in range(4):
            g.fetches.append(tf.identity(g.step(g.scope.terms[-1]).tensor))
    settings = [Setting({}, True, ({"target": target},)) for target in ("portable", "cpu")]
    return _case(seed, g, lambda _: [*settings, Setting({}, False, ({"target": "cpu"},))])


def generate_hazard(seed):
    g = Sketch(seed, exact=False)
    with g.graph.as_default(), switch_merge() if g.chance(0.3) else contextlib.nullcontext():
        g.scope.terms.append(g.input(tf.float32, ()))
        g.fetches += [tf.identity(hazards.hazard(g)) for _ in range(4)]
    settings = [Setting({}, False), Setting({}, True, ({"target": "cpu"},))]
    return dataclasses.replace(_case(seed, g, lambda _: settings), scale=None)


FAMILIES = {"general": generate, "networks": generate_network, "hazards": generate_hazard}


def _case(seed, g, choose_settings):
    with g.graph.as_default():
        final_reads = [flow.read(handle, dtype).name for handle, dtype, _ in g.scope.variables]
    return Case(
        seed=seed,
        exact=g.exact,
        graph_def=g.graph.as_graph_def(add_shapes=g.chance(0.2)),
        initializers=[op.name for op in g.initializers],
        fetches=list(dict.fromkeys(tensor.name for tensor in g.fetches)),
        targets=[op.name for op in g.scope.pending],
        final_reads=final_reads,
        runs=[{name: value(sizes) for name, value in g.feeds.items()} for sizes in _SIZES],
        settings=choose_settings(g),
    )


def _grow(g):
    dtypes = (tf.float32, *WIDE_FLOATS, g.pick(*WIDE_INTS), *(ALL if g.exact else ()))
    terms = g.scope.terms
    terms += [g.input(dtype, g.dims()) for dtype in (tf.float32, g.pick(*dtypes), g.pick(*dtypes))]
    stateful = g.chance(0.5)
    for term in terms:
        if stateful and term.dtype in flow.VARIABLE_TYPES:
            flow.add_variable(g, term.dtype)
    for _ in range(g.random.randint(4, 14)):
        g.step(terms[-1] if g.chance(0.5) else g.pick(*terms))
    for term in terms:
        if g.chance(0.2 if term.tensor.consumers() else 0.95) or term is terms[-1]:
            g.fetches.append(tf.identity(term.tensor) if g.chance(0.6) else term.tensor)


def _settings(g):
    subset = {"optimizers": g.random.sample(PASSES, g.random.randint(1, 5))}
    settings = [
        Setting({}, False),
        Setting({}, True, ({"target": g.pick("portable", "cpu")},)),
        Setting(subset, g.chance(0.5)),
    ]
    # What only a GPU can run is converted back.
    via_gpu = {"hardware": "p100", "target": "gpu", "memory_limit": 1}, {"target": "cpu"}
    devices = [
        Setting({}, True, via_gpu),
        Setting({"pin_to_host_optimization": "ON"}, True, ({"memory_limit": 1},)),
        Setting({"memory_optimization": "HEURISTICS"}, g.chance(0.5)),
    ]
    if not g.exact:  # These graphs stay where the laws of real numbers nearly hold.
        toggles = ("constant_folding", "arithmetic_optimization", "loop_optimization")
        settings.append(Setting(dict.fromkeys(toggles, "AGGRESSIVE"), True))
        mixed = {"auto_mixed_precision" + g.pick("", "", "_cpu"): "ON"}
        stages = g.pick(({},), ({}, {"to_float32": True, "disabled_rules": ["use_float16"]}))
        devices += [Setting(mixed, True, stages, rounds_to_16_bits=True)] * 3
    return [*settings, g.pick(*devices)]
