"""Writes protobuf's text format, the same under every protobuf version."""

from __future__ import annotations

import math
import struct
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from graphwright.formats import schema

_FLOAT32 = struct.Struct("<f")
_FLOAT32_MAX = (2 - 2**-23) * 2**127
_NAMED_ESCAPES = {"\n": r"\n", "\r": r"\r", "\t": r"\t", '"': r"\"", "'": r"\'", "\\": r"\\"}
_ESCAPED = [
    _NAMED_ESCAPES.get(chr(byte), chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}")
    for byte in range(256)
]


def render(message: Message) -> str:
    """Maps are sorted and Any fields stay packed. Text cannot hold unknown fields."""
    lines: list[str] = []
    _write_fields(message, "", lines)
    return "".join(lines)


def _write_fields(message: Message, indent: str, lines: list[str]) -> None:
    for field, content in message.ListFields():
        if not schema.is_repeated(field):
            _write(field, content, indent, lines)
        elif schema.is_map(field):
            entry: Any = field.message_type
            for key in sorted(content):
                lines.append(f"{indent}{field.name} {{\n")
                _write(entry.fields_by_name["key"], key, indent + "  ", lines)
                _write(entry.fields_by_name["value"], content[key], indent + "  ", lines)
                lines.append(f"{indent}}}\n")
        else:
            for item in content:
                _write(field, item, indent, lines)


def _write(field: Any, value: Any, indent: str, lines: list[str]) -> None:
    if field.type == FieldDescriptor.TYPE_MESSAGE:
        lines.append(f"{indent}{field.name} {{\n")
        _write_fields(value, indent + "  ", lines)
        lines.append(f"{indent}}}\n")
    else:
        lines.append(f"{indent}{field.name}: {_scalar(field, value)}\n")


def _scalar(field: Any, value: Any) -> str:
    if isinstance(value, str | bytes):
        raw = value.encode() if isinstance(value, str) else value
        return f'"{raw.decode("latin-1").translate(_ESCAPED)}"'
    if isinstance(value, float):
        return _real(value, single=field.type == FieldDescriptor.TYPE_FLOAT)
    if field.enum_type is not None and value in field.enum_type.values_by_number:
        return str(field.enum_type.values_by_number[value].name)
    return str(value).lower()


def _real(value: float, single: bool) -> str:
    if math.isnan(value):
        return "-nan" if math.copysign(1, value) < 0 else "nan"
    if single:
        for digits in range(6, 10):
            short = float(f"{value:.{digits}g}")
            # Some parsers read anything above the largest float as infinity, without rounding.
            if abs(short) <= _FLOAT32_MAX and _FLOAT32.pack(short) == _FLOAT32.pack(value):
                return repr(short)
    return repr(value)
