"""`graphwright tune`."""

from __future__ import annotations

import gc
import glob
import os
from pathlib import Path

import click
from google.protobuf import text_format

from graphwright import onnx
from graphwright.commands import _flags as flags
from graphwright.commands import _running_flags as running_flags
from graphwright.config.messages import options_to_proto
from graphwright.config.options import Options
from graphwright.formats import loading, saving
from graphwright.protos.jobs_pb2 import Job, JobFile
from graphwright.support import output as safe_output
from graphwright.support import paths
from graphwright.support.phrases import scaled
from graphwright.tools.report import terminal
from graphwright.tools.tuning.search import TuningAttempt, tune_model
from graphwright.tools.verification import Check


@click.command(cls=flags.GroupedCommand)
@click.argument("source", metavar="INPUT", type=flags.PATH)
@flags.output_option
@flags.option(
    "--job FILE",
    flags.OUTPUT,
    "Gets the settings that won, as a job file. Default: OUTPUT.job.pbtxt.",
)
@click.option(
    "--seconds", type=float, default=120, help="After which no more is tried. Default: 120."
)
@flags.option("--threads N", int, "As the model will be served. Default: all.")
@flags.checkpoint_option
@flags.optimization_options
@running_flags.check_options
def tune(
    source: Path,
    output: str,
    job: str | None,
    seconds: float,
    threads: int | None,
    checkpoint: Path | None,
    options: Options,
    check: Check,
) -> None:
    """Optimize, measuring what depends on this machine."""
    gc.enable()
    if saving.is_onnx(output):
        onnx.require()
        options = options.for_onnx()
    is_unnamed = Path(output).name in ("", "..")
    job = job or f"{Path(output).resolve() if is_unnamed else Path(output)}.job.pbtxt"
    with terminal.progress() as progress:
        model = loading.load(source).with_checkpoint(checkpoint)
        claims = saving.claims_of(model, {**options.files, **flags.files_read()})
        saving.claim_output(claims, model, output, is_final=not (options.freeze or options.tags))
        saving.claim_file(claims, job, "the job file")
        tuned = tune_model(model, options, check, seconds, threads, progress)
        with safe_output.file(job) as staged:
            content = _job_file(tuned._options, source, checkpoint, output, Path(job))
            staged.write_text(content, encoding="utf-8")
            tuned.result.save(output)
    rows = map(_row, filter(None, (tuned.untuned, *tuned.attempts)))
    click.echo(
        terminal.table([("choice", "latency", "speed", "error", "size", ""), *rows], "<>>>><")
    )
    if accuracy := tuned.result.report.accuracy:
        click.echo(terminal.joined(terminal.accuracy_lines(accuracy)))
    repeat = f"`graphwright batch {terminal.printable(job)}` writes it again."
    click.echo(f"{tuned.speedup:.2f}x as fast as untuned. {repeat}")
    if any(attempt.outcome == "faster" for attempt in tuned.attempts):
        click.echo("Another executor is faster still. For ONNX Runtime, tune an .onnx output.")
    terminal.warn(tuned.result.report.warnings)
    if (verdict := tuned.result.verdict) and not verdict.passed:
        terminal.warn(verdict.lines())


def _row(attempt: TuningAttempt) -> tuple[str, ...]:
    choice, speedup, outcome, latency, error, size = attempt
    return (
        choice,
        terminal.latency(latency) if latency else "",
        f"{speedup:.2f}x" if speedup else "",
        "" if error is None else f"{error:.2g}",
        scaled(size, "B") if size else "",
        outcome,
    )


def _job_file(
    options: Options, source: Path, checkpoint: Path | None, output: str, path: Path
) -> str:
    def pattern(target: paths.Name) -> str:
        return os.path.relpath(target, path.parent).replace("{", "{{").replace("}", "}}")

    job = Job.FromString(options_to_proto(options).SerializeToString())
    job.input, job.output = glob.escape(os.path.relpath(source, path.parent)), pattern(output)
    job.output += "/" * paths.names_folder(output)
    if job.calibration:
        job.calibration = os.path.relpath(job.calibration, path.parent)
    if checkpoint and options.freeze:
        job.checkpoint = pattern(checkpoint)
    return text_format.MessageToString(JobFile(format_version=1, job=[job]))
