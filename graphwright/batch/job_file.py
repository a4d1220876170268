"""Reads a job file, in text format or JSON, into entries that remember their lines."""

from __future__ import annotations

import json
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graphwright import limits
from graphwright.errors import InputError
from graphwright.formats import config_fields, text
from graphwright.formats.text_parser import TOKEN
from graphwright.protos import jobs_pb2

FORMAT_VERSION = 1


@dataclass
class Entry:
    """A `job` or the `defaults`, as written."""

    line: int = 1
    message: jobs_pb2.Job = field(default_factory=jobs_pb2.Job)
    named: set[str] = field(default_factory=set)
    """The fields that the file spells out. A message cannot tell `fetch: []` from no fetch."""
    named_in_config: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class JobFile:
    path: Path
    defaults: Entry
    jobs: list[Entry]

    def place(self, entry: Entry) -> str:
        return f"{self.path}: line {entry.line}"


def read(path: Path) -> JobFile:
    content = _content(path)
    outline = _outline(content)
    file = JobFile(path, (outline["defaults"] or [Entry()])[0], outline["job"])
    if content.lstrip().startswith(("{", "[")):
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


def _content(path: Path) -> str:
    try:
        with path.open("rb") as stream:
            data = stream.read(limits.MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    content = text.decode(data) if len(data) <= limits.MAX_TEXT_BYTES else None
    if content is None:
        raise InputError(f"{path}: it is not a job file in text format or JSON. Is it a model?")
    if content.lstrip().startswith("<"):
        raise InputError(f"{path}: it is an HTML or XML page, not a job file")
    if re.match(r"version \S*git-lfs", content):
        raise InputError(f"{path}: it is a Git LFS pointer, not a job file. Run `git lfs pull`.")
    return content


def _outline(content: str) -> dict[str, list[Entry]]:
    """Where each entry starts and which fields it names. Both syntaxes nest in the same way."""
    entries: dict[str, list[Entry]] = {"defaults": [], "job": []}
    tokens = list(TOKEN.finditer(content))
    if tokens[0][1] == "{":
        del tokens[0]
    words = ["", *(token[1] for token in tokens), ""]
    names = [""]  # The latest field at each open level.
    entry, line, counted = Entry(), 1, 0
    for token, before, word, after in zip(tokens, words, words[1:], words[2:], strict=False):
        if word == ":" or (word in ("{", "<") and before.isidentifier()):
            names[-1] = config_fields.snake_case(before.strip('"'))
            if len(names) == 2 and after != "null":
                entry.named.add(names[1])
            elif len(names) == 3 and names[1] == "config" and after != "null":
                entry.named_in_config.add(names[2])
        if word in ("{", "<"):
            if len(names) == 1:
                line += content.count("\n", counted, token.start(1))
                entry, counted = Entry(line), token.start(1)
                entries.get(names[0], []).append(entry)
            names.append("")
        elif word in ("}", ">") and len(names) > 1:
            names.pop()
    return entries


def _parse_json(content: str, file: JobFile) -> jobs_pb2.JobFile:
    fields = _load_json(content, file.path)
    message = jobs_pb2.JobFile()
    defaults, jobs = fields.pop("defaults", None), fields.pop("job", [])
    config_fields.merge(fields, message, str(file.path))
    if defaults is not None:
        config_fields.merge(defaults, message.defaults, file.place(file.defaults))
    if not isinstance(jobs, list) or not all(isinstance(job, dict) for job in jobs):
        raise InputError(f"{file.path}: 'job' takes a list of objects")
    if len(jobs) != len(file.jobs):
        raise InputError(f"{file.path}: write the key 'job' without escapes")
    for entry, job in zip(file.jobs, jobs, strict=True):
        config_fields.merge(job, message.job.add(), file.place(entry))
    return message


def _load_json(content: str, path: Path) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise InputError(f"{path}: the key {key!r} is given twice in one object")
        return dict(pairs)

    try:
        fields = json.loads(content, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"{path}: {place}: invalid JSON: {error.msg}") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path}: the JSON nests too deeply or has a huge number") from None
    if not isinstance(fields, dict):
        raise InputError(f'{path}: a JSON job file must be an object, such as {{"job": [...]}}')
    return fields
