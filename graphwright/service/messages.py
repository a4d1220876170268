"""Options and reports to and from their protobuf messages."""

from __future__ import annotations

import dataclasses
from typing import Any

import click

from graphwright import flags
from graphwright.errors import InputError
from graphwright.formats.config import read_config
from graphwright.optimizer.outcome import PassReport, Report
from graphwright.options import Options
from graphwright.protos import options_pb2, report_pb2


def options_to_proto(options: Options) -> options_pb2.Options:
    """Every field is set, so the message means the same to a reader with other defaults."""
    shapes = [
        f"{name}={','.join('?' if dim is None else str(dim) for dim in dims)}"
        for name, dims in options.shapes.items()
    ]
    try:
        return options_pb2.Options(
            config=options.config,
            fetch=options.fetches,
            feed=options.feeds,
            shape=shapes,
            trust_shapes=bool(options.trust_shapes),
            target=options.target,
            exact=bool(options.exact),
            fold_limit=min(int(options.fold_limit), 2**63 - 1),
        )
    except ValueError:
        raise InputError("the names of fetches and feeds must be valid UTF-8") from None


def options_from_proto(message: options_pb2.Options) -> Options:
    """Raises `InputError` for whatever the command would refuse."""
    config = read_config(message.config)
    known = options_pb2.Options()
    known.CopyFrom(message)
    known.DiscardUnknownFields()
    if known.SerializeToString(deterministic=True) != message.SerializeToString(deterministic=True):
        raise InputError("the options set a field that this version of graphwright does not have")
    try:
        shapes = dict(map(flags.shape, message.shape))
    except click.BadParameter as error:
        raise InputError(f"the shape {error.message}") from None
    defaults = Options()
    return Options(
        config=config,
        fetches=tuple(message.fetch),
        feeds=tuple(message.feed),
        shapes=shapes,
        trust_shapes=message.trust_shapes,
        target=message.target if message.HasField("target") else defaults.target,
        exact=message.exact,
        fold_limit=message.fold_limit if message.HasField("fold_limit") else defaults.fold_limit,
    )


def report_to_proto(report: Report) -> report_pb2.Report:
    return report_pb2.Report(**encodable(dataclasses.asdict(report)))


def report_from_proto(message: report_pb2.Report) -> Report:
    return Report(
        format=message.format,
        nodes_before=message.nodes_before,
        nodes_after=message.nodes_after,
        bytes_before=message.bytes_before,
        bytes_after=message.bytes_after,
        seconds=message.seconds,
        timed_out=message.timed_out,
        fetches=list(message.fetches),
        feeds=list(message.feeds),
        passes=[
            PassReport(p.name, p.seconds, dict(sorted(p.rules.items())), p.error or None)
            for p in message.passes
        ],
        notes=list(message.notes),
        warnings=list(message.warnings),
    )


def encodable(value: Any) -> Any:
    """Protobuf's strings must be UTF-8, and text that quotes a damaged model may not be."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {key: encodable(item) for key, item in value.items()}
    return list(map(encodable, value)) if isinstance(value, list) else value
