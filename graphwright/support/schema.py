"""Questions about message descriptors, answered alike under every protobuf version."""

from __future__ import annotations

from typing import Any

from google.protobuf.message import Message

from graphwright.support.errors import suggestion

_BRIEF = 60


def is_repeated(field: Any) -> bool:
    """Tells whether the field is a list or a map."""
    if hasattr(field, "is_repeated"):
        return bool(field.is_repeated)
    return bool(field.label == field.LABEL_REPEATED)


def is_map(field: Any) -> bool:
    """Tells whether the field is a map."""
    return field.message_type is not None and field.message_type.GetOptions().map_entry


def is_real(field: Any) -> bool:
    """Tells whether the field holds floats or doubles."""
    return field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE)


def discard_unknown_fields(message: Message) -> bool:
    """Discards the fields that the schema lacks, at any depth, and tells if there were any."""
    size = len(message.SerializeToString())
    message.DiscardUnknownFields()
    return len(message.SerializeToString()) != size


def brief(word: str) -> str:
    """Quotes a word, and shortens it for an error message."""
    return repr(word if len(word) <= _BRIEF else word[:_BRIEF] + "...")


def no_such_field(message: Any, name: str) -> str:
    """Says that the message type lacks the field, and suggests the nearest."""
    hint = suggestion(name[:_BRIEF], [field.name for field in message.fields])
    return f"{message.name} has no field {brief(name)}.{hint}"


def no_such_value(enum: Any, name: str, field: str = "") -> str:
    """Says that the enum, or a field of its type, lacks the value, and suggests the nearest."""
    choices = [value.name for value in enum.values]
    hint = suggestion(name[:_BRIEF].upper(), choices)
    if not hint and len(choices) < 10:
        hint = f" Choose from {', '.join(choices)}."
    return f"{brief(name)} is not a value of {repr(field) if field else enum.name}.{hint}"
