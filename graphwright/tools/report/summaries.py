"""What `inspect` and `diff` print."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence

from graphwright.support.phrases import listing, scaled
from graphwright.tools.inspection.difference import Changes, Difference
from graphwright.tools.inspection.summary import GraphSummary, ModelSummary, Port, spelled
from graphwright.tools.report.terminal import figures, joined, table

_WIDTH = 100
_MOST_PORTS = 30


def of_model(summary: ModelSummary) -> str:
    """Formats the summary of a model."""
    lines = [f"{summary.format}, {scaled(summary.bytes, 'B')} without variables and assets"]
    for graph in summary.graphs:
        lines += _graph(graph)
    return joined(lines)


def _graph(graph: GraphSummary) -> Iterator[str]:
    facts = {
        "tags": ", ".join(graph.tags),
        "written by": graph.tensorflow_version and f"TensorFlow {graph.tensorflow_version}",
        "nodes": f"{graph.nodes:,}",
        "functions": f"{graph.functions:,}" * bool(graph.functions),
        "variables": f"{graph.variables:,}" * bool(graph.variables),
        "assets": listing(graph.assets),
        "devices": listing(graph.devices),
    }
    yield from ("", *table((row for row in facts.items() if row[1]), "<<").splitlines())
    for name, signature in graph.signatures.items():
        yield from _ports(f"signature {name}", signature.inputs, signature.outputs)
    if graph.outputs:
        yield from _ports("likely inputs and outputs", graph.inputs, graph.outputs)
    yield from ("", f"estimates for one run ({graph.cost.device})")
    yield from _indented(list(figures(graph.cost).items()), "<>")
    yield from (f"  note: {line}" for line in graph.cost.assumptions)
    counts = ", ".join(f"{op}\0{count:,}" for op, count in graph.ops.items())
    wrapped = textwrap.wrap(counts, _WIDTH, initial_indent="  ", subsequent_indent="  ")
    yield from ("", "ops", *(line.replace("\0", " ") for line in wrapped))
    special = dict.fromkeys(graph.custom_ops, "it is a custom op") | graph.non_portable_ops
    yield from ("", "not portable" if special else "No op is custom or tied to a runtime.")
    yield from _indented(list(special.items()), "<<")


def _ports(title: str, inputs: list[Port], outputs: list[Port]) -> Iterator[str]:
    rows = [
        (role, port.key or port.tensor, spelled(port), port.tensor if port.key else "")
        for role, ports in (("input", inputs), ("output", outputs))
        for port in ports[:_MOST_PORTS]
    ]
    yield from ("", title, *_indented(rows, "<<<<"))
    if left := len(inputs) + len(outputs) - len(rows):
        yield f"  and {left:,} more, which --json lists"


def _indented(rows: Sequence[Sequence[str]], alignments: str) -> Iterator[str]:
    return (f"  {line}" for line in table(rows, alignments).splitlines())


def of_difference(difference: Difference, most: int | None) -> str:
    """Formats a difference, with at most so many changes of each kind."""
    if not difference:
        return "The nodes, functions, signatures and variables are the same."
    lines: list[str] = []
    if difference.ops:
        rows = [(op, f"{a:,}", f"{b:,}", f"{b - a:+,}") for op, (a, b) in difference.ops.items()]
        lines += ("", *table([("op", "A", "B", ""), *rows], "<>>>").splitlines())
    for title in "signatures", "functions", "variables", "nodes":
        lines += _changes(title, getattr(difference, title), most)
    return joined(lines[1:])


def _changes(title: str, changes: Changes, most: int | None) -> Iterator[str]:
    if not changes:
        return
    kinds = {"-": changes.removed, "+": changes.added, "~": changes.changed}
    removed, added, changed = map(len, kinds.values())
    yield from ("", f"{title}: {removed:,} removed, {added:,} added, {changed:,} changed")
    for mark, entries in kinds.items():
        yield from (f"{mark} {name}: {text}" for name, text in list(entries.items())[:most])
        if most is not None and len(entries) > most:
            yield f"{mark} and {len(entries) - most:,} more, which --all lists"
