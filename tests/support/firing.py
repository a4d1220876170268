"""Holds a test to the rules that it is about.

`@pytest.mark.fires("rule")` fails unless the rule fires in one of the test's runs, and a second
run leaves that result as it is; `settles=False` waives the latter. `@pytest.mark.declines("rule")`
fails unless the test has a run in which the rule does not fire.
"""

import contextlib
from collections import Counter
from dataclasses import replace

import pytest

from graphwright.optimizer import meta
from graphwright.protos.graph_pb2 import GraphDef

_ASKED_ONCE = {
    "bindings": {},
    "renames": {},
    "devices": {},
    "clear_devices": False,
    "freeze": False,
}
"""What these options name is gone from the result."""


def fired(report):
    return sum((Counter(entry.rules) for entry in report.passes), Counter())


def _nodes(model):
    graphs = [GraphDef.FromString(bytes(part.graph_bytes)) for part in model.parts]
    bodies = [(f.signature.name, f.node_def) for graph in graphs for f in graph.library.function]
    bodies += [("", graph.node) for graph in graphs]
    return sorted((k, n.name, n.op, tuple(n.input), n.device) for k, nodes in bodies for n in nodes)


def assert_settled(result, options, optimize=meta.optimize):
    """Optimizing the result again must change nothing."""
    again = optimize(result.for_file, options)
    before, after = _nodes(result.for_file), _nodes(again.model)
    assert after == before, (set(after) ^ set(before), fired(again.report))


@contextlib.contextmanager
def recorded():
    """Yields a list of the optimizer's runs, each as its result and its options."""
    runs, optimize = [], meta.optimize

    def recording(model, options, *others, **named):
        runs.append((optimize(model, options, *others, **named), options))
        return runs[-1][0]

    def resuming(first, options, *others, resume=meta.resume):
        runs.append((resume(first, options, *others), options))
        return runs[-1][0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(meta, "resume", resuming)
        patch.setattr(meta, "optimize", recording)
        yield runs


def check_marks(item, runs):
    for mark in item.iter_markers("fires"):
        for rule in mark.args:
            firing = [run for run in runs if rule in fired(run[0].report)]
            assert firing, f"{rule} did not fire"
            result, options = firing[0]
            # A graph for many devices is not lowered again.
            if options.replicas == 1 and mark.kwargs.get("settles", True):
                assert_settled(result, replace(options, **_ASKED_ONCE))
    for mark in item.iter_markers("declines"):
        for rule in mark.args:
            assert any(rule not in fired(result.report) for result, _ in runs), f"{rule} fired"
