"""`graphwright batch`."""

from __future__ import annotations

import contextlib
import functools
import gc
import signal
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from graphwright.commands import _flags as flags
from graphwright.formats import saving
from graphwright.service.batch import cluster, job_file, planning, runners
from graphwright.service.batch.planning import BatchJob
from graphwright.service.batch.state import StateFile
from graphwright.service.batch.views import BatchDisplay
from graphwright.service.batch.work import JobOutcome, Status, Task
from graphwright.support import output
from graphwright.support.errors import GraphwrightError, InputError
from graphwright.support.paths import Claims
from graphwright.tools.report.terminal import printable, warn

_MOST_FAULTS = 20


@click.command()
@click.argument("path", metavar="JOB_FILE", type=flags.PATH)
@click.option("--dry-run", is_flag=True, help="Check the file and list its jobs; write nothing.")
@click.option("--force", is_flag=True, help="Also run the jobs that are up to date.")
@flags.option(
    "--workers N", flags.COUNT, "Jobs at once. Default: one for each CPU, or 4 with --server."
)
@flags.option("--scheduler ADDRESS", str, "Run the jobs on this Dask cluster.")
@flags.server_options
@flags.option("--summary FILE.json", flags.OUTPUT, "Also write the results here.")
@flags.option("--state FILE", flags.OUTPUT, "What is up to date. Default: JOB_FILE.state.")
def batch(
    path: Path,
    dry_run: bool,
    force: bool,
    workers: int | None,
    scheduler: str | None,
    server: dict[str, Any] | None,
    summary: str | None,
    state: str | None,
) -> None:
    """Run the optimizations that a job file lists."""
    gc.enable()  # Unlike one optimization, a batch may run for hours.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    run = _runner(workers, scheduler, server)
    file = job_file.read(path)
    state_file = Path(state or f"{path}.state")
    own_files = {"the state file": state_file}
    if summary is not None:
        if Path(summary).suffix.lower() != ".json":
            raise InputError(f"{summary}: the summary must be a .json file")
        saving.claim_file(Claims(), summary, "the summary")
        own_files["the summary"] = Path(summary)
    is_local = not server and scheduler is None
    planned = planning.plan(file, own_files, is_local, flags.files_read())
    if planned.faults:
        _refuse(planned.faults)
    views = BatchDisplay(path.absolute().parent, planned.jobs)
    if dry_run:
        click.echo(views.listing())
        return

    start = time.monotonic()
    with contextlib.closing(StateFile(state_file)) as records, views.progress() as advance:
        outcomes = _run_all(planned.jobs, run, records, force, advance)
    seconds = time.monotonic() - start
    click.echo(views.results(outcomes, seconds))
    for remark in views.remarks(outcomes):
        click.echo(remark, err=True)
    if summary is not None:
        with output.file(summary) as staged:
            staged.write_text(views.summary(outcomes, seconds), encoding="utf-8")
    if any(outcome.status is Status.FAILED for outcome in outcomes):
        sys.exit(1)


def _runner(
    workers: int | None, scheduler: str | None, server: dict[str, Any] | None
) -> runners.Runner:
    if scheduler is not None:
        if server is not None or workers is not None:
            raise click.UsageError("--scheduler goes with neither --server nor --workers")
        return functools.partial(cluster.run, scheduler, lambda warning: warn([warning]))
    if server is not None:
        return functools.partial(runners.on_server, server, workers)
    return functools.partial(runners.on_processes, workers)


def _run_all(
    jobs: Sequence[BatchJob],
    run: runners.Runner,
    state: StateFile,
    force: bool,
    advance: Callable[[BatchJob, JobOutcome], None],
) -> list[JobOutcome]:
    tasks = [Task(job, None if force else state.get(job.output)) for job in jobs]
    outcomes: dict[int, JobOutcome] = {}
    try:
        with contextlib.closing(run(tasks)) as results:
            for number, outcome in results:
                if outcome.record and outcome.status is Status.DONE:
                    state.put(jobs[number].output, outcome.record)
                elif outcome.status is Status.PARTIAL:
                    state.forget(jobs[number].output)
                outcomes[number] = outcome
                advance(jobs[number], outcome)
    finally:
        for job in jobs:  # A worker may have been killed while it wrote.
            with contextlib.suppress(GraphwrightError):
                output.recover(job.output)
    return [outcomes[number] for number in range(len(jobs))]


def _refuse(faults: list[str]) -> None:
    faults = list(dict.fromkeys(faults))
    for fault in faults[:_MOST_FAULTS]:
        click.echo(f"error: {printable(fault)}", err=True)
    if len(faults) > _MOST_FAULTS:
        click.echo(f"error: and {len(faults) - _MOST_FAULTS} more", err=True)
    sys.exit(2)
