"""Reports to and from their protobuf messages."""

from __future__ import annotations

import dataclasses
import types
import typing
from typing import Any

from graphwright.optimizer.outcome import Report
from graphwright.protos import report_pb2


def report_to_proto(report: Report) -> report_pb2.Report:
    """Converts a report to its message."""
    return report_pb2.Report(**encodable(dataclasses.asdict(report.settled())))


def report_from_proto(message: report_pb2.Report) -> Report:
    """Converts a message to a report."""
    report: Report = _decoded(Report, message)
    return report


def _decoded(kind: Any, value: Any) -> Any:
    """Converts a message by a class's annotations, as both have the same fields."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is list:
        return [_decoded(arguments[0], item) for item in value]
    if origin is dict:
        return dict(sorted(value.items()))
    if origin is types.UnionType:
        return _decoded(arguments[0], value)
    if not dataclasses.is_dataclass(kind):
        return value
    fields = {
        name: _decoded(hint, getattr(value, name))
        for name, hint in typing.get_type_hints(kind).items()
        if typing.get_origin(hint) is not types.UnionType or value.HasField(name)
    }
    return typing.cast(type, kind)(**fields)


def encodable(value: Any) -> Any:
    """Escapes the strings in a value that are not UTF-8, as protobuf refuses them."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {key: encodable(item) for key, item in value.items()}
    return list(map(encodable, value)) if isinstance(value, list) else value
