"""One job, as a worker does it: skip it if nothing changed, else optimize and write."""

from __future__ import annotations

import enum
import functools
import hashlib
import os
import time
from collections.abc import Callable, Container
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from graphwright.config.options import Options
from graphwright.formats import folders, loading
from graphwright.formats.model import Model
from graphwright.onnx import data_files
from graphwright.service.batch.planning import BatchJob
from graphwright.service.batch.state import Record
from graphwright.service.cache_key import cache_key, installed_software, is_complete
from graphwright.support.errors import GraphwrightError, InputError
from graphwright.support.staging import is_staging
from graphwright.tools.result import Result, optimize_model

Optimizer: TypeAlias = Callable[[Model, Options], Result]

_own_software = functools.cache(installed_software)


class Status(enum.StrEnum):
    """How a job ended."""

    DONE = "done"
    SKIPPED = "skipped"
    PARTIAL = "partial"
    """Valid, but a pass failed or the config's timeout ran out. The next run tries again."""
    FAILED = "failed"


@dataclass(frozen=True)
class Task:
    """A job as a worker gets it, with the record of its last run."""

    job: BatchJob
    previous: Record | None
    inputs: list[str] | None = None
    """The digests that the input's files must have, if another machine has sent the job."""


@dataclass(frozen=True)
class JobOutcome:
    """What a worker reports of a job."""

    status: Status
    seconds: float = 0.0
    record: Record | None = None
    """None if the job failed. A skipped job has that of the run which did the work."""
    error: str | None = None


def perform(
    task: Task, optimizer: Optimizer = optimize_model, software: Callable[[], list[str]] = list
) -> JobOutcome:
    """Does the job unless it is up to date. `software` lists what a remote `optimizer` runs on."""
    job, previous, start = task.job, task.previous, time.monotonic()
    try:
        # Taken first, so that an input which changes during the work counts as new next time.
        inputs = input_digests(job)
        if task.inputs not in (None, inputs):
            raise InputError(
                f"{job.input}: the worker sees other bytes there than this machine did. "
                "The folder is not shared, or the input has changed."
            )
        key = cache_key([*_own_software(), *software()], job.options, inputs)
        if previous and previous.cache_key == key and is_intact(job, previous.output_digest):
            return JobOutcome(Status.SKIPPED, time.monotonic() - start, previous)
        model = loading.load(job.input).with_checkpoint(job.checkpoint)
        try:
            result = optimizer(model, job.options)
            result.save(job.output_name)
        finally:
            if model.export:  # A worker is ended without any cleaning up.
                model.export.remove()
        record = Record(key, _output_digest(job), result.report.to_json())
    except Exception as error:
        return JobOutcome(Status.FAILED, time.monotonic() - start, error=describe(error))
    status = Status.DONE if is_complete(result.report) else Status.PARTIAL
    return JobOutcome(status, time.monotonic() - start, record)


def describe(error: BaseException) -> str:
    """Makes a one-line message of an exception."""
    if isinstance(error, MemoryError):
        return "there is not enough memory for this model"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error) if isinstance(error, GraphwrightError) else f"{type(error).__name__}: {error}"


def input_digests(job: BatchJob) -> list[str]:
    """Hashes the input, its checkpoint and its samples."""
    return [_digest(path) for path in (job.source, *job.checkpoint_files(), *job.sample_files())]


def _output_digest(job: BatchJob) -> str:
    """Hashes the output, without the other things that a user keeps in its folder."""
    copied = [entry.name for entry in job.source.glob("*") if not is_staging(entry.name)]
    own = _digest(job.output, only={*folders.ENTRIES, *copied})
    data = data_files.of(job.output) if job.options.is_for_onnx else ()
    return " ".join([own, *map(_digest, sorted(data))])


def is_intact(job: BatchJob, digest: str) -> bool:
    """Tells whether this machine sees the job's output, with that digest."""
    try:
        return _output_digest(job) == digest
    except (OSError, InputError):
        return False


def _digest(path: Path, above: tuple[Path, ...] = (), only: Container[str] | None = None) -> str:
    """Hashes a file's bytes, or all names and bytes in a folder. Links are followed."""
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
