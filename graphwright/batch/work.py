"""One job, as a worker does it: skip it if nothing changed, else optimize and write."""

from __future__ import annotations

import enum
import hashlib
import os
import time
from collections.abc import Callable, Container
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from graphwright import api
from graphwright.batch.planning import Job
from graphwright.batch.state import Record
from graphwright.errors import GraphwrightError, InputError
from graphwright.formats import folders, loading
from graphwright.formats.model import Model
from graphwright.options import Options
from graphwright.settings.messages import options_to_proto
from graphwright.support.staging import is_staging
from graphwright.version import VERSION

Optimizer: TypeAlias = Callable[[Model, Options], api.Result]


class Status(enum.StrEnum):
    DONE = "done"
    SKIPPED = "skipped"
    PARTIAL = "partial"
    """Valid, but cut short by the config's timeout. The next run tries again."""
    FAILED = "failed"


@dataclass(frozen=True)
class Task:
    job: Job
    previous: Record | None


@dataclass(frozen=True)
class Outcome:
    status: Status
    seconds: float = 0.0
    report: str | None = None
    """As JSON. A skipped job has that of the run which did the work."""
    error: str | None = None
    record: Record | None = None
    """What to remember, if the job is newly done."""


def perform(task: Task, optimizer: Optimizer = api.optimize_model) -> Outcome:
    job, previous, start = task.job, task.previous, time.monotonic()
    try:
        # Taken first, so that an input which changes during the work counts as new next time.
        recipe = _recipe(job)
        if previous and previous.recipe == recipe and _is_intact(job, previous.product):
            return Outcome(Status.SKIPPED, time.monotonic() - start, previous.report)
        result = optimizer(loading.load(job.input).with_checkpoint(job.checkpoint), job.options)
        result.save(job.output_name)
        record = Record(recipe, _product(job), result.report.to_json())
    except Exception as error:
        return Outcome(Status.FAILED, time.monotonic() - start, error=describe(error))
    if result.report.timed_out:
        return Outcome(Status.PARTIAL, time.monotonic() - start, record.report)
    return Outcome(Status.DONE, time.monotonic() - start, record.report, record=record)


def describe(error: BaseException) -> str:
    if isinstance(error, MemoryError):
        return "there is not enough memory for this model"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error) if isinstance(error, GraphwrightError) else f"{type(error).__name__}: {error}"


def _recipe(job: Job) -> str:
    options = options_to_proto(job.options).SerializeToString(deterministic=True)
    inputs = [_digest(path) for path in (job.source, *job.checkpoint_files())]
    return hashlib.sha256(repr((VERSION, inputs, options)).encode()).hexdigest()


def _product(job: Job) -> str:
    """A digest of the output, without the other things that a user keeps in its folder."""
    copied = [entry.name for entry in job.source.glob("*") if not is_staging(entry.name)]
    return _digest(job.output, only={*folders.ENTRIES, *copied})


def _is_intact(job: Job, digest: str) -> bool:
    try:
        return _product(job) == digest
    except (OSError, InputError):
        return False


def _digest(path: Path, above: tuple[Path, ...] = (), only: Container[str] | None = None) -> str:
    """Of a file's bytes, or of all names and bytes in a folder. Links are followed."""
    if path.is_file():
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    real = path.resolve()
    if any(folder.is_relative_to(real) for folder in above):
        raise InputError(f"{path}: it links to a folder that holds it")
    digest = hashlib.sha256()
    for entry in sorted(each for each in path.iterdir() if only is None or each.name in only):
        digest.update(os.fsencode(entry.name) + b"\0" + _digest(entry, (*above, real)).encode())
    return f"folder {digest.hexdigest()}"
