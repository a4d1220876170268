"""What a batch shows: its jobs, a progress bar, the closing table and the JSON summary."""

from __future__ import annotations

import contextlib
import json
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from graphwright.service.batch.planning import BatchJob
from graphwright.service.batch.work import JobOutcome, Status
from graphwright.support.phrases import listing, scaled
from graphwright.tools.report.terminal import printable, table

FORMAT_VERSION = 1
_SIDES = "before", "after"


class BatchDisplay:
    """Formats jobs and their outcomes, with paths relative to the job file."""

    def __init__(self, folder: Path, jobs: Sequence[BatchJob]) -> None:
        self._folder = folder
        self._jobs = jobs

    def listing(self) -> str:
        """Lists the jobs, for a dry run."""
        rows = [
            (str(job.line), self._path(job.input), self._path(job.output)) for job in self._jobs
        ]
        total = f"{len(rows)} job{'s' * (len(rows) != 1)}"
        return "\n".join([table([("line", "input", "output"), *rows], "><<"), total])

    @contextlib.contextmanager
    def progress(self) -> Iterator[Callable[[BatchJob, JobOutcome], None]]:
        """Shows progress: a bar on a terminal, else one line for each job that ends."""
        counts: Counter[Status] = Counter()
        total = len(self._jobs)

        def log(job: BatchJob, outcome: JobOutcome) -> None:
            counts[outcome.status] += 1
            line = f"[{counts.total()}/{total}] {outcome.status} {self._path(job.output)}"
            print(printable(line), file=sys.stderr, flush=True)

        def advance(_: BatchJob, outcome: JobOutcome) -> None:
            counts[outcome.status] += 1
            bar.update(task, advance=1, description=_tally(counts))

        if not sys.stderr.isatty():
            yield log
            return
        from rich import console, progress

        parts = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
        screen = console.Console(stderr=True)
        bar = progress.Progress(*parts, "{task.description}", console=screen, transient=True)
        with bar:
            task = bar.add_task("", total=total)
            yield advance

    def results(self, outcomes: Sequence[JobOutcome], seconds: float) -> str:
        """Formats the closing table."""
        rows = [("output", "status", "nodes run", "on disk", "time")]
        for job, outcome in zip(self._jobs, outcomes, strict=True):
            report = _report(outcome) or {}
            request = report.get("request")
            nodes = " -> ".join(f"{request[side]['nodes']:,}" for side in _SIDES) if request else ""
            sizes = filter(None, (report.get(f"disk_bytes_{side}") for side in _SIDES))
            size = " -> ".join(scaled(each, "B") for each in sizes)
            time = f"{outcome.seconds:.2f} s"
            rows.append((self._path(job.output), outcome.status, nodes, size, time))
        tally = _tally(Counter(outcome.status for outcome in outcomes))
        return "\n".join([table(rows, "<<>>>"), f"{tally} in {seconds:.1f} s"])

    def remarks(self, outcomes: Sequence[JobOutcome]) -> list[str]:
        """Lists the warnings, each once however many jobs share it, and then the errors."""
        warned: dict[str, list[str]] = {}
        errors = []
        for job, outcome in zip(self._jobs, outcomes, strict=True):
            for warning in (_report(outcome) or {}).get("warnings", ()):
                warned.setdefault(warning, []).append(self._path(job.output))
            if outcome.error:
                errors.append(f"error: {self._path(job.output)}: {outcome.error}")
        warnings = [f"warning: {listing(paths, 3)}: {text}" for text, paths in warned.items()]
        return [printable(line) for line in warnings + errors]

    def summary(self, outcomes: Sequence[JobOutcome], seconds: float) -> str:
        """Formats the JSON summary."""
        counts = Counter(outcome.status for outcome in outcomes)
        content = {
            "format_version": FORMAT_VERSION,
            "seconds": seconds,
            "counts": {status.value: counts[status] for status in Status},
            "jobs": [
                {
                    "input": self._path(job.input),
                    "output": self._path(job.output),
                    "status": outcome.status.value,
                    "seconds": outcome.seconds,
                    "error": outcome.error,
                    "report": _report(outcome),
                }
                for job, outcome in zip(self._jobs, outcomes, strict=True)
            ],
        }
        return json.dumps(content, indent=2) + "\n"

    def _path(self, path: Path) -> str:
        return str(path.relative_to(self._folder) if path.is_relative_to(self._folder) else path)


def _report(outcome: JobOutcome) -> Any:
    return json.loads(outcome.record.report) if outcome.record else None


def _tally(counts: Counter[Status]) -> str:
    return ", ".join(f"{counts[status]} {status}" for status in Status if counts[status])
