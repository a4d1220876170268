"""Expands a job file into jobs, and collects every fault that can be seen before they run."""

from __future__ import annotations

import contextlib
import os
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath

from graphwright.config.options import Options
from graphwright.formats import arrays, checkpoints, saving
from graphwright.formats.loading import SAVED_MODEL_FILES
from graphwright.formats.model import Kind, Model
from graphwright.optimizer.plan import make_plan
from graphwright.service.batch import patterns
from graphwright.service.batch.job_file import Defaults, JobEntry, ParsedJobFile
from graphwright.support import paths
from graphwright.support.errors import InputError, suggestion


@dataclass(frozen=True)
class BatchJob:
    """One optimization, with its paths resolved."""

    line: int
    input: Path
    output: Path
    options: Options
    checkpoint: Path | None = None
    is_folder: bool = False
    """Whether the output was written with a trailing slash."""

    @property
    def output_name(self) -> str:
        """The output as `Result.save` takes it."""
        return f"{self.output}{os.sep * self.is_folder}"

    @property
    def source(self) -> Path:
        """All that the job reads: a saved_model.pb brings its folder along."""
        return self.input.parent if self.input.name in SAVED_MODEL_FILES else self.input

    def checkpoint_files(self) -> list[Path]:
        """Lists the files of the checkpoint that is given, or that lies beside the input."""
        model = Model(Kind.META_GRAPH, [], "", self.input).with_checkpoint(self.checkpoint)
        return checkpoints.files_apart(model) if self.options.freeze else []

    def sample_files(self) -> list[Path]:
        """Lists the files that it calibrates on."""
        source = self.options.calibration
        if isinstance(source, Path) and not source.exists():
            raise InputError(f"the calibration {source} does not exist.{_nearest_name(source)}")
        return arrays.files_in(source) if isinstance(source, Path) else []


def plan(
    file: ParsedJobFile,
    own_files: Mapping[str, Path],
    passes_are_local: bool,
    files_read: Mapping[str, Path] | None = None,
) -> BatchPlan:
    """Plans a batch that also writes `own_files` and reads `files_read`, both by role."""
    batch = BatchPlan(file, passes_are_local)
    batch._expand()
    batch._check_paths(own_files, files_read or {})
    return batch


class BatchPlan:
    """The jobs of a file, and its faults."""

    def __init__(self, file: ParsedJobFile, passes_are_local: bool) -> None:
        self.jobs: list[BatchJob] = []
        self.faults: list[str] = []
        self._file = file
        self._folder = file.path.absolute().parent
        self._passes_are_local = passes_are_local
        self._globs: dict[patterns.Glob, int] = {}

    @contextlib.contextmanager
    def _noting_faults(self, line: int | None) -> Iterator[None]:
        place = f"{self._file.path}: line {line}: " if line else ""
        try:
            yield
        except (InputError, OSError, ValueError, RuntimeError) as error:  # The last: a link loop.
            self.faults.append(place + str(error).replace(f"{self._folder}{os.sep}", ""))

    def _expand(self) -> None:
        defaults = self._file.defaults
        with self._noting_faults(defaults.line):
            if defaults.message.input:
                raise InputError("the defaults cannot have an input")
            settings = Defaults(self._folder, defaults)
            settings.of(JobEntry())
            for entry in self._file.jobs:
                with self._noting_faults(entry.line):
                    self._add(entry, settings.of(entry))

    def _add(self, entry: JobEntry, options: Options) -> None:
        defaults = self._file.defaults
        source, output = entry.message.input, entry.message.output or defaults.message.output
        for name, path in ("input", source), ("output", output):
            if not path.strip():
                raise InputError(f"the job has no {name}")
            if min(path) < " ":  # Such as "models\a.pb", whose \a is an escape.
                raise InputError(f"the {name} {path!r} has a control character. Write / for \\.")
        if saving.is_onnx(f"{self._folder}{os.sep}{output}"):
            options = options.for_onnx()
        if self._passes_are_local:  # Elsewhere, other custom passes may be installed.
            make_plan(options)
        checkpoint = (entry if "checkpoint" in entry.named else defaults).message.checkpoint
        if entry.message.checkpoint and not options.freeze:
            raise InputError("the checkpoint is of no use without `freeze: true`")
        jobs, is_folder = [], paths.names_folder(output)
        for found, match in self._inputs(source, entry.line):
            target, prefix = self._folder / patterns.fill(output, match, "output"), None
            if checkpoint and options.freeze:
                prefix = self._folder / patterns.fill(checkpoint, match, "checkpoint")
            jobs.append(BatchJob(entry.line, found, target, options, prefix, is_folder))
        if len(jobs) > 1 and len({job.output for job in jobs}) == 1:
            raise InputError(
                f"the {len(jobs)} inputs that match {source} would all be written to "
                f"{jobs[0].output}. Put {{path}} in the output."
            )
        self.jobs += jobs

    def _inputs(self, source: str, line: int) -> list[tuple[Path, PurePath]]:
        glob = patterns.Glob.parse(self._folder, source)
        if glob is None:
            path = self._folder / source
            if not path.exists():
                raise InputError(f"the input {path} does not exist.{_nearest_name(path)}")
            return [(path, PurePath(path.name))]
        if not (matches := glob.found()):
            raise InputError(f"nothing matches the input {source}")
        self._globs.setdefault(patterns.Glob(glob.root.resolve(), glob.parts), line)
        return [(glob.root / match, match) for match in matches]

    def _check_paths(self, own_files: Mapping[str, Path], files_read: Mapping[str, Path]) -> None:
        claims = paths.Claims(files_read.items())
        claims.add_input(self._file.path, "the job file")
        for entry in self._file.defaults, *self._file.jobs:
            if name := entry.message.config_file:
                with contextlib.suppress(OSError, ValueError, RuntimeError):  # Noted already.
                    claims.add_input(self._folder / name, f"the config file of line {entry.line}")
        for job in self.jobs:
            for path in job.source, job.input:
                with self._noting_faults(job.line):
                    claims.add_input(path, f"the input of line {job.line}")
            with self._noting_faults(job.line):
                for path in job.checkpoint_files():
                    claims.add_input(path, f"the checkpoint of line {job.line}")
                for path in job.sample_files():
                    claims.add_input(path, f"the calibration of line {job.line}")
        for role, path in own_files.items():
            with self._noting_faults(None):
                _claim(claims, path, role, role)
        for job in self.jobs:
            with self._noting_faults(job.line):
                _claim(claims, job.output, "the output", f"the output of line {job.line}")
                self._check_not_found_next_time(job.output)
                saving.check_replaceable(job.output_name)

    def _check_not_found_next_time(self, output: Path) -> None:
        real = output.resolve()
        for glob, line in self._globs.items():
            if real.is_relative_to(glob.root):
                relative = real.relative_to(glob.root)
                if any(map(glob.would_find, (relative, *relative.parents[:-1]))):
                    raise InputError(
                        f"the output {output} would become an input of the glob on line {line}"
                    )


def _claim(claims: paths.Claims, path: Path, role: str, owner: str) -> None:
    if overlap := claims.add_output(path, owner):
        raise InputError(f"{role} {path} {overlap.relation} {overlap.owner}")


def _nearest_name(missing: Path) -> str:
    names = [entry.name for entry in missing.parent.glob("*")]
    for form in "NFC", "NFD":
        variant = unicodedata.normalize(form, missing.name)
        if variant != missing.name and variant in names:
            return f" On disk, its accents are in Unicode form {form}: {variant!a}."
    return suggestion(missing.name, names)
