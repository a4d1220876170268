"""The time that lowering a training step to many replicas takes."""

import graphwright
from benchmarks import models
from benchmarks.contest import timed
from benchmarks.display import heading, row


def lowered(source, count, fetches):
    config = {
        "auto_parallel": {"enable": True, "num_replicas": count},
        "scoped_allocator_optimization": "ON",
    }
    return graphwright.optimize(source, config, fetches=fetches, target="cpu", trust_shapes=True)


def run(_names):
    decoder = models.case("training_4_layers")
    heading("Replicas", "Nodes", "File", "Time", "Time for 1,000 nodes")
    for count in 8, 64, 256:
        results = []
        seconds = timed(
            lambda n=count, to=results: to.append(lowered(decoder.path, n, decoder.fetches))
        )
        nodes, size = results[0].report.nodes_after, results[0].report.bytes_after
        row(
            count,
            f"{nodes:,}",
            f"{size / 1e6:.1f} MB",
            f"{seconds:.1f} s",
            f"{seconds / nodes * 1e6:.0f} ms",
        )
