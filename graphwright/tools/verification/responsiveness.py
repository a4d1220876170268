"""Finds the results that depend on the inputs, but did not respond to them.

Any two models agree on an empty, all-zero or saturated result, so that shows nothing.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from graphwright.analysis.error_bounds import as_double
from graphwright.analysis.subgraph import Subgraph
from graphwright.executors.host_arrays import is_inexact
from graphwright.ir import Array, Effect
from graphwright.tools.verification.comparison import is_alike, responding, responds_clearly
from graphwright.tools.verification.trials import VARIABLE, ReferenceRun

Results = Mapping[str, Array]


def unresponsive(runs: Sequence[ReferenceRun], among: Collection[str] | None = None) -> set[str]:
    """Find the results that depend on the inputs, and are the same in all these runs."""
    if among is None:
        among = {name for run in runs for name in run.results if _should_respond(run, name)}
    found = set(among)
    for a, b in itertools.combinations(runs, 2):
        is_sized_alike = all(is_alike(x, b.trial.feeds[n]) for n, x in a.trial.feeds.items())
        found = _unmoved(found, a.results, b.results, is_sized_alike)
    return found


def unresponsive_on_given(
    run: ReferenceRun, names: set[str], near: Results | None, far: Callable[[], Results | None]
) -> set[str]:
    """Find which of these results do not respond when the user's inputs are replaced.

    A class or a count may well hold for inputs that are `near`, and so may respond to `far` ones
    instead. Either is None if the original cannot run on such inputs.
    """
    results = run.results
    names = _unmoved(names & results.keys(), results, near or {})
    void = {name for name in names if _is_void(results[name]) or (near and _is_flat(results[name]))}
    others = far() if names - void else None
    return void | (_unmoved(names - void, results, others) if others else set())


def weakly_responsive(runs: Sequence[ReferenceRun]) -> set[str]:
    """Find the fetches that depend on the inputs, but change little between paired runs."""
    names = {name for run in runs for name in run.results if run.lineages[name].inputs}
    pairs = ((name, x, run.paired.get(name)) for run in runs for name, x in run.results.items())
    clear = {
        name
        for name, x, other in pairs
        if other is not None and (not is_alike(x, other) or responds_clearly(x, other))
    }
    return {name for name in names - clear if not name.startswith(VARIABLE)}


def reasons(runs: Sequence[ReferenceRun], names: Collection[str]) -> dict[str, str]:
    """Say why each result that is unresponsive, or all NaN, does not count as compared."""
    found = {}
    for name in dict.fromkeys(name for run in runs for name in run.results):
        values = [run.results[name] for run in runs if name in run.results]
        if all(x.size and is_inexact(x) and np.isnan(as_double(x)).all() for x in values):
            found[name] = "it is all NaN in the original, so give --inputs"
        elif name in names:
            state = "the same"
            if all(map(_is_void, values)):
                state = "all zero" if any(x.size for x in values) else "empty"
            advice = "so give other --inputs"
            found[name] = f"it is {state} in the original for all inputs tried, {advice}"
    return found


def cut_points(run: Subgraph) -> list[str]:
    """Name, in order, the inner float tensors that lie on every path from the feeds to the fetch.

    A graph with Switch/Merge has none, as a tensor in a branch or a loop cannot be fed.
    """
    nodes = run.ordered()
    if any(node.op.effect is Effect.FLOW for node in nodes):
        return []
    last_use = {value: node for node in nodes for value in node.inputs}
    live, found = last_use.keys() & run.feeds, []
    for node in nodes:
        if not live.isdisjoint(node.inputs):
            live -= {value for value in node.inputs if last_use[value] is node}
            live |= {value for value in node.outputs if value in last_use}
            if (
                len(node.outputs) == 1
                and live == {*node.outputs}
                and node.outputs[0].dtype.is_float
            ):
                found.append(node.name)
    return found


def _should_respond(run: ReferenceRun, name: str) -> bool:
    """A data-dependent size is often just that of the batch, so only a zero is in doubt."""
    lineage = run.lineages[name]
    return lineage.inputs or (lineage.selected and not run.results[name].astype(bool).any())


def _unmoved(names: set[str], a: Results, b: Results, is_sized_alike: bool = True) -> set[str]:
    moved = {
        name
        for name in names & a.keys() & b.keys()
        if (responding(a[name], b[name]).any() if is_alike(a[name], b[name]) else is_sized_alike)
    }
    # The variables are one result. A bias before a normalization rightly has no gradient.
    if any(name.startswith(VARIABLE) for name in moved):
        moved |= {name for name in names if name.startswith(VARIABLE)}
    return names - moved


def _is_void(x: Array) -> bool:
    return not x.size or ((is_inexact(x) or x.size > 1) and not x.astype(bool).any())


def _is_flat(x: Array) -> bool:
    return is_inexact(x) and bool((x == x.flat[0]).all())
