"""Reads a job file, in text format or JSON, and lays each job's settings over the defaults."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graphwright.config.messages import options_from_proto
from graphwright.config.options import Options
from graphwright.config.rewriter_config import read_config
from graphwright.protos import jobs_pb2, options_pb2
from graphwright.support import fields, limits, text
from graphwright.support.errors import InputError

FORMAT_VERSION = 1
_FIELDS = frozenset(options_pb2.Options.DESCRIPTOR.fields_by_name) - {"config"}


@dataclass
class JobEntry:
    """A `job` or the `defaults`, as written."""

    line: int = 1
    message: jobs_pb2.Job = field(default_factory=jobs_pb2.Job)
    named: set[str] = field(default_factory=set)
    """The fields that the file spells out. A message cannot tell `fetch: []` from no fetch."""
    named_in_config: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class ParsedJobFile:
    """The entries of a job file."""

    path: Path
    defaults: JobEntry
    jobs: list[JobEntry]

    def place(self, entry: JobEntry) -> str:
        """Names the file and the entry's line, for an error message."""
        return f"{self.path}: line {entry.line}"


def read(path: Path) -> ParsedJobFile:
    """Reads a job file, and checks its syntax and its version."""
    content = text.decode(text.read_settings(path, "job file", limits.MAX_TEXT_BYTES))
    if content is None:
        raise InputError(f"{path}: it is not a job file in text format or JSON. Is it a model?")
    text.check_not_failed_download(content, str(path), "a job file")
    outline = _outline(content)
    file = ParsedJobFile(path, (outline["defaults"] or [JobEntry()])[0], outline["job"])
    if text.is_json(content):
        message = _parse_json(content, file)
    else:
        message = text.parse(content, jobs_pb2.JobFile(), str(path))
    if message.HasField("format_version") and message.format_version != FORMAT_VERSION:
        raise InputError(
            f"{path}: format_version is {message.format_version}, "
            f"but this graphwright reads only {FORMAT_VERSION}"
        )
    if not message.job:
        raise InputError(f'{path}: it has no job. Add one: job {{ input: "a.pb" output: "b.pb" }}')
    file.defaults.message = message.defaults
    for entry, job in zip(file.jobs, message.job, strict=True):
        entry.message = job
    return file


def _outline(content: str) -> dict[str, list[JobEntry]]:
    """Finds where each entry starts and which fields it names, in either syntax."""
    entries: dict[str, list[JobEntry]] = {"defaults": [], "job": []}
    tokens = list(text.tokens(content))
    if tokens and tokens[0][1] == "{":
        del tokens[0]
    words = ["", *(token[1] for token in tokens), ""]
    names = [""]  # The latest field at each open level.
    entry = JobEntry()
    for (line, word), before, after in zip(tokens, words, words[2:], strict=False):
        if word == ":" or (word in ("{", "<") and before.isidentifier()):
            names[-1] = fields.snake_case(before.strip('"'))
            if len(names) == 2 and after != "null":
                entry.named.add(names[1])
            elif len(names) == 3 and names[1] == "config" and after != "null":
                entry.named_in_config.add(names[2])
        if word in ("{", "<"):
            if len(names) == 1:
                entry = JobEntry(line)
                entries.get(names[0], []).append(entry)
            names.append("")
        elif word in ("}", ">") and len(names) > 1:
            names.pop()
    return entries


def _parse_json(content: str, file: ParsedJobFile) -> jobs_pb2.JobFile:
    loaded = fields.load_json(content, str(file.path))
    defaults, jobs = loaded.pop("defaults", None), loaded.pop("job", [])
    message = fields.merge(loaded, jobs_pb2.JobFile(), str(file.path))
    if defaults is not None:
        fields.merge(defaults, message.defaults, file.place(file.defaults))
    if not isinstance(jobs, list) or not all(isinstance(job, dict) for job in jobs):
        raise InputError(f"{file.path}: 'job' takes a list of objects")
    if len(jobs) != len(file.jobs):
        raise InputError(f"{file.path}: write the key 'job' without escapes")
    for entry, job in zip(file.jobs, jobs, strict=True):
        fields.merge(job, message.job.add(), file.place(entry))
    return message


class Defaults:
    """The `defaults` of a job file. A field that a job names replaces the default."""

    def __init__(self, folder: Path, defaults: JobEntry) -> None:
        self._folder = folder
        self._config_file = functools.cache(lambda name: read_config(folder / name))
        self._defaults = options_pb2.Options()
        self._apply(defaults, self._defaults)

    def of(self, entry: JobEntry) -> Options:
        """Returns the options of one job."""
        merged = options_pb2.Options()
        merged.CopyFrom(self._defaults)
        self._apply(entry, merged)
        if merged.calibration:
            merged.calibration = os.fspath(self._folder / merged.calibration)
        return options_from_proto(merged)

    def _apply(self, entry: JobEntry, options: options_pb2.Options) -> None:
        job = entry.message
        fields.check_enums(job.config, "config")
        if job.config_file:
            config, optimizer_options = self._config_file(job.config_file)
            if optimizer_options is not None:
                options.optimizer_options.MergeFrom(optimizer_options)
            _replace(options.config, config, [field.name for field, _ in config.ListFields()])
        _replace(options.config, job.config, entry.named_in_config)
        _replace(options, job, entry.named & _FIELDS)


def _replace(target: Any, source: Any, names: Iterable[str]) -> None:
    present = {field.name: value for field, value in source.ListFields()}
    for name in names:
        target.ClearField(name)
        if name in present:
            target.MergeFrom(type(target)(**{name: present[name]}))
