"""The summary that ends a run. The page's headline is made of the same figures and sentences."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

from graphwright.optimizer import safety_net
from graphwright.optimizer.outcome import Report, Request
from graphwright.support.phrases import listing, scaled
from graphwright.tools.report import terminal

_TARGETS = {
    "portable": "any device",
    "cpu": "a CPU",
    "gpu": "a GPU",
    "tpu": "a TPU",
    "onnx": "ONNX",
}
_LEADING_ESTIMATES = ("FLOPs", "peak memory", "time of a run")


class Figure(NamedTuple):
    """One amount, before and after."""

    label: str
    before: str
    after: str
    change: str


def _figure(label: str, before: float, after: float, spell: Callable[[float], str]) -> Figure:
    return Figure(label, spell(before), spell(after), _change(before, after))


def _change(before: float, after: float) -> str:
    ratio = after / before if before else 1
    percent = max(round(100 * (ratio - 1)), -99 if after else -100)
    return f"{ratio:,.0f}x" if ratio >= 3 else f"{percent:+}%" * bool(percent)


def _bytes(amount: float) -> str:
    return scaled(amount, "B")


_count = "{:,}".format


def title(report: Report) -> str:
    """Says what was optimized, and for which device."""
    target = f" for {_TARGETS[report.target]}" if report.target in _TARGETS else ""
    return f"A {report.format}, optimized{target} in {terminal.duration(report.seconds)}"


def facts(report: Report) -> list[Figure]:
    """Lists what is counted rather than estimated."""
    before, after = report.disk_bytes_before, report.disk_bytes_after
    found = [_figure("size on disk", before, after, _bytes)] if before and after else []
    if request := report.request:
        is_onnx = any(entry.name == "onnx" for entry in report.passes)
        nodes = request.before.nodes, report.nodes_after if is_onnx else request.after.nodes
        found.append(_figure(f"nodes that {request.signature or 'a request'} runs", *nodes, _count))
    return found


def estimates(report: Report, verbose: bool = False) -> list[Figure]:
    """Lists the work of one request, and what replicas exchange in a step."""
    found = []
    if request := report.request:
        old, new = terminal.figures(request.before), terminal.figures(request.after)
        for label, name in terminal.FIELDS.items():
            change = _change(getattr(request.before, name), getattr(request.after, name))
            if verbose or label in _LEADING_ESTIMATES:
                found.append(Figure(label, old[label], new[label], change))
    for share, group in itertools.groupby(
        enumerate(report.replica_shares), lambda x: f"{x[1]:.0%}"
    ):
        first, *others = (number for number, _ in group)
        which = f"each of replicas {first} to {others[-1]}" if others else f"replica {first}"
        found.append(Figure(f"share of the FLOPs, {which}", "100%" * (not first), share, ""))
    before, after = report.cost_before, report.cost_after
    if before and after and (before.collectives or after.collectives):
        sent = before.bytes_communicated, after.bytes_communicated
        found.append(
            _figure("collectives in a step", before.collectives, after.collectives, _count)
        )
        found.append(_figure("bytes communicated", *sent, _bytes))
    return found


def conditions(request: Request) -> list[str]:
    """Says for which device and shapes the estimates hold, and what they had to assume."""
    device = "a typical CPU" if request.after.device == "cpu" else request.after.device
    inputs = listing([f"{name} {shape}" for name, shape in request.shapes.items()], 4)
    lines = [f"Estimated for one request on {device}" + f", at {inputs}" * bool(inputs)]
    if request.guessed:
        names = listing(request.guessed, 3)
        lines.append(f"Each unknown size of {names} is taken as 1; --shape states the real ones")
    return lines + request.after.assumptions


def summary(report: Report, verbose: bool = False) -> str:
    """Formats what a run did. Print the report's warnings after this, as it may add to them."""
    with safety_net.under("writing the summary", report.warnings):
        blocks = [
            _figures(report, verbose),
            _passes(report) if verbose else [],
            terminal.accuracy_lines(report.accuracy) if report.accuracy else [],
            [f"note: {note}" for note in report.notes],
            [line for x in report.next_steps for line in (f"next: {x.flags}", f"      {x.gain}")],
        ]
        return "\n\n".join(terminal.joined(lines) for lines in blocks if lines)
    return ""


def _figures(report: Report, verbose: bool) -> list[str]:
    counted = facts(report)
    if verbose:
        counted += [
            _figure("nodes in the file", report.nodes_before, report.nodes_after, _count),
            _figure("bytes of the graph", report.bytes_before, report.bytes_after, _count),
        ]
    rows = [("", "before", "after", ""), *counted, *estimates(report, verbose)]
    lines, cut = terminal.table(rows, "<>>>").splitlines(), 1 + len(counted)
    stated = ["", *conditions(report.request)] if report.request else []
    return [title(report), *lines[:cut], *stated, *lines[cut:]]


def _passes(report: Report) -> list[str]:
    rows = [("pass", "changes", "time")]
    for entry in report.passes:
        changes = "failed" if entry.error else _count(entry.changes)
        rows.append((entry.name, changes, terminal.duration(entry.seconds)))
    total = _count(sum(entry.changes for entry in report.passes))
    rows.append(("total, with reading", total, terminal.duration(report.seconds)))
    return terminal.table(rows, "<>>").splitlines()
