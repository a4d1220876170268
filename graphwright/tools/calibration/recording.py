"""Gathers the statistics that quantization needs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator

import numpy as np

from graphwright.analysis.calibration import FOLDS, Covariance, Statistics
from graphwright.ir import Array, Value
from graphwright.ops.strict import relaxed
from graphwright.passes.quantization.layers import Layer, table_of
from graphwright.passes.quantization.sites import Sites
from graphwright.tools.calibration.subject import Subject

_COVARIANCE_ROWS = 4096
"""About how many of each layer's rows or pixels, from all samples, go into its covariance."""


def record(subject: Subject) -> None:
    """Run the samples twice: for the ranges and means, and then for the spread within them."""
    sites, calibration, samples = subject.sites, subject.calibration, subject.samples
    names: dict[tuple[Value, ...], list[Hashable]] = defaultdict(list)
    for name, values in sites.values.items():
        if reached := tuple(x for x in dict.fromkeys(values) if x.node in subject.estimate.work):
            names[reached].append(name)
    fetched, found = list({x: None for group in names for x in group}), {}
    if not fetched:
        return
    with subject.opened(list(map(repr, fetched))) as run, np.errstate(all="ignore"):

        def runs(title: str) -> Iterator[tuple[int, dict[Value, Array]]]:
            for number, feeds in enumerate(samples.for_fitting(title)):
                yield number % FOLDS, dict(zip(fetched, run(feeds), strict=True))

        for fold, results in runs("calibrating, first pass"):
            for group, x in ((each, results[x]) for each in names for x in each):
                if group not in found:
                    found[group] = Statistics(x.shape[-1])
                found[group].add_to_range(fold, x)
        found = {group: each for group, each in found.items() if each.is_finite}
        calibration.statistics = {name: found[group] for group in found for name in names[group]}
        correlated = _correlated_layers(sites)
        for fold, results in runs("calibrating, second pass"):
            for group, x in ((each, results[x]) for each in found for x in each):
                found[group].add_to_histogram(fold, x)
            _add_covariances(subject, correlated, results)
    calibration.candidates = {x.choice for x in sites.layers if sites.is_calibrated(x)}


def _correlated_layers(sites: Sites) -> list[Layer]:
    """Tied embeddings are not: a lookup needs each weight right, and not only their sums."""
    tables = {table_of(node) for node in sites.order}
    found = (x for x in sites.layers if not (x.is_depthwise or x.weights in tables))
    return [layer for layer in found if sites.statistics(layer.x)]


def _add_covariances(subject: Subject, layers: list[Layer], results: dict[Value, Array]) -> None:
    covariances = subject.calibration.covariances
    for layer in (layer for layer in layers if layer.x in results):
        with relaxed():
            rows = layer.terms(results[layer.x], 1 + _COVARIANCE_ROWS // subject.samples.count)
        if layer.weights not in covariances:
            covariances[layer.weights] = Covariance(rows.shape[1])
        mean = np.resize(subject.sites[layer.x].mean, rows.shape[1]).astype("f")
        covariances[layer.weights].add(rows - mean)
