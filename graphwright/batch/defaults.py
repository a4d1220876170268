"""Lays a job's settings over the defaults: a field that the job names replaces the default."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from graphwright.batch.job_file import JobEntry
from graphwright.options import Options
from graphwright.protos import options_pb2
from graphwright.settings.config import read_config
from graphwright.settings.messages import options_from_proto
from graphwright.support import fields

_FIELDS = frozenset(options_pb2.Options.DESCRIPTOR.fields_by_name) - {"config"}


class Defaults:
    """The `defaults` of a job file."""

    def __init__(self, folder: Path, defaults: JobEntry) -> None:
        self._config_file = functools.cache(lambda name: read_config(folder / name))
        self._defaults = options_pb2.Options()
        self._apply(defaults, self._defaults)

    def of(self, entry: JobEntry) -> Options:
        """Returns the options of one job."""
        merged = options_pb2.Options()
        merged.CopyFrom(self._defaults)
        self._apply(entry, merged)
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
