"""What the command prints. Names from a model are shown as text, never as markup or escapes."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

from graphwright.optimizer import custom, rule_index
from graphwright.optimizer.catalog import BUILTINS
from graphwright.optimizer.outcome import Accuracy, Cost, OutputError
from graphwright.optimizer.plan import Plan
from graphwright.support.phrases import Step, listing, scaled

FIELDS = {
    "FLOPs": "flops",
    "bytes moved": "bytes_moved",
    "peak memory": "peak_bytes",
    "parameters": "parameters",
    "time of a run": "seconds",
}
"""The fields of a `Cost` that are shown, by their labels."""


def printable(text: str) -> str:
    """Escapes the characters that a terminal would not show as text."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def joined(lines: Iterable[str]) -> str:
    """Escapes each line, and joins them."""
    return "\n".join(map(printable, lines))


def warn(warnings: Iterable[str]) -> None:
    """Prints warnings to standard error."""
    for warning in warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Shows a spinner with the current step and the time so far, on a terminal only."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    parts = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*parts, console=Console(stderr=True), transient=True) as display:
        task, bar = display.add_task("reading", total=None), BarColumn()

        def show(step: str) -> None:
            done, total = (step.done, step.total) if isinstance(step, Step) else (0, 1)
            display.columns = (*parts, bar) if isinstance(step, Step) else parts
            display.update(task, description=printable(step), completed=done, total=total)

        yield show


def accuracy_lines(accuracy: Accuracy) -> list[str]:
    """Says what a lower precision has cost, and where it is used."""
    lines = [f"{method(accuracy)}:"]
    for output in accuracy.outputs:
        error, top = spelled_error(output)
        lines.append(
            f"  {output.name}: {error}" + f", and the top class agrees in {top}" * bool(top)
        )
    shares = (f"{share:.1%} in {name}" for name, share in accuracy.shares.items())
    lines += [f"Work of the layers: {', '.join(shares)}"] * bool(accuracy.shares)
    for reason in dict.fromkeys(accuracy.stayed.values()):
        names = [
            name if len(name) < 64 else f"...{name[-60:]}"
            for name, why in accuracy.stayed.items()
            if why == reason
        ]
        lines.append(f"  {len(names):,} stayed ({reason}): {listing(names, 3)}")
    return lines


def method(accuracy: Accuracy) -> str:
    """Says how the errors were measured."""
    budget = f", within the budget of {accuracy.max_error:g}" if accuracy.max_error else ""
    counts = f"{accuracy.held_back:,} of {accuracy.samples:,}"
    return f"Error on {counts} samples, held back and run on {accuracy.executor}{budget}"


def spelled_error(output: OutputError) -> tuple[str, str]:
    """Formats an output's error, and how often its top class agrees if it has one."""
    return f"{output.error:.3g}", "" if output.top_class is None else f"{output.top_class:.1%}"


def figures(cost: Cost) -> dict[str, str]:
    """Formats the fields of a cost, by their labels."""
    spelled = (
        scaled(cost.flops),
        scaled(cost.bytes_moved, "B"),
        scaled(cost.peak_bytes, "B"),
        f"{cost.parameters:,}",
        latency(cost.seconds),
    )
    return dict(zip(FIELDS, spelled, strict=True))


def latency(seconds: float) -> str:
    """Formats the time of one run of a model."""
    if seconds >= 0.1:
        return duration(seconds)
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-4 else f"{seconds * 1e6:.1f} us"


def plan_table(plan: Plan, everything: bool, is_for_onnx: bool = False) -> str:
    """Formats a plan. With `everything`, it also lists the passes that would not run."""
    rows = [("step", "pass", "rounds", "")]
    for number, step in enumerate(plan.steps, 1):
        remark = "custom" if step.builtin is None else "aggressive" if step.aggressive else ""
        rows.append((str(number), step.name, str(plan.runs_of(step)), remark))
    if is_for_onnx:
        rows.append((str(len(rows)), "onnx", "1", "selects ONNX's operators"))
    if everything:
        planned = {step.name for step in plan.steps}
        states = {builtin.name: "off" for builtin in BUILTINS}
        states |= dict.fromkeys(custom.names(), "custom, off")
        rows += [("-", name, "0", state) for name, state in states.items() if name not in planned]
    return table(rows, "><><") if len(rows) > 1 else "No pass would run."


def rule_table() -> str:
    """Formats every rule, with its pass, class and summary."""
    rows = [(e.owner, e.rule.name, e.numerics, e.rule.summary) for e in rule_index.entries()]
    return table([("pass", "rule", "class", "rewrite"), *rows], "<<<<")


def duration(seconds: float) -> str:
    """Formats a time in milliseconds or seconds."""
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.2f} s"


def table(rows: Iterable[Sequence[str]], alignments: str) -> str:
    """Lays escaped rows out in columns, each aligned by its `<` or `>`."""
    escaped = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*escaped, strict=True)]
    form = "  ".join(f"{{:{side}{width}}}" for side, width in zip(alignments, widths, strict=False))
    return "\n".join(form.format(*row).rstrip() for row in escaped)
