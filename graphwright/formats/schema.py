"""Questions about message descriptors, answered alike under every protobuf version."""

from __future__ import annotations

import importlib
from typing import Any

from google.protobuf import descriptor_pool

from graphwright.errors import suggestion

_BRIEF = 60


def is_repeated(field: Any) -> bool:
    if hasattr(field, "is_repeated"):
        return bool(field.is_repeated)
    return bool(field.label == field.LABEL_REPEATED)


def is_map(field: Any) -> bool:
    return field.message_type is not None and field.message_type.GetOptions().map_entry


def packed_type(name: str) -> Any:
    """Our descriptor for the type that an Any names, or None."""
    if name.startswith("tensorflow."):
        importlib.import_module("graphwright.protos.session_config_pb2")
        name = "graphwright.tf." + name.removeprefix("tensorflow.")
    elif not (name.startswith("google.protobuf.") and name.endswith("Value")):
        return None
    pool = descriptor_pool.Default()
    try:
        return pool.FindMessageTypeByName(name) if name.isascii() else None
    except KeyError:
        return None


def brief(word: str) -> str:
    """Quoted, and cut short enough for an error message."""
    return repr(word if len(word) <= _BRIEF else word[:_BRIEF] + "...")


def no_such_field(message: Any, name: str) -> str:
    hint = suggestion(name[:_BRIEF], [field.name for field in message.fields])
    return f"{message.name} has no field {brief(name)}.{hint}"


def no_such_value(field: Any, name: str) -> str:
    choices = [value.name for value in field.enum_type.values]
    hint = suggestion(name[:_BRIEF].upper(), choices)
    if not hint and len(choices) < 10:
        hint = f" Choose from {', '.join(choices)}."
    return f"{brief(name)} is not a value of {field.name!r}.{hint}"
